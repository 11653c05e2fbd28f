"""Refines a converged solution until its derivatives are accurate.

A residual of `tol` does not determine the entries of the plan below about `tol`. They can carry
a whole derivative: near a permutation, between clusters, and at points of tiny weight. They are
accurate, to a relative √tol, once Newton's step on the log-scalings is shorter than that. Only a
backward pass needs this, so the forward pass omits it.
"""

import math
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Primitive
from sinkspec.backends.algorithms.transport.constants import (
    DENOMINATOR_FLOOR,
    WORKING_MASS,
    get_derivative_accuracy,
)
from sinkspec.backends.algorithms.transport.layout import should_transpose
from sinkspec.backends.algorithms.transport.newton_step import (
    ScalingProblem,
    get_column_errors,
    scale_rows,
    start_newton,
    take_newton_step,
)
from sinkspec.backends.algorithms.transport.schur_solver import Laplacian, invert_or_zero
from sinkspec.backends.algorithms.transport.types import (
    RefinedSolution,
    SolvedProblems,
    SolveOptions,
    infer_gradient_specs,
)
from sinkspec.spec.result import PADDING_POTENTIAL

_MAX_STEPS = 100


class _ScaledSolution(NamedTuple):
    """A batch `(count, M, N)` with N ≤ M, scaled to `WORKING_MASS`."""

    cost: Array
    a: Array
    b: Array
    eps: Array
    plan: Array
    f: Array
    g: Array
    log_scale: Array


class _Refinement(NamedTuple):
    plan: Array
    x: Array
    """x and y are added to the logarithms of the rows and of the columns."""
    y: Array
    is_pending: Array


def get_working_scale(xp: Ops, mass: Array) -> Array:
    """The factor that takes a plan of this mass to `WORKING_MASS`."""
    dtype = xp.get_dtype(mass)
    return WORKING_MASS[dtype] / xp.where(
        mass > DENOMINATOR_FLOOR[dtype], mass, DENOMINATOR_FLOOR[dtype]
    )


def has_light_point(xp: Ops, weights: Array, axis: int) -> Array:
    """Whether a weight is so small that the solvers did not resolve its entries of the plan."""
    lightest = xp.min(xp.where(weights > 0, weights, math.inf), axis)
    return lightest < DENOMINATOR_FLOOR[xp.get_dtype(weights)] ** 0.5 * xp.sum(weights, axis)


def _take_first_step(xp: Ops, solution: _ScaledSolution, accuracy: float) -> _Refinement:
    """One undamped step on the plan as it is, which is all that most problems need."""
    a, b, plan = solution.a, solution.b, solution.plan
    laplacian = Laplacian(xp, plan)
    errors, rounding = get_column_errors(xp, laplacian, a, b)
    y = laplacian.solve_system(errors, rounding / accuracy)
    y = xp.where(b > 0, y - xp.sum(b * y, -1) * invert_or_zero(xp, xp.sum(b, -1)), 0.0)
    x = xp.where(a > 0, a * laplacian.inverse_rows - 1, 0.0)
    x = x - xp.matmul(laplacian.conditional, xp.transpose(y))
    error = xp.maximum(xp.max(xp.abs(x), -2), xp.max(xp.abs(y), -1))
    is_accurate = (error <= accuracy) & ~(has_light_point(xp, a, -2) | has_light_point(xp, b, -1))
    x, y = xp.where(is_accurate, x, 0.0), xp.where(is_accurate, y, 0.0)
    return _Refinement(plan * ((1 + x) + y), x, y, ~is_accurate)


