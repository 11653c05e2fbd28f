"""A fixed number of unaccelerated sweeps, in differentiable operations."""

import math
from collections.abc import Callable
from typing import TypeVar

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import ABSORPTION_THRESHOLD, MAX_STEP_LENGTH
from sinkspec.backends.algorithms.transport.preprocess import Batch
from sinkspec.backends.algorithms.transport.problem import compute_objective
from sinkspec.backends.algorithms.transport.types import Solution

T = TypeVar("T")

# Replaces log 0, which would make gradients NaN.
LOG_ZERO = -1e30


class HalfSweeps:
    """The two halves of a sweep, as maps between log-scalings."""

    gibbs_kernel: Array | None = None
    """exp(logits), while matrix-vector products replace the log domain."""

    def __init__(self, batch: Batch) -> None:
        layout, xp, (cost_operator, marginals, eps) = batch.layout, batch.layout.xp, batch.problem
        self._layout, cost = layout, cost_operator.to_dense()
        # By the axis that a half-sweep sums along.
        self._weights = {layout.column_axis: marginals.a, layout.row_axis: marginals.b}
        is_allowed = xp.abs(cost) < math.inf
        # The first half-sweep undoes any row shift, so this one changes only the rounding.
        shifted = batch.row_min - xp.where(is_allowed, cost, 0.0)
        self.logits = xp.where(is_allowed, shifted / eps, LOG_ZERO)
        self._log_weights = {k: xp.log(xp.where(w > 0, w, 1.0)) for k, w in self._weights.items()}
        self._max_log_sums: dict[int, Array] = {}

    def run_in_stable_domain(self, run_sweeps: Callable[[], T]) -> T:
        """`run_sweeps()` with products if their sums stay in range, otherwise in the log domain."""
        layout, xp, logits = self._layout, self._layout.xp, self.logits
        if (
            xp.is_compiling
            or xp.is_on_accelerator(logits)
            or xp.get_concrete_value(xp.detach(logits)) is None
        ):
            return run_sweeps()
        self.gibbs_kernel = xp.exp(logits)
        result, limit = run_sweeps(), ABSORPTION_THRESHOLD[layout.dtype] + MAX_STEP_LENGTH
        maxima = [
            xp.get_concrete_value(xp.max(xp.max(x, layout.row_axis), layout.column_axis))
            for x in self._max_log_sums.values()
        ]
        if all(maximum is not None and (maximum < limit).all() for maximum in maxima):
            return result
        self.gibbs_kernel = None
        return run_sweeps()

    def scale_rows(self, log_v: Array) -> Array:
        """Returns log u."""
        return self._scale_side(log_v, self._layout.column_axis)

    def scale_columns(self, log_u: Array) -> Array:
        """Returns log v."""
        return self._scale_side(log_u, self._layout.row_axis)

    def build_plan(self, log_scaling: Array, axis: int) -> Array:
        """The plan after a half-sweep. It is a softmax, so its sums along `axis` are exact."""
        xp, logits = self._layout.xp, self.logits + log_scaling
        maximum = xp.max(xp.detach(logits), axis)
        terms = xp.exp(logits - maximum)
        weights = xp.where(maximum < LOG_ZERO / 2, 0.0, self._weights[axis])
        return terms * (weights / xp.sum(terms, axis))

    def _scale_side(self, log_scaling: Array, axis: int) -> Array:
        layout, xp = self._layout, self._layout.xp
        if self.gibbs_kernel is None:
            log_sums = layout.log_sum_exp(self.logits + log_scaling, axis)
            # A point with no allowed partner keeps its row or column of zeros.
            return xp.where(log_sums < LOG_ZERO / 2, 0.0, self._log_weights[axis] - log_sums)
        padding = xp.astype(self._weights[axis] == 0, layout.dtype)
        sums = layout.multiply_vector(self.gibbs_kernel, xp.exp(log_scaling), axis)
        log_sums = xp.log(sums + padding)
        magnitude = xp.abs(xp.detach(log_sums))
        self._max_log_sums[axis] = xp.maximum(magnitude, self._max_log_sums.get(axis, magnitude))
        return self._log_weights[axis] - log_sums


def run_fixed_sweeps(batch: Batch, sweep_count: int) -> Solution:
    layout, xp, (_, marginals, eps) = batch.layout, batch.layout.xp, batch.problem
    half_sweeps = HalfSweeps(batch)

    def advance_sweep(log_u: Array) -> Array:
        log_v = half_sweeps.scale_columns(log_u)
        if xp.tracks([log_v]):
            # A common shift changes no result. Rounding errors along it would never decay in the
            # backward pass, and the early sweeps would divide them by the smallest weight.
            mean = xp.sum(xp.detach(marginals.b) * log_v, layout.column_axis)
            log_v = log_v - (mean - xp.detach(mean))
        return half_sweeps.scale_rows(log_v)

    def run_sweeps() -> tuple[Array, Array]:
        log_u = half_sweeps.scale_rows(xp.full_like(marginals.b, 0.0))
        log_u = xp.repeat_step(advance_sweep, sweep_count - 1, log_u)
        return log_u, half_sweeps.scale_columns(log_u)

    log_u, log_v = half_sweeps.run_in_stable_domain(run_sweeps)
    plan = half_sweeps.build_plan(log_u, layout.row_axis)
    f, g = batch.row_min + eps * log_u, eps * log_v
    row_sums, column_sums = xp.sum(plan, layout.column_axis), xp.sum(plan, layout.row_axis)
    objective = compute_objective(layout, row_sums, f, column_sums, g)
    return Solution(plan, objective, f, g, xp.full_like(eps, sweep_count), is_infeasible=eps < 0)
