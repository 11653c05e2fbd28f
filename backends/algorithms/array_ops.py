"""Array operations. The defaults suit any library that follows the array API standard.

Arithmetic, comparison and slicing use Python's operators.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.primitive import Array, Arrays
from sinkspec.spec.rules import Shape, broadcast_batch

# Orders of the (batch, rows, columns) axes in memory.
BATCH_FIRST, BATCH_LAST = (0, 1, 2), (2, 1, 0)

# `dtype.name` takes longer than a small solve.
WORKING_DTYPES = {np.dtype(name): name for name in ("float32", "float64")}


def get_numpy_dtype_name(x: Any) -> str:
    """`ArrayOps.get_dtype` for arrays that use NumPy's dtypes."""
    dtype = getattr(x, "dtype", None)
    return (
        "list" if dtype is None else WORKING_DTYPES.get(dtype) or str(getattr(dtype, "name", dtype))
    )


def to_contiguous_numpy(x: Any, dtype: str) -> Any:
    """A list, number or NumPy array as a contiguous NumPy array."""
    if hasattr(x, "mask") and np.ma.is_masked(x):
        raise TypeError("masked entries have no value; fill them first")
    # Without `same_kind`, None would become NaN and strings would be parsed.
    return np.asarray(x).astype(dtype, order="C", casting="same_kind", copy=False)


def is_long_sum(term_count: Any) -> bool:
    """Whether adding this many float32 terms in order could add an error close to `tol`."""
    return isinstance(term_count, int) and term_count > 1 << 15


