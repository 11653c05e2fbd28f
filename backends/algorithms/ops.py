"""What the algorithms need from a framework: array operations, control flow and autodiff."""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal

import numpy as np

from sinkspec.backends.algorithms.autodiff import Autodiff
from sinkspec.backends.algorithms.control_flow import ControlFlow
from sinkspec.backends.algorithms.primitive import Array, Arrays

KernelTarget = Literal["cpu", "gpu"] | None


class Ops(ControlFlow, Autodiff):
    """One framework, given its array namespace.

    The defaults suit any eager library that follows the array API standard. A backend overrides
    what its framework does differently.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """A module cannot be pickled, so this is pickled as the name of a backend's `OPS`."""
        for module_name, module in list(sys.modules.items()):
            if type(module) is ModuleType and vars(module).get("OPS") is self:
                return pkgutil.resolve_name, (f"{module_name}:OPS",)
        raise TypeError(f"cannot pickle a {type(self).__name__} that is not a backend's OPS")

    def get_kernel_target(self, x: Array) -> KernelTarget:
        """Which kernels can work on the memory of `x` without a copy."""
        return None

    def get_numpy_view(self, x: Any) -> Any:
        """`x` as a NumPy array, if it is in CPU memory and nothing traces or differentiates it."""
        return None

    def call_numpy_function(self, function: Callable[..., Arrays], *arguments: Any) -> Arrays:
        """The NumPy arrays that `function(*arguments, allocate)` returns, as this framework's."""
        return function(*arguments, np.empty)
