"""The robust solver, for the few problems that sweeps cannot finish.

It follows the solution while eps falls to its target, by Newton's method in stages of constant
eps. A stage ends only when the potentials have stopped moving. A small residual is not enough:
a group of points whose imbalance it hides would be disconnected from the rest at the next eps.
"""

import math
from typing import NamedTuple

from sinkspec.backends.algorithms.array_ops import BATCH_FIRST
from sinkspec.backends.algorithms.primitive import Array, map_arrays
from sinkspec.backends.algorithms.transport.constants import WORKING_MASS
from sinkspec.backends.algorithms.transport.cost_operator import compute_reduced_cost
from sinkspec.backends.algorithms.transport.layout import AxisLayout, finite_or_zero
from sinkspec.backends.algorithms.transport.newton_step import (
    NewtonState,
    ScalingProblem,
    scale_rows,
    start_newton,
    take_newton_step,
)
from sinkspec.backends.algorithms.transport.problem import (
    Problem,
    apply_c_transform,
    centre_potentials,
)
from sinkspec.backends.algorithms.transport.scaling import Progress
from sinkspec.backends.algorithms.transport.types import Solution

_MAX_ITERATIONS_PER_STAGE = 20
_EPS_DECAY_FACTOR, _MIN_EPS_RATIO = 4.0, 1.2
# The first eps is at most this many times the target, and grows by the same factor until a stage
# converges. Starting from the costs' spread would leave potentials as large as any finite mask.
_EPS_GROWTH_FACTOR = 256.0
# Sweeps that reached this residual are continued at the target eps.
_NEARLY_SOLVED_RESIDUAL = 3e-3


class _Stage(NamedTuple):
    """At `eps`, the column potentials are `absorbed_g + eps * (remainder + log_scaling)`."""

    eps: Array
    absorbed_g: Array
    remainder: Array
    """What rounding left over when earlier stages moved into `absorbed_g`."""
    log_scaling: Array
    next_eps: Array
    converged_eps: Array
    """The eps of the last stage above the target that converged; 0 before the first."""
    displacement: Array
    """The change of the potentials since then."""
    slope: Array
    """Their derivative in eps, from the last two stages that converged."""
    iterations: Array
    is_finished: Array
    is_infeasible: Array


class _StageData(NamedTuple):
    cost: Array
    a: Array
    b: Array
    eps: Array
    max_eps: Array
    """At this eps every problem that has a plan is easy."""


class _Outcome(NamedTuple):
    solution: Solution
    residual: Array
    """Set to 0 once Newton's method has run."""


def _proves_infeasible(
    layout: AxisLayout, data: _StageData, direction: Array, stopping_tolerance: float
) -> Array:
    """Whether the dual grows without bound along `direction` (Farkas's lemma)."""
    xp = layout.xp
    direction = xp.where(data.b > 0, direction - xp.sum(data.b * direction, -1), 0.0)
    extent = xp.max(xp.abs(direction), -1)
    best = xp.max(xp.where(data.cost < math.inf, direction, -extent), -1)
    growth = xp.sum(data.b * direction, -1) - xp.sum(data.a * best, -2)
    return growth > (stopping_tolerance + 32 * layout.machine_epsilon) * extent


def _get_final_eps(layout: AxisLayout, absorbed_g: Array, eps: Array) -> Array:
    """The target, or the smallest eps that `absorbed_g` and `remainder` together resolve.

    The latter changes the plan far less than rounding the costs does.
    """
    xp = layout.xp
    return xp.maximum(eps, 16 * layout.machine_epsilon**2 * xp.max(xp.abs(absorbed_g), -1))


def _get_logits(layout: AxisLayout, cost: Array, state: _Stage) -> tuple[Array, Array]:
    """The logits without `log_scaling`, and the row potentials that make each row's maximum 0."""
    xp = layout.xp
    reduced, row_min = compute_reduced_cost(layout, cost, state.absorbed_g)
    logits = state.remainder - reduced / state.eps
    row_max = finite_or_zero(xp, xp.max(logits, -1))
    return logits - row_max, row_min - state.eps * row_max