class ArrayOps:
    """Array operations over the namespace `lib`. Reductions keep the reduced axis."""

    widest_float = "float64"
    # Whether a compiler will fuse a broadcast into the sum that follows, without storing it.
    is_compiling = False
    # Whether a tracer is interpreting this Python code, and so must not meet a cache.
    is_tracing_bytecode = False
    # Whether many problems with a short side run faster with the batch as the last axis.
    prefers_batch_last = False
    min_propagates_nan = True
    solve_rejects_nan = False

    def __init__(self, lib: Any) -> None:
        self.lib = lib
        self.exp, self.log, self.sqrt, self.abs = lib.exp, lib.log, lib.sqrt, lib.abs

    # Arrays

    def get_dtype(self, x: Any) -> str:
        """The name of an array's dtype, or "list" for Python data."""
        return str(x.dtype).rpartition(".")[2] if hasattr(x, "dtype") else "list"

    def get_device(self, x: Any) -> Any:
        """The device of an array; `None` for data that may be moved to join the others."""
        return None if isinstance(x, np.ndarray | np.generic) else getattr(x, "device", None)

    def is_on_accelerator(self, x: Array) -> bool:
        """Whether reading a value of `x` would make the host wait for a device."""
        return False

    def share_working_dtype(self, values: Iterable[Any]) -> bool:
        """True only if all are this framework's arrays, on one device, in one working dtype."""
        return False

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        return self.lib.asarray(x, dtype=getattr(self.lib, dtype), device=device)

    def astype(self, x: Array, dtype: str) -> Array:
        return self.lib.astype(x, getattr(self.lib, dtype), copy=False)

    def get_shape(self, x: Array) -> Shape:
        """The shape as far as it is known while tracing."""
        return tuple(x.shape)

    def get_dynamic_shape(self, x: Array) -> Shape:
        """The shape, with a scalar array in place of each size that is not known yet."""
        return self.get_shape(x)

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        batch: Shape = ()
        for shape in shapes:
            batch = broadcast_batch(batch, "an argument", shape)
        return batch

    def reshape(self, x: Array, shape: Shape) -> Array:
        return self.lib.reshape(x, shape)

    def flatten_pairs(self, x: Array, y: Array) -> Arrays:
        """Both as vectors. A graph fails at run time if sizes unknown now violate `check_pairs`."""
        return [z if len(z.shape) == 1 else self.reshape(z, (-1,)) for z in (x, y)]

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return self.lib.broadcast_to(x, shape)

    def permute_dims(self, x: Array, order: Sequence[int]) -> Array:
        return self.lib.permute_dims(x, tuple(order))

    def transpose(self, x: Array) -> Array:
        return x.mT

    def make_contiguous(self, x: Array) -> Array:
        return x

    def empty(self, shape: Shape, dtype: str, device: Any) -> Array:
        return self.lib.empty(shape, dtype=getattr(self.lib, dtype), device=device)

    def full_like(self, like: Array, value: Any) -> Array:
        return self.lib.full_like(like, value)

    def full_like_count(self, like: Array, count: Any) -> Array:
        """`full_like` for an element count, which may be symbolic."""
        return self.full_like(like, 0.0) + count

    def eye_like(self, like: Array) -> Array:
        """An identity matrix as wide as `like`."""
        return self.lib.eye(like.shape[-1], dtype=like.dtype, device=self.get_device(like))

    def concat(self, parts: Arrays, axis: int) -> Array:
        return self.lib.concat(parts, axis=axis)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self.lib.take(x, indices, axis=axis)

    def find_nonzero(self, mask: Array) -> Array:
        return self.lib.nonzero(mask)[0]

    def scatter_selected(
        self, x: Array, mask: Array, indices: Array, values: Array, axis: int
    ) -> Array:
        """A copy of `x` with `values` at `indices` along `axis`, which is where `mask` is true."""
        ranks = self.lib.cumulative_sum(self.astype(self.reshape(mask, (-1,)), "int64")) - 1
        return self.where(mask, self.take(values, self.maximum(ranks, 0), axis), x)

    def get_concrete_value(self, x: Array) -> Any:
        """The values as a NumPy array; `None` while tracing."""
        return x if isinstance(x, np.ndarray) else np.from_dlpack(x)

    # Arithmetic

    def exp_in_place(self, x: Array) -> Array:
        """exp(x), which may overwrite `x`."""
        return self.exp(x)

    def log1p(self, x: Array) -> Array:
        return self.lib.log1p(x)

    def softplus(self, z: Array) -> Array:
        """Like `sigmoid`, it has accurate values but need not have accurate derivatives."""
        return self.maximum(z, 0.0) + self.log1p(self.exp_in_place(-self.abs(z)))

    def sigmoid(self, z: Array) -> Array:
        return 1 / (1 + self.exp_in_place(-z))

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        """One of `x` and `y` may be a number, as may `y` in `maximum` and `minimum`."""
        return self.lib.where(condition, x, y)

    def maximum(self, x: Array, y: Any) -> Array:
        return self.lib.maximum(x, y)

    def minimum(self, x: Array, y: Any) -> Array:
        return self.lib.minimum(x, y)

    def sum(self, x: Array, axis: int) -> Array:
        return self.lib.sum(x, axis=axis, keepdims=True)

    def max(self, x: Array, axis: int) -> Array:
        return self.lib.max(x, axis=axis, keepdims=True)

    def min(self, x: Array, axis: int) -> Array:
        return self.lib.min(x, axis=axis, keepdims=True)

    def matmul(self, x: Array, y: Array) -> Array:
        """In the full precision of the dtype, whatever the framework's settings."""
        if not self.rounds_products(x):
            return x @ y
        if self.get_shape(y)[-1] == 1:  # a matrix and a vector: no wide copy of the matrix
            return self.sum(x * self.transpose(y), -1)
        if self.get_shape(x)[-2] == 1:
            return self.sum(self.transpose(x) * y, -2)
        return self.astype(self.astype(x, "float64") @ self.astype(y, "float64"), "float32")

    def rounds_products(self, x: Array) -> bool:
        """Whether `x` is float32 and `@` would round it to TF32 or bfloat16."""
        return False

    def sum_over_rows(self, x: Array, y: Array) -> Array:
        """xᵀ y. It is separate from `matmul` because rows can be split over processes."""
        return self.matmul(self.transpose(x), y)

    def sum_product(self, x: Array, y: Array, axis: int) -> Array:
        """`sum(x * y, axis)` for arrays of rank 3."""
        return self.sum(x * y, axis)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return self.lib.linalg.solve(matrix, rhs)

    def solve_nearly_singular(self, matrix: Array, rhs: Array) -> Array:
        """`solve`, with a small residual even if the condition number is 1 / machine epsilon."""
        return self.solve(matrix, rhs)

    def select_axis_order(self, shape: Shape) -> tuple[int, int, int]:
        """The fastest axis order for a batch of this (batch, long side, short side) shape."""
        batch_size, _, short_side = shape
        if not self.prefers_batch_last or None in shape:
            return BATCH_FIRST
        return BATCH_LAST if short_side <= 16 and batch_size >= 32 else BATCH_FIRST
