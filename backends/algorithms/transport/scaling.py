"""The fast solver: Sinkhorn's scaling iteration with safeguarded Anderson acceleration.

The rows are always scaled exactly, so the unknown is `log_scaling`, the logarithm of the column
scalings. A round of sweeps uses one Gibbs kernel. When `log_scaling` grows too large for it, the
next round absorbs it into the potentials and rebuilds the kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.control_flow import Condition, State
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport import anderson
from sinkspec.backends.algorithms.transport.constants import ABSORPTION_THRESHOLD, MAX_STEP_LENGTH
from sinkspec.backends.algorithms.transport.cost_operator import GibbsKernel
from sinkspec.backends.algorithms.transport.layout import AxisLayout
from sinkspec.backends.algorithms.transport.marginals import MarginalConstraint
from sinkspec.backends.algorithms.transport.preprocess import Batch
from sinkspec.backends.algorithms.transport.problem import (
    Problem,
    absorb_scaling,
    apply_c_transform,
    centre_initial_potentials,
    compute_objective,
)
from sinkspec.backends.algorithms.transport.types import Solution

# With so few columns, acceleration costs more than the sweep. So it starts only when a sweep
# leaves more than `_SLOW_CONVERGENCE_RATE` of the residual.
_MAX_UNACCELERATED_COLUMNS, _SLOW_CONVERGENCE_RATE = 16, 0.6
# On an accelerator, the host waits for the residuals only once in this many sweeps.
CONVERGENCE_CHECK_INTERVAL = 4


class Progress(NamedTuple):
    """The state after a round. The column potentials are `absorbed_g + eps * log_scaling`."""

    plan: Array
    objective: Array
    f: Array
    absorbed_g: Array
    log_scaling: Array
    residual: Array
    iterations: Array

    def to_solution(self, eps: Array) -> Solution:
        g, is_infeasible = self.absorbed_g + eps * self.log_scaling, self.residual < 0
        return Solution(self.plan, self.objective, self.f, g, self.iterations, is_infeasible)


class _SweepData(NamedTuple):
    gibbs_kernel: GibbsKernel
    marginals: MarginalConstraint


class _UnacceleratedState(NamedTuple):
    v: Array
    factor: Array
    """Sinkhorn's update of `v`."""
    residual: Array
    is_converging_fast: Array
    iterations: Array


class _AcceleratedState(NamedTuple):
    log_scaling: Array
    """The last accepted point. `dual`, `residual` and Sinkhorn's `step` belong to it."""
    dual: Array
    residual: Array
    step: Array
    update: Array
    """From there to the point to try next."""
    is_extrapolated: Array
    iterations: Array
    history: anderson.AndersonHistory


def _compute_sums(layout: AxisLayout, data: _SweepData, v: Array) -> tuple[Array, Array]:
    """K·v, and the column sums of the plan once its rows are scaled."""
    gibbs_kernel, marginals = data
    row_sums = (
        gibbs_kernel.multiply_vector(layout, v, layout.column_axis) + layout.denominator_floor
    )
    u = marginals.get_row_scaling(row_sums)
    return row_sums, v * gibbs_kernel.multiply_vector(layout, u, layout.row_axis)


def _take_unaccelerated_sweep(
    layout: AxisLayout, state: _UnacceleratedState, data: _SweepData
) -> _UnacceleratedState:
    xp, v = layout.xp, state.v * state.factor
    _, column_sums = _compute_sums(layout, data, v)
    residual = xp.sum(xp.abs(data.marginals.get_column_error(column_sums)), layout.column_axis)
    factor = data.marginals.get_column_factor(layout, column_sums)
    is_converging_fast = residual < _SLOW_CONVERGENCE_RATE * state.residual
    return _UnacceleratedState(v, factor, residual, is_converging_fast, state.iterations + 1)