def _run_stage(
    layout: AxisLayout, stopping_tolerance: float, max_iter: int, old: _Stage, data: _StageData
) -> _Stage:
    xp, eps, mass = layout.xp, old.next_eps, WORKING_MASS[layout.dtype]
    absorbed_g = old.absorbed_g + old.eps * (old.remainder + old.log_scaling)
    remainder = old.remainder - (absorbed_g - old.absorbed_g) / old.eps + old.log_scaling
    remainder = remainder * (old.eps / eps)
    absorbed_g = centre_potentials(layout, absorbed_g, data.b)
    # Near a vertex the potentials are linear in eps.
    initial_log_scaling = old.slope * (1 - old.eps / eps)
    state = old._replace(eps=eps, absorbed_g=absorbed_g, remainder=remainder)

    def is_stage_converged(newton: NewtonState, step_tolerance: Array) -> Array:
        is_stationary = (newton.step_size < step_tolerance) & (newton.residual < 0.1)
        return is_stationary | (newton.residual <= stopping_tolerance)

    def is_active(newton: NewtonState) -> Array:
        # A large log-scaling is too coarse for the last digits, until the next stage absorbs it.
        resolution = 4 * layout.machine_epsilon * xp.max(xp.abs(newton.log_scaling), -1)
        has_converged = is_stage_converged(newton, xp.maximum(newton.step_tolerance, resolution))
        return ~has_converged & (newton.remaining_steps > 0)

    final_eps = _get_final_eps(layout, absorbed_g, data.eps)
    is_final = eps <= 2 * final_eps - data.eps
    max_steps = xp.minimum(max_iter - old.iterations, _MAX_ITERATIONS_PER_STAGE)
    logits = _get_logits(layout, data.cost, state)[0]
    newton = xp.iterate_while(
        is_active,
        lambda newton, scaling: take_newton_step(xp, newton, scaling, stopping_tolerance),
        start_newton(
            xp, initial_log_scaling, max_steps, step_tolerance=xp.astype(~is_final, layout.dtype)
        ),
        ScalingProblem(logits, mass * data.a, mass * data.b),
    )

    has_converged = is_stage_converged(newton, 1.0)
    is_at_rounding_level = newton.residual < 16 * layout.machine_epsilon
    has_stalled = is_at_rounding_level & (xp.max(xp.abs(newton.log_scaling), -1) < 1)
    is_solved = is_final & ((newton.residual <= stopping_tolerance) | has_stalled)
    is_infeasible = _proves_infeasible(layout, data, newton.log_scaling, stopping_tolerance)
    ratio = xp.where(old.converged_eps > 0, old.converged_eps / eps, _EPS_DECAY_FACTOR)
    advances = has_converged | (ratio < _MIN_EPS_RATIO) | (eps >= data.max_eps)
    decay = xp.minimum(xp.maximum(ratio * ratio, _MIN_EPS_RATIO), _EPS_DECAY_FACTOR)
    # A stage that did not converge is tried again halfway back to the last one that did.
    growth = xp.where(old.converged_eps > 0, xp.sqrt(ratio), _EPS_GROWTH_FACTOR)
    next_eps = xp.where(
        advances, xp.maximum(eps / decay, final_eps), xp.minimum(eps * growth, data.max_eps)
    )
    displacement, is_checkpoint = old.displacement + eps * newton.log_scaling, advances & ~is_final
    has_slope = is_checkpoint & (old.converged_eps > eps)
    return state._replace(
        log_scaling=newton.log_scaling,
        next_eps=next_eps,
        converged_eps=xp.where(is_checkpoint, eps, old.converged_eps),
        displacement=xp.where(is_checkpoint, 0.0, displacement),
        slope=xp.where(has_slope, displacement / (eps - old.converged_eps), old.slope),
        iterations=old.iterations + max_steps - newton.remaining_steps,
        is_finished=is_infeasible | is_solved,
        is_infeasible=is_infeasible,
    )


