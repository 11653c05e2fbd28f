"""How the suite runs a framework, for sinkspec's functions and for ports."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np

Arrays = Sequence[Any]
# What a driver transforms: arrays in, a tuple of floating arrays out.
Function = Callable[..., tuple[Any, ...]]


class Driver:
    """The defaults suit an eager framework without autodiff; a subclass adds what it has."""

    name: str
    """The framework's import name."""
    engines: tuple[str, ...] = ("native",)
    modes: tuple[str, ...] = ("eager",)
    dtypes: tuple[str, ...] = ("float32", "float64")
    derivatives: tuple[str, ...] = ()
    """Which of `reverse`, `forward` and `second` the framework's autodiff gives."""
    traces: bool = False
    """Whether even eager calls trace or compile for each new shape; quick checks then do less."""

    def devices(self) -> list[str]:
        """Those of "cpu" and "cuda" that can be used now."""
        return ["cpu"]

    def describe_device(self, device: str) -> str:
        """The model of an accelerator."""
        return device

    def versions(self) -> dict[str, str]:
        return {self.name: str(import_module(self.name).__version__)}

    def precision(self, dtype: str) -> AbstractContextManager[Any]:
        """The context in which arrays of `dtype` are made and used."""
        return nullcontext()

    def to_array(self, host: np.ndarray, dtype: str | None = None, device: str = "cpu") -> Any:
        """`host` on a device, in `dtype` or its own. It may share `host`'s memory and strides."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> np.ndarray:
        """A host array with the same values; bfloat16 may come back as float32."""
        return np.asarray(array)

    def dtype_of(self, array: Any) -> str:
        return self.to_numpy(array).dtype.name

    def device_of(self, array: Any) -> str:
        return "cpu"

    def wait(self, outputs: Any, device: str = "cpu") -> None:
        """Returns once `outputs`, an array or nested tuples of them, have been computed.

        On a GPU it waits for all the streams of the device, if the framework exposes streams,
        so that a timer also covers work that a port launched on a stream of its own.
        """

    def global_state(self) -> dict[str, Any]:
        """The framework's settings that no call may change."""
        return {}

    def get_default_dtype(self) -> str | None:
        """The process-wide dtype of new floating-point arrays, if a program can change it."""
        return None

    def contexts(self, device: str) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
        """Settings that callers switch on, by name ("no_grad", "autocast"), which must not
        change a result."""
        return {}

    def compile(self, function: Callable[..., Any], mode: str) -> Callable[..., Any]:
        """`function` as it runs in one of `modes`."""
        return function

    def reverse(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        """`(primals, cotangents) -> (outputs, gradients)`. An unused primal gets zeros."""
        raise NotImplementedError(f"{self.name} has no reverse-mode autodiff")

    def forward(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        """`(primals, tangents) -> (outputs, their tangents)`."""
        raise NotImplementedError(f"{self.name} has no forward-mode autodiff")

    def second(
        self, function: Function, mode: str = "eager"
    ) -> Callable[[Arrays, Arrays, Arrays], Any]:
        """`(primals, cotangents, tangents) ->` the Hessian of ⟨cotangents, outputs⟩ times them."""
        raise NotImplementedError(f"{self.name} has no second-order autodiff")
