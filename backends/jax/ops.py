"""JAX's array operations."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sinkspec.backends.algorithms.array_ops import get_numpy_dtype_name, to_contiguous_numpy
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.jax import compat
from sinkspec.spec.rules import Shape

_MAX_UNROLLED_SIZE = 4
_FLOAT32 = np.dtype("float32")


def has_single_cpu_device() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


class JaxArrayOps(Ops):
    prefers_batch_last = True
    is_compiling = True
    min_propagates_nan = False

    def __init__(self) -> None:
        super().__init__(jnp)

    @property
    def widest_float(self) -> str:  # type: ignore[override]
        return "float64" if jax.config.jax_enable_x64 else "float32"

    def get_dtype(self, x: Any) -> str:
        return get_numpy_dtype_name(x)

    def get_device(self, x: Any) -> None:
        return None  # `jit` itself names the devices of arrays that cannot be used together

    def is_on_accelerator(self, x: Array) -> bool:
        return jax.default_backend() != "cpu"

    def share_working_dtype(self, values: Iterable[Any]) -> bool:
        # Not float64, which is a working dtype only while x64 is enabled.
        return all(isinstance(x, jax.Array) and x.dtype == _FLOAT32 for x in values)

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        if isinstance(x, jax.Array):
            return x if get_numpy_dtype_name(x) == dtype else x.astype(dtype)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
            return jnp.asarray(x, dtype)
        return jnp.asarray(to_contiguous_numpy(x, dtype))

    def get_shape(self, x: Array) -> Shape:
        # No choice can depend on a symbolic size of `jax.export`.
        return tuple(size if isinstance(size, int) else None for size in x.shape)

    def get_dynamic_shape(self, x: Array) -> Shape:
        return x.shape

    def broadcast_shapes(self, shapes: Any) -> Shape:
        return jnp.broadcast_shapes(*shapes)

    def matmul(self, x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision=lax.Precision.HIGHEST)

    def _reduce_axis(self, x: Array, axis: int, reduce_all: Any, combine: Any) -> Array:
        # XLA's reductions on the CPU are slow over short axes, and end a fusion.
        size = x.shape[axis]
        if (
            isinstance(size, int)
            and 0 < size <= _MAX_UNROLLED_SIZE
            and not self.is_on_accelerator(x)
        ):
            parts = [lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(size)]
            return reduce(combine, parts)
        return reduce_all(x, axis, keepdims=True)

    def sum(self, x: Array, axis: int) -> Array:
        return self._reduce_axis(x, axis, jnp.sum, jnp.add)

    def max(self, x: Array, axis: int) -> Array:
        return self._reduce_axis(x, axis, jnp.max, jnp.maximum)

    def min(self, x: Array, axis: int) -> Array:
        return self._reduce_axis(x, axis, jnp.min, jnp.minimum)

    def sum_product(self, x: Array, y: Array, axis: int) -> Array:
        # Inner products come in long chains, which XLA would recompute for each use if unrolled.
        return jnp.sum(x * y, axis, keepdims=True) if x.shape == y.shape else self.sum(x * y, axis)

    def get_concrete_value(self, x: Array) -> Any:
        value = compat.get_concrete_value(x)
        return value if value is None else np.asarray(value)