def _run_newton(xp: Ops, solution: _ScaledSolution, accuracy: float) -> _Refinement:
    cost, a, b, eps, plan, f, g, log_scale = solution
    dtype = xp.get_dtype(plan)
    # The plan is the more precise source, as the potentials were rounded before eps divides them.
    floor = DENOMINATOR_FLOOR[dtype] * WORKING_MASS[dtype]
    log_a = xp.log(xp.where(a > 0, a, 1.0))
    implied = xp.minimum((f + g - cost) / eps + log_scale, math.log(floor)) - log_a
    logits = xp.where(plan > floor, xp.log(xp.maximum(plan, floor) / xp.maximum(a, floor)), implied)
    logits = xp.where((a > 0) & (b > 0), logits, -math.inf)
    del implied
    state = xp.iterate_while(
        lambda state: (state.step_size > state.step_tolerance) & (state.remaining_steps > 0),
        lambda state, data: take_newton_step(xp, state, data, -1.0, accuracy, may_iterate=True),
        start_newton(xp, 0 * b, xp.full_like(eps, _MAX_STEPS), xp.full_like(eps, accuracy)),
        ScalingProblem(logits, a, b),
    )
    plan, log_sums = scale_rows(xp, logits + state.log_scaling, a)
    return _Refinement(plan, -log_sums, state.log_scaling, eps < 0)


def _refine_solution(xp: Ops, inputs: SolvedProblems, options: SolveOptions) -> RefinedSolution:
    cost, a, b, eps, plan, f, g, residual = inputs
    *batch_shape, row_count, column_count = xp.get_dynamic_shape(plan)
    dtype, is_transposed = xp.get_dtype(plan), should_transpose(xp.get_shape(plan))
    accuracy = get_derivative_accuracy(options.tol, dtype)

    def flatten_batch(x: Array, *core_shape: Any) -> Array:
        x = xp.reshape(x, (-1, *core_shape))
        return xp.transpose(x) if is_transposed else x

    def restore_batch(x: Array, *core_shape: Any) -> Array:
        return xp.reshape(xp.transpose(x) if is_transposed else x, (*batch_shape, *core_shape))

    cost, plan = (flatten_batch(x, row_count, column_count) for x in (cost, plan))
    a, f = (x if x is None else flatten_batch(x, row_count, 1) for x in (a, f))
    b, g = (x if x is None else flatten_batch(x, 1, column_count) for x in (b, g))
    if is_transposed:
        a, b, f, g = b, a, g, f
    is_converged = flatten_batch(residual, 1, 1) <= options.tol
    scale = get_working_scale(xp, xp.sum(xp.sum(plan, -2), -1))
    eps = xp.full_like(scale, options.eps) if eps is None else flatten_batch(eps, 1, 1)

    def scale_weights(weights: Array | None, potentials: Array, axis: int) -> Array:
        weights = xp.full_like(potentials, 1.0) if weights is None else weights
        weights = xp.where(is_converged & (potentials > PADDING_POTENTIAL / 2), weights, 0.0)
        return weights * get_working_scale(xp, xp.sum(weights, axis))

    plan = plan * scale
    converged_plan = xp.where(is_converged, plan, 0.0)
    a, b = scale_weights(a, f, -2), scale_weights(b, g, -1)
    solution = _ScaledSolution(cost, a, b, eps, converged_plan, f, g, xp.log(scale))
    refined = xp.iterate_while(
        lambda refinement: refinement.is_pending,
        lambda _, solution: _run_newton(xp, solution, accuracy),
        _take_first_step(xp, solution, accuracy),
        solution,
    )
    f_change, g_change = (xp.where(is_converged, eps * z, 0.0) for z in (refined.x, refined.y))
    if is_transposed:
        f_change, g_change = g_change, f_change
    return RefinedSolution(
        restore_batch(xp.where(is_converged, refined.plan, plan), row_count, column_count),
        restore_batch(f_change, row_count, 1),
        restore_batch(g_change, 1, column_count),
    )


# A problem that did not converge stays as it is.
REFINEMENT = Primitive(
    "refine",
    SolvedProblems,
    RefinedSolution,
    SolveOptions,
    infer_gradient_specs,
    native=_refine_solution,
)
