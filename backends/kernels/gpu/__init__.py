"""Declares the GPU kernels. Triton is imported only when one is first launched.

This package imports no framework. What it needs from one is listed in `runtime.GpuRuntime`.
"""

import os
from importlib.util import find_spec
from types import ModuleType

from sinkspec.backends.algorithms.engine import GpuKernel
from sinkspec.backends.algorithms.metric.losses import LOSS_GRADIENTS, LOSSES
from sinkspec.backends.algorithms.transport.primitives import SINKHORN

# Under Triton's interpreter CPU tensors are treated as CUDA ones, so the kernels can be checked
# without a GPU.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None
_TRANSPORT_FEATURES = (
    "a",
    "b",
    "eps",
    "init_f",
    "init_g",
    "mass_tol_per_point",
    "weight_gradients",
)


def _require_triton() -> None:
    try:
        import triton  # noqa: F401
    except ModuleNotFoundError as error:
        message = "engine='fused' on a GPU needs Triton; run: pip install triton"
        raise NotImplementedError(message) from error


def _import_transport() -> ModuleType:
    _require_triton()
    from sinkspec.backends.kernels.gpu import transport

    return transport


def _import_losses() -> ModuleType:
    _require_triton()
    from sinkspec.backends.kernels.gpu import losses

    return losses


KERNELS = [
    GpuKernel(SINKHORN, lambda: _import_transport().solve_transport, _TRANSPORT_FEATURES),
    GpuKernel(LOSSES, lambda: _import_losses().compute_losses),
    GpuKernel(LOSS_GRADIENTS, lambda: _import_losses().compute_gradients),
]
