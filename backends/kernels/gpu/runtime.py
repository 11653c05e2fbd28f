"""What the GPU kernels need from a framework, and how they are launched."""

import warnings
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.kernels.gpu import IS_INTERPRETED
from sinkspec.spec.rules import Shape

# Without fused multiply-adds, a GPU rounds sums and products as the interpreter does.
COMPILER_OPTIONS = {"enable_fp_fusion": False}


class GpuRuntime(Protocol):
    """An `Ops` whose kernel target is "gpu" has one as its attribute `gpu_runtime`."""

    def allocate_array(self, like: Array, shape: Shape, dtype: str) -> Array:
        """An uninitialized, contiguous array on the device of `like`."""

    def get_strides(self, x: Array) -> tuple[int, ...]:
        """In elements."""

    def select_device(self, x: Array) -> AbstractContextManager[Any]:
        """Makes the device of `x` the current one."""

    def is_capturing(self, x: Array) -> bool:
        """Whether work on `x` is being recorded in a graph, so that no result can be read."""


def launch_kernel(
    runtime: GpuRuntime,
    like: Array,
    kernel: Any,
    n_programs: int,
    *arguments: Any,
    **constants: Any,
) -> None:
    """Runs `kernel` on the device of `like`."""
    context: AbstractContextManager[Any]
    if IS_INTERPRETED:  # it computes with NumPy, which warns of NaN and infinity
        context = warnings.catch_warnings(action="ignore", category=RuntimeWarning)
    else:  # Triton launches on the current device, wherever the arrays are
        context = runtime.select_device(like)
    with context:
        kernel[n_programs,](*arguments, **constants, **COMPILER_OPTIONS)
