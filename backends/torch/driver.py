"""Runs PyTorch: eagerly, or as one graph under Inductor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sinkspec.backends.driver import Arrays, Driver, Function
from sinkspec.backends.torch import compat


def _pull_back(outputs: Arrays, primals: Arrays, cotangents: Arrays, **options: bool) -> Arrays:
    """Autograd rejects outputs that are constants; their gradient is zero."""
    tracked = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not tracked:
        return tuple(torch.zeros_like(primal) for primal in primals)
    outputs, cotangents = zip(*tracked, strict=True)
    return torch.autograd.grad(outputs, primals, cotangents, materialize_grads=True, **options)


def _make_leaves(primals: Arrays) -> Arrays:
    return [primal.detach().requires_grad_() for primal in primals]


class TorchDriver(Driver):
    name = "torch"
    engines = ("native", "fused")
    modes = ("eager", "compiled")
    dtypes = ("float32", "float64", "float16", "bfloat16")
    derivatives = ("reverse", "forward", "second")

    def devices(self) -> list[str]:
        return ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

    def describe_device(self, device: str) -> str:
        return device if device == "cpu" else torch.cuda.get_device_name()

    def to_array(self, host: np.ndarray, dtype: str | None = None, device: str = "cpu") -> Any:
        # Tensors are never read-only and have no negative strides.
        shareable = host.flags.writeable and all(stride >= 0 for stride in host.strides)
        tensor = torch.from_numpy(host if shareable else host.copy())
        return tensor.to(device, getattr(torch, dtype) if dtype else tensor.dtype)

    def to_numpy(self, array: Any) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def dtype_of(self, array: Any) -> str:
        return str(array.dtype).removeprefix("torch.")

    def device_of(self, array: Any) -> str:
        return array.device.type

    def wait(self, outputs: Any, device: str = "cpu") -> None:
        if device != "cpu":
            torch.cuda.synchronize()

    def global_state(self) -> dict[str, Any]:
        return {
            "grad mode": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled("cpu"),
            "thread count": torch.get_num_threads(),
            "default dtype": torch.get_default_dtype(),
            "TF32": torch.backends.cuda.matmul.fp32_precision,
        }

    def get_default_dtype(self) -> str:
        return str(torch.get_default_dtype()).removeprefix("torch.")

    def contexts(self, device: str) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        return {
            "no_grad": torch.no_grad,
            "autocast": lambda: torch.autocast(device, torch.bfloat16),
        }

    def compile(self, function: Callable[..., Any], mode: str) -> Callable[..., Any]:
        if mode == "eager":
            return function
        # Closures of one function share its code, and Dynamo compiles each code only eight times.
        compat.set_recompile_limit(10**6)
        return torch.compile(function, fullgraph=True, dynamic=False)

    def reverse(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        compiled = self.compile(function, mode)

        def compute_vjp(primals: Arrays, cotangents: Arrays) -> Any:
            primals = _make_leaves(primals)
            outputs = compiled(*primals)
            return outputs, _pull_back(outputs, primals, cotangents)

        return compute_vjp

    def forward(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        def compute_jvp(primals: Arrays, tangents: Arrays) -> Any:
            return torch.func.jvp(function, tuple(primals), tuple(tangents))

        return self.compile(compute_jvp, mode)

    def second(
        self, function: Function, mode: str = "eager"
    ) -> Callable[[Arrays, Arrays, Arrays], Any]:
        if mode != "eager":
            raise NotImplementedError("torch.compile does not support double backward")

        def compute_hvp(primals: Arrays, cotangents: Arrays, tangents: Arrays) -> Any:
            primals = _make_leaves(primals)
            gradients = _pull_back(function(*primals), primals, cotangents, create_graph=True)
            return _pull_back(gradients, primals, tangents)

        return compute_hvp


DRIVER = TorchDriver()
