"""Sinkhorn loops as a careful user would write them, in each framework's own functions.

The weights are uniform, as in every workload. Each memory layout is the fastest for some framework
and shape, so every comparison includes all of them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sinkspec.asv_benches.measurement.framework_functions import Array, FrameworkFunctions


def _compute_gibbs_kernel(
    xp: FrameworkFunctions, cost: Array, eps: float, subtract_minimum: bool, axis: int = -1
) -> Array:
    """exp(−C / eps). Subtracting each row's minimum changes no sweep, and delays underflow."""
    return xp.exp((cost - xp.min(cost, axis) if subtract_minimum else cost) * (-1 / eps))


def _create_scaling(xp: FrameworkFunctions, like: Array, axis: int) -> Array:
    """Ones with the shape of `like`, but of size 1 along `axis`."""
    return xp.ones_like(like[(slice(None),) * (axis % len(like.shape)) + (slice(1),)])


def solve_by_matmul(
    xp: FrameworkFunctions, cost: Array, eps: float, sweeps: int, subtract_minimum: bool = False
) -> Array:
    """Matrix-vector products with one copy of the Gibbs kernel."""
    row_count, column_count = cost.shape[-2:]
    gibbs_kernel = _compute_gibbs_kernel(xp, cost, eps, subtract_minimum)

    def run_sweep(state: Array) -> Array:
        u = (1 / row_count) / (gibbs_kernel @ state[1][..., None])[..., 0]
        return u, (1 / column_count) / (u[..., None, :] @ gibbs_kernel)[..., 0, :]

    initial = (xp.ones_like(gibbs_kernel[..., 0]), xp.ones_like(gibbs_kernel[..., 0, :]))
    u, v = xp.run_loop(sweeps, run_sweep, initial)
    return u[..., None] * gibbs_kernel * v[..., None, :]


def solve_with_two_copies(
    xp: FrameworkFunctions, cost: Array, eps: float, sweeps: int, subtract_minimum: bool = False
) -> Array:
    """Both products as a row times a matrix, with a second, transposed Gibbs kernel."""
    *batch_shape, row_count, column_count = cost.shape
    gibbs_kernel = _compute_gibbs_kernel(xp, cost, eps, subtract_minimum)
    transposed = xp.permute(gibbs_kernel, (0, 2, 1) if batch_shape else (1, 0))

    def run_sweep(state: Array) -> Array:
        u = (1 / row_count) / (state[1] @ transposed)
        return u, (1 / column_count) / (u @ gibbs_kernel)

    initial = (_create_scaling(xp, transposed, -2), _create_scaling(xp, gibbs_kernel, -2))
    u, v = xp.run_loop(sweeps, run_sweep, initial)
    return u[..., 0, :, None] * gibbs_kernel * v


def solve_by_broadcast(
    xp: FrameworkFunctions,
    cost: Array,
    eps: float,
    sweeps: int,
    subtract_minimum: bool = False,
    row_axis: int = -2,
) -> Array:
    """Products and sums, which compilers fuse. Rows are on axis `row_axis`, columns on the next."""
    column_axis = row_axis + 1
    gibbs_kernel = _compute_gibbs_kernel(xp, cost, eps, subtract_minimum, column_axis)
    contract = (row_axis == 0 and xp.weighted_sum) or (lambda x, w, axis: xp.sum(x * w, axis))

    def run_sweep(state: Array) -> Array:
        u = (1 / cost.shape[row_axis]) / contract(gibbs_kernel, state[1], column_axis)
        return u, (1 / cost.shape[column_axis]) / contract(gibbs_kernel, u, row_axis)

    initial = (
        _create_scaling(xp, gibbs_kernel, column_axis),
        _create_scaling(xp, gibbs_kernel, row_axis),
    )
    u, v = xp.run_loop(sweeps, run_sweep, initial)
    return u * gibbs_kernel * v


def solve_in_log_domain(
    xp: FrameworkFunctions, cost: Array, eps: float, sweeps: int, row_axis: int = -2
) -> Array:
    """The same sweeps on log u and log v, which never underflow."""
    column_axis = row_axis + 1
    logits = cost * (-1 / eps)

    def run_sweep(state: Array) -> Array:
        f = -math.log(cost.shape[row_axis]) - xp.logsumexp(logits + state[1], column_axis)
        return f, -math.log(cost.shape[column_axis]) - xp.logsumexp(logits + f, row_axis)

    initial = (
        0 * _create_scaling(xp, logits, column_axis),
        0 * _create_scaling(xp, logits, row_axis),
    )
    f, g = xp.run_loop(sweeps, run_sweep, initial)
    return xp.exp(logits + f + g)


def solve_batch_last(
    loop: Callable[..., Array], xp: FrameworkFunctions, cost: Array, *args: Any, **kwargs: Any
) -> Array:
    """Vectorises `loop` across problems; both transpositions are part of its time."""
    return xp.permute(loop(xp, xp.permute(cost, (1, 2, 0)), *args, row_axis=0, **kwargs), (2, 0, 1))


_LAYOUTS: dict[str, Callable[..., Array]] = {
    "matmul": solve_by_matmul,
    "batch last": partial(solve_batch_last, solve_by_broadcast),
    "two copies": solve_with_two_copies,
    "broadcast": solve_by_broadcast,
}
# Each formulation does more work than the one before, and underflows later. The names are stored.
FORMULATIONS: dict[str, dict[str, Callable[..., Array]]] = {
    "scaling": _LAYOUTS,
    "row shift": {
        f"{name}, row shift": partial(loop, subtract_minimum=True)
        for name, loop in _LAYOUTS.items()
    },
    "log domain": {
        "log domain": solve_in_log_domain,
        "batch last, log domain": partial(solve_batch_last, solve_in_log_domain),
    },
}
BATCH_LAST_VARIANTS = ("batch last", "batch last, row shift", "batch last, log domain")
