"""TensorFlow's array operations."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from sinkspec.backends.algorithms.array_ops import (
    get_numpy_dtype_name,
    is_long_sum,
    to_contiguous_numpy,
)
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays
from sinkspec.spec.rules import MACHINE_EPSILON, PAIRS_BROADCAST_ERROR, Shape


def is_tensor_like(array: object) -> bool:
    """Tensors, and the variables of TensorFlow and of Keras."""
    return tf.is_tensor(array) or hasattr(array, "__tf_tensor__")


def _convert_like(value: Any, other: Array) -> Array:
    # TensorFlow would otherwise round a Python number to float32 first.
    return value if tf.is_tensor(value) else tf.constant(value, other.dtype)


class TensorFlowArrayOps(Ops):
    prefers_batch_last = True
    min_propagates_nan = False
    solve_rejects_nan = True

    def __init__(self) -> None:
        super().__init__(tf.math)

    def get_dtype(self, x: Any) -> str:
        dtype = getattr(x, "dtype", None)
        if isinstance(dtype, tf.DType | str):  # a Keras variable has a string
            return getattr(dtype, "name", dtype)
        return get_numpy_dtype_name(x)

    def get_device(self, x: Any) -> None:
        return None  # TensorFlow moves tensors between devices by itself

    def is_on_accelerator(self, x: Array) -> bool:
        # A graph's operations are placed later, and on a GPU if there is one.
        return "GPU" in x.device if x.device else bool(tf.config.get_visible_devices("GPU"))

    def share_working_dtype(self, values: Iterable[Any]) -> bool:
        return all(
            isinstance(x, tf.Tensor) and x.dtype is tf.float32 and x.shape.rank is not None
            for x in values
        )

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        if not isinstance(x, tf.Tensor):
            symbolic = any(map(is_tensor_like, tf.nest.flatten(x)))
            x = tf.convert_to_tensor(x if symbolic else to_contiguous_numpy(x, dtype))
        if x.shape.rank is None:
            raise ValueError("its rank is unknown; give it one with tf.ensure_shape")
        return x if x.dtype.name == dtype else tf.cast(x, dtype)

    def astype(self, x: Array, dtype: str) -> Array:
        return tf.cast(x, dtype)

    def get_dynamic_shape(self, x: Array) -> Shape:
        return tuple(tf.shape(x)[k] if size is None else size for k, size in enumerate(x.shape))

    def broadcast_shapes(self, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes))
        sizes = []
        for candidates in zip(
            *[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True
        ):
            known = [size for size in candidates if isinstance(size, int) and size != 1]
            unknown = [size for size in candidates if not isinstance(size, int)] or [1]
            sizes.append(
                known[0] if known else reduce(lambda x, y: tf.where(x == 1, y, x), unknown)
            )
        return tuple(sizes)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return tf.reshape(x, shape)

    def flatten_pairs(self, x: Array, y: Array) -> Arrays:
        if x.shape.is_fully_defined() and y.shape.is_fully_defined():
            return super().flatten_pairs(x, y)
        left, right = tf.shape(x), tf.shape(y)
        first_sizes = [tf.concat([shape, [1]], 0)[0] for shape in (left, right)]
        is_valid = (tf.size(x) == tf.size(y)) & (first_sizes[0] == first_sizes[1])
        if x.shape.rank == y.shape.rank:
            is_compatible = tf.reduce_all((left == right) | (left == 1) | (right == 1))
            is_valid &= tf.reduce_all(left == right) | ~is_compatible
        message = f"{PAIRS_BROADCAST_ERROR}. They must agree in element count and first dimension"
        tf.debugging.Assert(is_valid, [f"{message}; got shapes", left, right])
        # Grappler removes a failing reshape, and XLA the assertion, so both are needed.
        size = tf.where(is_valid, tf.size(x), tf.size(x) + 1)
        return [tf.reshape(z, [size]) for z in (x, y)]

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        return tf.broadcast_to(x, shape)

    def permute_dims(self, x: Array, order: Sequence[int]) -> Array:
        return tf.transpose(x, order)

    def transpose(self, x: Array) -> Array:
        return tf.linalg.matrix_transpose(x)

    def full_like(self, like: Array, value: float) -> Array:
        return tf.fill(self.get_dynamic_shape(like), tf.constant(float(value), like.dtype))

    def full_like_count(self, like: Array, count: Any) -> Array:
        return super().full_like_count(like, tf.cast(count, like.dtype))

    def eye_like(self, like: Array) -> Array:
        return tf.eye(self.get_dynamic_shape(like)[-1], dtype=like.dtype)

    def concat(self, parts: Arrays, axis: int) -> Array:
        return tf.concat(parts, axis)

    def where(self, condition: Array, x: Any, y: Any) -> Array:
        return tf.where(condition, _convert_like(x, y), _convert_like(y, x))

    def sigmoid(self, z: Array) -> Array:
        return tf.sigmoid(z)

    def maximum(self, x: Array, y: Any) -> Array:
        return tf.maximum(x, _convert_like(y, x))

    def minimum(self, x: Array, y: Any) -> Array:
        return tf.minimum(x, _convert_like(y, x))

    def sum(self, x: Array, axis: int) -> Array:
        if is_long_sum(x.shape[axis]):
            return tf.cast(tf.reduce_sum(tf.cast(x, tf.float64), axis, keepdims=True), x.dtype)
        return tf.reduce_sum(x, axis, keepdims=True)

    def max(self, x: Array, axis: int) -> Array:
        return tf.reduce_max(x, axis, keepdims=True)

    def min(self, x: Array, axis: int) -> Array:
        return tf.reduce_min(x, axis, keepdims=True)

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return self._call_without_tf32(tf.linalg.solve, matrix, rhs)

    def solve_nearly_singular(self, matrix: Array, rhs: Array) -> Array:
        if tf.executing_eagerly():
            return self.solve(matrix, rhs)
        # XLA may compile any graph. It solves by inverting, which leaves a large residual.
        # The inverse of a slightly more regular matrix is good enough to refine with.
        ridge = 1000 * MACHINE_EPSILON[self.get_dtype(matrix)]
        inverse = self._call_without_tf32(tf.linalg.inv, matrix + ridge * self.eye_like(matrix))
        solution = self.matmul(inverse, rhs)
        for _ in range(3):
            solution += self.matmul(inverse, rhs - self.matmul(matrix, solution))
        return solution

    def _call_without_tf32(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """For a function whose gradient multiplies matrices."""
        if not self.rounds_products(arrays[0]):
            return function(*arrays)
        return tf.cast(function(*[tf.cast(x, tf.float64) for x in arrays]), tf.float32)

    def rounds_products(self, x: Array) -> bool:
        enabled = tf.config.experimental.tensor_float_32_execution_enabled
        return x.dtype == tf.float32 and self.is_on_accelerator(x) and enabled()

    def select_axis_order(self, shape: Shape) -> tuple[int, int, int]:
        count, _, short_side = shape  # a batch of unknown size is taken to be large
        return super().select_axis_order((count or 1024, 1, short_side))

    def get_concrete_value(self, x: Array) -> Any:
        return None if tf.is_symbolic_tensor(x) else x.numpy()
