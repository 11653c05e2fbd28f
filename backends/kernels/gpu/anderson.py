"""The update of the column potentials, as in the native `scaling` solver, on Triton's blocks."""

from typing import NamedTuple

import triton
import triton.language as tl

from sinkspec.backends.algorithms.transport.constants import MAX_STEP_LENGTH
from sinkspec.backends.kernels.gpu.tiles import INF, Problems, Settings, mark_invalid, sum_over_cols

_MAX_STEP_LENGTH = tl.constexpr(MAX_STEP_LENGTH)


class SolverState(NamedTuple):
    g: tl.tensor
    """The last accepted point. `sinkhorn_step`, `dual` and `error` belong to it."""
    sinkhorn_step: tl.tensor
    search_direction: tl.tensor
    """From that point to the trial point, in units of eps."""
    # The last two changes of the step, orthonormalised, and the correction of each.
    change1: tl.tensor
    correction1: tl.tensor
    change2: tl.tensor
    correction2: tl.tensor
    dual: tl.tensor
    error: tl.tensor
    is_accelerated: tl.tensor
    n_iterations: tl.tensor


@triton.jit
def initialize_state(
    problems: Problems, batch_index: tl.tensor, cols: tl.tensor, b: tl.tensor
) -> SolverState:
    zero = tl.zeros_like(b)
    if problems.init_g_ptr is None:
        g = zero
    else:
        g = tl.load(
            problems.init_g_ptr + batch_index * problems.n_cols + cols, cols < problems.n_cols, 0
        )
    n_iterations = tl.zeros_like(batch_index).to(tl.int32)
    error = n_iterations.to(b.dtype) + INF
    dual = -error.to(tl.float64)
    return SolverState(
        g.to(tl.float64),
        zero,
        zero,
        zero,
        zero,
        zero,
        zero,
        dual,
        error,
        n_iterations > 0,
        n_iterations,
    )


@triton.jit
def is_unfinished(state: SolverState, settings: Settings, max_iterations: int) -> tl.tensor:
    return (state.error > settings.stopping_tolerance) & (state.n_iterations < max_iterations)


@triton.jit
def get_trial_point(state: SolverState, eps: tl.tensor) -> tl.tensor:
    return state.g + (eps * state.search_direction).to(tl.float64)


@triton.jit
def get_final_point(state: SolverState, eps: tl.tensor, FIXED_ITERATIONS: tl.constexpr) -> tl.tuple:
    """The final g, and the factor for the columns of the plan at `state.g`."""
    if FIXED_ITERATIONS:  # such sweeps scale the columns last
        g, factor = get_trial_point(state, eps), tl.exp(state.search_direction)
    else:
        g, factor = state.g, tl.zeros_like(state.search_direction) + 1
    return g, factor


@triton.jit
def update_state(
    state: SolverState,
    settings: Settings,
    max_iterations: int,
    eps: tl.tensor,
    b: tl.tensor,
    sums: tl.tensor,
    row_dual: tl.tensor,
    FIXED_ITERATIONS: tl.constexpr,
) -> SolverState:
    """`sums` are the column sums at the trial point, and `row_dual` is its ⟨a, f⟩."""
    g, floor = get_trial_point(state, eps), settings.denominator_floor
    step = tl.log((b + floor) / (sums + floor))
    if FIXED_ITERATIONS:  # `floor` must not have changed the step
        direction = mark_invalid((b > 0) & (tl.minimum(b, sums) < 1e8 * floor), step)
        new_state = SolverState(
            g,
            step,
            direction,
            state.change1,
            state.correction1,
            state.change2,
            state.correction2,
            state.dual,
            state.error,
            state.is_accelerated,
            state.n_iterations + 1,
        )
    else:
        is_isolated = (b > settings.stopping_tolerance) & (sums == 0)  # see `get_sum_floor`
        step = mark_invalid(is_isolated, step)
        dual = row_dual + sum_over_cols(b * g)
        rounding_error = 8 * settings.machine_epsilon * eps + 1e-15 * tl.abs(dual)
        # An extrapolation that lowered the dual is replaced by Sinkhorn's step, with no history.
        is_active = is_unfinished(state, settings, max_iterations)
        is_accepted = is_active & (~state.is_accelerated | (dual >= state.dual - rounding_error))
        has_history = is_accepted & (state.n_iterations > 0)
        direction, change, correction = _extrapolate_step(state, b, step, floor)
        is_accelerated = has_history & (sum_over_cols(direction * (b - sums)) > 0)
        step_length = tl.max(tl.abs(direction), 2, keep_dims=True)
        direction /= tl.maximum(step_length / _MAX_STEP_LENGTH, 1.0)
        step = tl.where(is_accepted, step, state.sinkhorn_step)
        new_state = SolverState(
            tl.where(is_accepted, g, state.g),
            step,
            tl.where(is_accelerated, direction, step),
            tl.where(has_history, change, 0.0),
            tl.where(has_history, correction, 0.0),
            tl.where(has_history, state.change1, 0.0),
            tl.where(has_history, state.correction1, 0.0),
            tl.where(is_accepted, dual, state.dual),
            tl.where(is_accepted, sum_over_cols(tl.abs(b - sums)), state.error),
            is_accelerated,
            state.n_iterations + is_active.to(tl.int32),
        )
    return new_state


@triton.jit
def _extrapolate_step(
    state: SolverState, b: tl.tensor, step: tl.tensor, floor: tl.tensor
) -> tl.tuple:
    """Anderson's direction, and the newest change and correction, by truncated Gram-Schmidt."""
    change = state.sinkhorn_step - step
    correction = state.search_direction - change
    squared_norm, direction = sum_over_cols(b * change * change), step
    changes, corrections = (state.change1, state.change2), (state.correction1, state.correction2)
    for k in tl.static_range(2):
        projection = sum_over_cols(b * changes[k] * change)
        change = change - projection * changes[k]
        correction = correction - projection * corrections[k]
        direction += sum_over_cols(b * changes[k] * step) * corrections[k]
    remaining = sum_over_cols(b * change * change)
    scale = 1 / tl.sqrt(remaining + 1e-6 * squared_norm + floor * tl.sqrt(floor))
    change, correction = change * scale, correction * scale
    return direction + sum_over_cols(b * change * step) * correction, change, correction
