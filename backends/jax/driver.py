"""Runs JAX: eagerly or under `jit`, with x64 on for float64 only."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sinkspec.backends.driver import Arrays, Driver, Function
from sinkspec.backends.jax import compat


class JaxDriver(Driver):
    name = "jax"
    engines = ("native", "fused")
    modes = ("eager", "compiled")
    dtypes = ("float32", "float64", "float16", "bfloat16")
    derivatives = ("reverse", "forward", "second")
    traces = True

    def devices(self) -> list[str]:
        return ["cpu", "cuda"] if jax.default_backend() == "gpu" else ["cpu"]

    def describe_device(self, device: str) -> str:
        return jax.devices(device)[0].device_kind

    def precision(self, dtype: str) -> AbstractContextManager[Any]:
        return jax.enable_x64(dtype == "float64")

    def to_array(self, host: np.ndarray, dtype: str | None = None, device: str = "cpu") -> Any:
        typed = host.astype(jnp.dtype(dtype), copy=False) if dtype else host
        return jax.device_put(typed, jax.devices(device)[0])

    def device_of(self, array: Any) -> str:
        return "cpu" if array.device.platform == "cpu" else "cuda"

    def wait(self, outputs: Any, device: str = "cpu") -> None:
        # JAX exposes no streams: an output is ready once all the work that it depends on is done.
        jax.block_until_ready(outputs)

    def global_state(self) -> dict[str, Any]:
        return {
            # Inside `precision`, the first of these hides a change of the second.
            "jax_enable_x64": (jax.config.jax_enable_x64, compat.is_x64_enabled_globally()),
            "matmul precision": jax.config.jax_default_matmul_precision,
        }

    def get_default_dtype(self) -> str:
        return "float64" if compat.is_x64_enabled_globally() else "float32"

    def compile(self, function: Callable[..., Any], mode: str) -> Callable[..., Any]:
        return function if mode == "eager" else jax.jit(function)

    def reverse(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        def compute_vjp(primals: Arrays, cotangents: Arrays) -> Any:
            outputs, pullback = jax.vjp(function, *primals)
            return outputs, pullback(tuple(cotangents))

        return self.compile(compute_vjp, mode)

    def forward(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        def compute_jvp(primals: Arrays, tangents: Arrays) -> Any:
            return jax.jvp(function, tuple(primals), tuple(tangents))

        return self.compile(compute_jvp, mode)

    def second(
        self, function: Function, mode: str = "eager"
    ) -> Callable[[Arrays, Arrays, Arrays], Any]:
        def compute_hvp(primals: Arrays, cotangents: Arrays, tangents: Arrays) -> Any:
            gradients = self.forward(lambda *x: self.reverse(function)(x, cotangents)[1])
            return gradients(primals, tangents)[1]

        return self.compile(compute_hvp, mode)


DRIVER = JaxDriver()