def _take_accelerated_sweep(
    layout: AxisLayout, state: _AcceleratedState, data: _SweepData
) -> _AcceleratedState:
    xp, axis, marginals = layout.xp, layout.column_axis, data.marginals
    log_scaling = state.log_scaling + state.update
    row_sums, column_sums = _compute_sums(layout, data, xp.exp(log_scaling))
    dual = marginals.compute_dual(layout, log_scaling, row_sums)
    error = marginals.get_column_error(column_sums)
    step = xp.log(marginals.get_column_factor(layout, column_sums))

    # An extrapolation that lowered the dual is dropped, with its history, for Sinkhorn's step.
    rounding_error = 4 * layout.machine_epsilon * (1 + xp.max(xp.abs(log_scaling), axis))
    is_accepted = ~state.is_extrapolated | (dual >= state.dual - rounding_error)
    keep_history = xp.astype(is_accepted & (state.dual > -math.inf), layout.dtype)
    update, history = anderson.extrapolate_step(
        layout,
        state.history,
        marginals.b,
        last_update=state.update,
        last_step=state.step,
        step=step,
        keep_history=keep_history,
    )
    is_extrapolated = (keep_history > 0) & (xp.sum_product(update, error, axis) > 0)
    step = xp.where(is_accepted, step, state.step)
    update = xp.where(is_extrapolated, update, step)
    update = update / xp.maximum(xp.max(xp.abs(update), axis) / MAX_STEP_LENGTH, 1.0)
    return _AcceleratedState(
        log_scaling=xp.where(is_accepted, log_scaling, state.log_scaling),
        dual=xp.where(is_accepted, dual, state.dual),
        residual=xp.where(is_accepted, xp.sum(xp.abs(error), axis), state.residual),
        step=step,
        update=update,
        is_extrapolated=is_extrapolated,
        iterations=state.iterations + 1,
        history=history,
    )


