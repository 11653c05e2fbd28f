"""NumPy's array operations, for the NumPy backend and for the CPU kernels' fallback."""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.array_ops import (
    WORKING_DTYPES,
    get_numpy_dtype_name,
    is_long_sum,
    to_contiguous_numpy,
)
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import KernelTarget, Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive
from sinkspec.spec.rules import Shape

# A BLAS or LAPACK call with this many multiplications takes at least about 0.05 s.
_LONG_CALL_MULTIPLICATIONS = 2**32


def _run_interruptibly(function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Run `function` on another thread, so that the main thread can run signal handlers.

    If a handler raises, the call finishes in the background, and keeps its arrays until then.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(x, y)
    executor = ThreadPoolExecutor(1, "sinkspec")
    try:
        future = executor.submit(contextvars.copy_context().run, function, x, y)
    except RuntimeError:  # no thread can start, as during interpreter shutdown
        return function(x, y)
    finally:
        executor.shutdown(wait=False)
    while not future.done():
        wait([future], timeout=0.1)  # a signal does not end a wait on Windows
    return future.result()


def _sum_by_einsum(subscripts: str, axis: int, *factors: Array) -> Array:
    kept = "ijk".replace("ijk"[axis], "")
    return np.einsum(f"{subscripts}->{kept}", *factors)[(slice(None),) * axis + (None,)]


class NumpyOps(Ops):
    prefers_batch_last = True

    def get_dtype(self, x: Any) -> str:
        return get_numpy_dtype_name(x)

    def get_device(self, x: Any) -> None:
        return None

    def share_working_dtype(self, values: Iterable[Any]) -> bool:
        dtype = None
        for x in values:
            if type(x) is not np.ndarray or (dtype is not None and x.dtype is not dtype):
                return False
            dtype = x.dtype
        return dtype in WORKING_DTYPES

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        return np.asarray(x, dtype) if type(x) is np.ndarray else to_contiguous_numpy(x, dtype)

    def astype(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def get_shape(self, x: Array) -> Shape:
        return x.shape

    get_dynamic_shape = get_shape

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return x if x.shape == shape else np.broadcast_to(x, shape)

    def make_contiguous(self, x: Array) -> Array:
        return np.ascontiguousarray(x)

    def exp_in_place(self, x: Array) -> Array:
        return np.exp(x, out=x)

    def log1p(self, x: Array) -> Array:
        # NumPy vectorises its own only for AVX-512. The second term undoes the rounding of 1 + x.
        rounded = 1 + x
        return np.log(rounded) + (x - (rounded - 1)) / rounded

    def sum(self, x: Array, axis: int) -> Array:
        if is_long_sum(x.shape[axis]) and x.strides[axis] != x.itemsize:  # it is not pairwise
            return np.add.reduce(x, axis, np.float64, keepdims=True).astype(x.dtype)
        if x.ndim == 3 and 1 < x.shape[-1] <= 16 and x.size > 4096:  # short inner loops are slow
            return _sum_by_einsum("ijk", axis % 3, x)
        return np.add.reduce(x, axis, keepdims=True)

    def max(self, x: Array, axis: int) -> Array:
        return np.maximum.reduce(x, axis, keepdims=True)

    def min(self, x: Array, axis: int) -> Array:
        return np.minimum.reduce(x, axis, keepdims=True)

    def matmul(self, x: Array, y: Array) -> Array:
        if x.size * y.shape[-1] < _LONG_CALL_MULTIPLICATIONS:
            return x @ y
        return _run_interruptibly(np.matmul, x, y)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        if matrix.size * matrix.shape[-1] < _LONG_CALL_MULTIPLICATIONS:
            return np.linalg.solve(matrix, rhs)
        return _run_interruptibly(np.linalg.solve, matrix, rhs)

    def sum_product(self, x: Array, y: Array, axis: int) -> Array:
        return _sum_by_einsum("ijk,ijk", axis, x, y)

    def scatter_selected(
        self, x: Array, mask: Array, indices: Array, values: Array, axis: int
    ) -> Array:
        x = x.copy()
        x[(slice(None),) * axis + (indices,)] = values
        return x

    def get_concrete_value(self, x: Array) -> Any:
        return x

    @np.errstate(all="ignore")  # as in `call_eagerly`, with one call fewer
    def run_algorithm(self, algorithm: Any, inputs: Any, options: Any, engine: Engine) -> Any:
        return algorithm.function(self, inputs, options, engine)

    def get_kernel_target(self, x: Array) -> KernelTarget:
        return "cpu"

    def get_numpy_view(self, x: Any) -> Any:
        return x if type(x) is np.ndarray else None

    def evaluate(
        self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine
    ) -> Arrays:
        kernel = engine.find_kernel(primitive, inputs, options)
        if kernel is None:
            return primitive.run_native(self, inputs, options)
        return kernel.compute_outputs(inputs, options)

    apply = evaluate


NUMPY_OPS = NumpyOps(np)
