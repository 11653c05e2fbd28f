"""The NumPy backend on a GPU: CuPy's array operations. Importing this does not import CuPy."""

import sys
from functools import cache
from typing import Any

from sinkspec.backends.algorithms.array_ops import get_numpy_dtype_name, to_contiguous_numpy
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.operations import Operations
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Record


class CupyOps(Ops):
    prefers_batch_last = True

    def get_dtype(self, x: Any) -> str:
        return get_numpy_dtype_name(x)

    def get_device(self, x: Any) -> Any:
        return x.device if isinstance(x, self.lib.ndarray) else None

    def is_on_accelerator(self, x: Array) -> bool:
        return True

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        if isinstance(x, self.lib.ndarray):
            return self.astype(x, dtype)
        return self.lib.asarray(to_contiguous_numpy(x, dtype))

    def make_contiguous(self, x: Array) -> Array:
        return self.lib.ascontiguousarray(x)

    def eye_like(self, like: Array) -> Array:
        return self.lib.eye(like.shape[-1], dtype=like.dtype)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        # The array's dtype is kept whichever way this version of CuPy promotes a number.
        scalar_type = (x if isinstance(x, self.lib.ndarray) else y).dtype.type
        x, y = (z if isinstance(z, self.lib.ndarray) else scalar_type(z) for z in (x, y))
        return self.lib.where(condition, x, y)

    def call_eagerly(self, function: Any, inputs: Record, *arguments: Any) -> Any:
        array_device, current_device = inputs[0].device.id, self.lib.cuda.Device().id
        if array_device != current_device:  # CuPy would allocate the result on the current device
            raise ValueError(
                f"the arrays are on GPU {array_device} but CuPy's current device is "
                f"GPU {current_device}; make the call inside `with array.device:`"
            )
        return super().call_eagerly(function, inputs, *arguments)

    def get_concrete_value(self, x: Array) -> Any:
        return None if self.lib.cuda.get_current_stream().is_capturing() else x.get()


_get_ops = cache(CupyOps)


def find_cupy_ops(*arguments: Any) -> Ops | None:
    """CuPy's operations, if any argument is one of its arrays."""
    cupy: Any = sys.modules.get("cupy")
    return _get_ops(cupy) if cupy and any(isinstance(x, cupy.ndarray) for x in arguments) else None


def select_array_ops(*arguments: Any) -> Ops:
    return find_cupy_ops(*arguments) or NUMPY_OPS


class NumpyOperations(Operations):
    def select_ops(self, *arguments: Any) -> Ops:
        return find_cupy_ops(*arguments) or self._xp
