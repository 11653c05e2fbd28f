"""Runs NumPy, and CuPy on a GPU. With no autodiff, gradients come from the `*_vjp` functions."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from sinkspec.backends.driver import Driver


class NumpyDriver(Driver):
    name = "numpy"
    engines = ("native", "fused")
    dtypes = ("float32", "float64", "float16")

    def devices(self) -> list[str]:
        has_gpu = find_spec("cupy") is not None and import_module("cupy").is_available()
        return ["cpu", "cuda"] if has_gpu else ["cpu"]

    def describe_device(self, device: str) -> str:
        if device == "cpu":
            return device
        return import_module("cupy").cuda.runtime.getDeviceProperties(0)["name"].decode()

    def to_array(self, host: np.ndarray, dtype: str | None = None, device: str = "cpu") -> Any:
        return (np if device == "cpu" else import_module("cupy")).asarray(host, dtype)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.asarray(array) if self.device_of(array) == "cpu" else array.get()

    def device_of(self, array: Any) -> str:
        return "cuda" if hasattr(array, "__cuda_array_interface__") else "cpu"

    def wait(self, outputs: Any, device: str = "cpu") -> None:
        if device != "cpu":
            import_module("cupy").cuda.runtime.deviceSynchronize()

    def global_state(self) -> dict[str, Any]:
        return {"floating-point error handling": np.geterr()}


DRIVER = NumpyDriver()
