"""Chooses the backend from the types of a call's arrays."""

import sys
from typing import Any

import numpy as np

from sinkspec.backends import registry
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.operations import Operations
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.numpy.cupy import find_cupy_ops

# These may accompany any framework's arrays.
_FRAMEWORK_NEUTRAL_TYPES = {type(None), float, int, np.ndarray, list, tuple}


class Dispatcher(Operations):
    def __init__(self) -> None:
        super().__init__(NUMPY_OPS)

    def select_ops(self, *arguments: Any) -> Ops:
        selected, first = None, None
        for argument in arguments:
            if type(argument) in _FRAMEWORK_NEUTRAL_TYPES:
                continue
            ops = _find_ops(argument) or find_cupy_ops(argument)
            if selected is None:
                selected, first = ops, argument
            elif ops is not None and ops is not selected:
                type_names = " and ".join(
                    f"{type(x).__module__}.{type(x).__name__}" for x in (first, argument)
                )
                raise TypeError(f"the arrays must come from one framework, got {type_names}")
        return selected or self._xp


_ops_by_type: dict[type, Ops | None] = {}


def _find_ops(array: Any) -> Ops | None:
    # `torch.compile` can follow an import statement, but not the registry's look-up.
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        from sinkspec.backends.torch import OPS

        return OPS
    if isinstance(array, np.ndarray):  # `torch.compile` sees a NumPy scalar as one too
        return None
    array_type = type(array)
    if array_type not in _ops_by_type:
        name = registry.find_array_backend(array)
        _ops_by_type[array_type] = registry.load_backend(name).OPS if name else None
    return _ops_by_type[array_type]
