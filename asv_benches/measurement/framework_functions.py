"""Each framework's own array functions under common names, for the baselines and for ports.

They are independent of sinkspec's backends, so that no baseline pays for sinkspec's abstractions.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

Array = Any
ArrayFunction = Callable[[Array], Array]


def _run_python_loop(count: int, step: ArrayFunction, state: Array) -> Array:
    for _ in range(count):
        state = step(state)
    return state


class FrameworkFunctions(NamedTuple):
    """Reductions keep their axis."""

    exp: ArrayFunction
    ones_like: ArrayFunction
    sum: Callable[[Array, int], Array]
    min: Callable[[Array, int], Array]
    logsumexp: Callable[[Array, int], Array]
    permute: Callable[[Array, tuple[int, ...]], Array]
    """Transposes into new memory."""
    sum_all: ArrayFunction
    softplus: ArrayFunction
    sigmoid: ArrayFunction
    normalize: ArrayFunction
    einsum: Callable[..., Array]
    reshape: Callable[[Array, tuple[int, ...]], Array]
    stack: ArrayFunction
    detach: ArrayFunction
    run_loop: Callable[[int, ArrayFunction, Array], Array] = _run_python_loop
    weighted_sum: Callable[[Array, Array, int], Array] | None = None
    """Contracts an `(M, N, B)` Gibbs kernel, where that is faster than a product and a sum."""


def _load_numpy() -> FrameworkFunctions:
    import numpy as np

    def compute_logsumexp(x: Array, axis: int) -> Array:
        maximum = x.max(axis, keepdims=True)
        x -= maximum
        return maximum + np.log(np.exp(x, out=x).sum(axis, keepdims=True))

    def compute_weighted_sum(x: Array, weights: Array, axis: int) -> Array:
        if axis == 0:
            return np.einsum("mnb,mb->nb", x, weights[:, 0])[None]
        return np.einsum("mnb,nb->mb", x, weights[0])[:, None]

    return FrameworkFunctions(
        exp=np.exp,
        ones_like=np.ones_like,
        sum=lambda x, axis: x.sum(axis, keepdims=True),
        min=lambda x, axis: x.min(axis, keepdims=True),
        logsumexp=compute_logsumexp,
        permute=lambda x, axes: np.ascontiguousarray(x.transpose(axes)),
        sum_all=np.sum,
        # np.logaddexp is not vectorised.
        softplus=lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
        sigmoid=lambda x: 1 / (1 + np.exp(-x)),
        normalize=lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True),
        einsum=np.einsum,
        reshape=np.reshape,
        stack=np.stack,
        detach=lambda x: x,
        weighted_sum=compute_weighted_sum,
    )


def _load_torch() -> FrameworkFunctions:
    import torch

    return FrameworkFunctions(
        exp=torch.exp,
        ones_like=torch.ones_like,
        sum=lambda x, axis: x.sum(axis, keepdim=True),
        min=lambda x, axis: x.amin(axis, keepdim=True),
        logsumexp=lambda x, axis: x.logsumexp(axis, keepdim=True),
        permute=lambda x, axes: x.permute(axes).contiguous(),
        sum_all=torch.sum,
        softplus=torch.nn.functional.softplus,
        sigmoid=torch.sigmoid,
        normalize=lambda x: torch.nn.functional.normalize(x, dim=-1),
        einsum=torch.einsum,
        reshape=torch.reshape,
        stack=torch.stack,
        detach=torch.Tensor.detach,
    )


def _load_jax() -> FrameworkFunctions:
    import jax
    import jax.numpy as jnp

    def run_fori_loop(count: int, step: ArrayFunction, state: Array) -> Array:
        return jax.lax.fori_loop(0, count, lambda _, x: step(x), state)

    return FrameworkFunctions(
        exp=jnp.exp,
        ones_like=jnp.ones_like,
        sum=lambda x, axis: x.sum(axis, keepdims=True),
        min=lambda x, axis: x.min(axis, keepdims=True),
        logsumexp=lambda x, axis: jax.nn.logsumexp(x, axis, keepdims=True),
        permute=jnp.transpose,
        sum_all=jnp.sum,
        softplus=jax.nn.softplus,
        sigmoid=jax.nn.sigmoid,
        normalize=lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
        einsum=jnp.einsum,
        reshape=jnp.reshape,
        stack=jnp.stack,
        detach=jax.lax.stop_gradient,
        run_loop=run_fori_loop,
    )


def _load_tensorflow() -> FrameworkFunctions:
    import tensorflow as tf

    def run_while_loop(count: int, step: ArrayFunction, state: Array) -> Array:
        return tf.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, step(x)), (0, state))[1]

    return FrameworkFunctions(
        exp=tf.exp,
        ones_like=tf.ones_like,
        sum=lambda x, axis: tf.reduce_sum(x, axis, keepdims=True),
        min=lambda x, axis: tf.reduce_min(x, axis, keepdims=True),
        logsumexp=lambda x, axis: tf.reduce_logsumexp(x, axis, keepdims=True),
        permute=tf.transpose,
        sum_all=tf.reduce_sum,
        softplus=tf.nn.softplus,
        sigmoid=tf.sigmoid,
        normalize=lambda x: tf.math.l2_normalize(x, axis=-1),
        einsum=tf.einsum,
        reshape=tf.reshape,
        stack=tf.stack,
        detach=tf.stop_gradient,
        run_loop=run_while_loop,
    )


_LOADERS = {
    "numpy": _load_numpy,
    "torch": _load_torch,
    "jax": _load_jax,
    "tensorflow": _load_tensorflow,
}
FRAMEWORKS = tuple(_LOADERS)


@cache
def load_framework_functions(framework: str) -> FrameworkFunctions:
    return _LOADERS[framework]()


def compute_cost(xp: FrameworkFunctions, *arrays: Array) -> Array:
    """The cost that `sinkhorn` accepts, or the one that `align` computes from features."""
    if len(arrays) == 1:
        return arrays[0]
    return 1 - xp.einsum("bmd,cnd->bcmn", *map(xp.normalize, arrays))


def compute_transport_cost(xp: FrameworkFunctions, plan: Array, cost: Array) -> Array:
    *batch_shape, row_count, column_count = cost.shape
    terms = xp.reshape(plan, (-1, row_count * column_count)) * xp.reshape(
        cost, (-1, row_count * column_count)
    )
    return xp.reshape(xp.sum(terms, 1), tuple(batch_shape))