def _solve_in_stages(
    layout: AxisLayout,
    previous: _Outcome,
    problem: Problem,
    stopping_tolerance: float,
    max_iter: int,
) -> _Outcome:
    xp, cost, target_eps = layout.xp, problem.cost.to_dense(), problem.eps
    a, b = problem.marginals.a, problem.marginals.b
    g = finite_or_zero(xp, previous.solution.g)
    spread = finite_or_zero(xp, compute_reduced_cost(layout, cost, g)[0])
    max_eps = xp.maximum(xp.minimum(xp.max(xp.max(spread, -2), -1) / 64, 1e30), target_eps)
    del spread
    data = _StageData(cost, a, b, target_eps, max_eps)
    eps = xp.minimum(_EPS_GROWTH_FACTOR * target_eps, max_eps)
    eps = xp.where(previous.residual < _NEARLY_SOLVED_RESIDUAL, target_eps, eps)
    absorbed_g, zero = apply_c_transform(layout, problem, g, eps), 0 * b
    is_infeasible = _proves_infeasible(layout, data, g, stopping_tolerance)
    initial_stage = _Stage(
        eps=eps,
        absorbed_g=absorbed_g,
        remainder=zero,
        log_scaling=zero,
        next_eps=eps,
        converged_eps=0 * eps,
        displacement=zero,
        slope=zero,
        iterations=previous.solution.iterations,
        is_finished=is_infeasible,
        is_infeasible=is_infeasible,
    )
    state = xp.iterate_while(
        lambda state: ~state.is_finished & (state.iterations < max_iter),
        lambda state, data: _run_stage(layout, stopping_tolerance, max_iter, state, data),
        initial_stage,
        data,
    )

    # If max_iter was reached, the last potentials are still evaluated at the target eps.
    final_eps = _get_final_eps(layout, state.absorbed_g, target_eps)
    eps_ratio = xp.where(state.is_finished, 1.0, xp.maximum(state.eps / final_eps, 1.0))
    logits, f = _get_logits(layout, cost, state)
    logits = logits + state.log_scaling
    row_max = finite_or_zero(xp, xp.max(logits, -1))
    plan, log_sums = scale_rows(xp, (logits - row_max) * xp.minimum(eps_ratio, 1e30), a)
    f = f - state.eps * row_max + target_eps * (xp.log(xp.where(a > 0, a, 1.0)) - log_sums)
    g = state.absorbed_g + state.eps * (state.remainder + state.log_scaling)
    # Not from the potentials, which a large eps may have left far larger than the costs.
    entropy = -layout.sum_entries(plan * xp.log(xp.maximum(plan, layout.denominator_floor)))
    objective = problem.cost.compute_transport_cost(layout, plan) - target_eps * entropy
    solution = Solution(plan, objective, f, g, state.iterations, state.is_infeasible)
    return _Outcome(solution, xp.full_like(eps, 0.0))


def finish_with_newton(
    layout: AxisLayout,
    problem: Problem,
    progress: Progress,
    stopping_tolerance: float,
    max_iter: int,
) -> Solution:
    """Continues the problems whose residual is still above `stopping_tolerance`."""
    xp = layout.xp

    def solve_pending(previous: _Outcome, problem: Problem) -> _Outcome:
        previous = map_arrays(layout.from_internal_layout, previous)
        problem = map_arrays(lambda x: xp.make_contiguous(layout.from_internal_layout(x)), problem)
        batch_first = AxisLayout(xp, layout.dtype, BATCH_FIRST)
        outcome = _solve_in_stages(batch_first, previous, problem, stopping_tolerance, max_iter)
        return map_arrays(layout.to_internal_layout, outcome)

    def is_pending(outcome: _Outcome) -> Array:
        return (outcome.residual > stopping_tolerance) & (outcome.solution.iterations < max_iter)

    residual = xp.where(progress.residual == progress.residual, progress.residual, math.inf)
    outcome = _Outcome(progress.to_solution(problem.eps), residual)
    return xp.iterate_while(is_pending, solve_pending, outcome, problem, layout.batch_axis).solution