class _ScalingSolver:
    def __init__(self, layout: AxisLayout, stopping_tolerance: float, max_sweeps: int) -> None:
        self._layout, self._xp = layout, layout.xp
        self._stopping_tolerance, self._max_sweeps = stopping_tolerance, max_sweeps

    def is_unfinished(self, state: Progress | _AcceleratedState | _UnacceleratedState) -> Array:
        return (state.residual > self._stopping_tolerance) & (state.iterations < self._max_sweeps)

    def run_first_round(self, progress: Progress, problem: Problem, row_min: Array) -> Progress:
        gibbs_kernel = problem.cost.build_initial_kernel(self._layout, row_min, problem.eps)
        data = _SweepData(gibbs_kernel, problem.marginals)
        column_count = self._xp.get_shape(problem.marginals.b)[self._layout.column_axis]
        if column_count is not None and column_count <= _MAX_UNACCELERATED_COLUMNS:
            progress = self._run_unaccelerated(progress, data)
        else:
            progress = self._run_accelerated(progress, data)
        return self._build_plan(progress, data, row_min, problem.eps)

    def run_next_round(self, progress: Progress, problem: Problem) -> Progress:
        layout, xp, eps = self._layout, self._xp, problem.eps
        g, log_scaling = absorb_scaling(progress.absorbed_g, progress.log_scaling, eps)
        g = apply_c_transform(layout, problem, g, eps)
        gibbs_kernel, row_min = problem.cost.build_kernel(layout, g, eps)
        data = _SweepData(gibbs_kernel, problem.marginals)
        log_scaling = xp.where(xp.abs(log_scaling) < MAX_STEP_LENGTH, log_scaling, 0.0)
        progress = progress._replace(absorbed_g=g, log_scaling=log_scaling)
        return self._build_plan(self._run_accelerated(progress, data), data, row_min, eps)

    def _repeat_sweeps(
        self, take_sweep: Callable[..., Any], is_active: Condition, state: State, data: _SweepData
    ) -> State:
        layout, xp = self._layout, self._xp
        sweep_count = CONVERGENCE_CHECK_INTERVAL if xp.is_on_accelerator(data.marginals.b) else 1

        def take_sweeps(state: State, data: _SweepData) -> State:
            state = take_sweep(layout, state, data)
            for _ in range(sweep_count - 1):
                state = xp.select_state(is_active(state), take_sweep(layout, state, data), state)
            return state

        return xp.iterate_while(is_active, take_sweeps, state, data, layout.batch_axis)

    def _run_unaccelerated(self, progress: Progress, data: _SweepData) -> Progress:
        layout, xp = self._layout, self._xp
        max_scaling = math.exp(ABSORPTION_THRESHOLD[layout.dtype])

        def is_active(state: _UnacceleratedState) -> Array:
            v = state.v * state.factor
            is_in_range = xp.max(v + 1 / v, layout.column_axis) < max_scaling
            return self.is_unfinished(state) & state.is_converging_fast & is_in_range

        one, residual = xp.full_like(data.marginals.b, 1.0), progress.residual
        state = _UnacceleratedState(one, one, residual, residual > 0, progress.iterations)
        state = self._repeat_sweeps(_take_unaccelerated_sweep, is_active, state, data)
        return progress._replace(
            log_scaling=xp.log(state.v), residual=state.residual, iterations=state.iterations
        )

    def _run_accelerated(self, progress: Progress, data: _SweepData) -> Progress:
        layout, xp = self._layout, self._xp

        def is_active(state: _AcceleratedState) -> Array:
            largest = xp.max(xp.abs(state.log_scaling), layout.column_axis)
            return self.is_unfinished(state) & (largest < ABSORPTION_THRESHOLD[layout.dtype])

        zero, dual = xp.full_like(data.marginals.b, 0.0), xp.full_like(progress.residual, -math.inf)
        state = _AcceleratedState(
            log_scaling=progress.log_scaling,
            dual=dual,
            residual=progress.residual,
            step=zero,
            update=zero,
            is_extrapolated=dual > 0,
            iterations=progress.iterations,
            history=anderson.start_history(zero),
        )
        state = self._repeat_sweeps(_take_accelerated_sweep, is_active, state, data)
        return progress._replace(
            log_scaling=state.log_scaling, residual=state.residual, iterations=state.iterations
        )

    def _build_plan(
        self, progress: Progress, data: _SweepData, row_min: Array, eps: Array
    ) -> Progress:
        layout, marginals, v = self._layout, data.marginals, self._xp.exp(progress.log_scaling)
        row_sums, column_sums = _compute_sums(layout, data, v)
        u = marginals.get_row_scaling(row_sums)
        f = row_min + eps * marginals.get_log_row_scaling(layout, row_sums)
        g = progress.absorbed_g + eps * progress.log_scaling
        objective = compute_objective(layout, marginals.a, f, column_sums, g)
        plan = data.gibbs_kernel.scale_to_plan(u, v)
        return progress._replace(plan=plan, objective=objective, f=f)


def run_scaling_solver(batch: Batch, stopping_tolerance: float, max_sweeps: int) -> Progress:
    """Iterates each solvable problem to `stopping_tolerance`, for at most `max_sweeps` sweeps."""
    layout, xp, problem = batch.layout, batch.layout.xp, batch.problem
    solver, b = _ScalingSolver(layout, stopping_tolerance, max_sweeps), problem.marginals.b
    zero, iterations = xp.full_like(b, 0.0), xp.full_like(problem.eps, 0.0)
    residual = xp.where(batch.is_solvable, math.inf, iterations)
    initial = Progress(None, None, None, zero, zero, residual, iterations)

    def run_first_round() -> Progress:  # a variable would keep its plan alive in later rounds
        if batch.initial_g is None:
            return solver.run_first_round(initial, problem, batch.row_min)
        g = centre_initial_potentials(xp, batch.initial_g, b, layout.column_axis)
        return solver.run_next_round(initial._replace(absorbed_g=g), problem)

    return xp.iterate_while(
        solver.is_unfinished, solver.run_next_round, run_first_round(), problem, layout.batch_axis
    )
