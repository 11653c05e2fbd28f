"""Anderson acceleration of the column log-scalings, as in the native `anderson`."""

import math
from typing import NamedTuple

from sinkspec.backends.algorithms.transport.constants import MAX_STEP_LENGTH
from sinkspec.backends.kernels.cpu.runtime.annotations import Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function
from sinkspec.backends.kernels.cpu.runtime.simd import (
    extract_lane,
    horizontal_max,
    horizontal_sum,
    maximum,
    minimum,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import log, sqrt
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits

_HISTORY_LENGTH = 5


class AndersonState(NamedTuple):
    """Each span but `history` has one value for each column."""

    log_scaling: VectorSpan
    """The last accepted point."""
    sinkhorn_step: VectorSpan
    """Sinkhorn's step at that point."""
    search_direction: VectorSpan
    """From that point to the trial point."""
    column_sums: VectorSpan
    """At the trial point."""
    history: VectorSpan
    """A ring buffer of pairs: an orthonormalised change of the step, and its correction."""


def get_anderson_lengths(vector_count: int) -> AndersonState:
    """The argument of `plan_workspace`."""
    return AndersonState(
        log_scaling=vector_count,
        sinkhorn_step=vector_count,
        search_direction=vector_count,
        column_sums=vector_count,
        history=2 * _HISTORY_LENGTH * vector_count,
    )


@jit_function
def compute_weighted_dot(weights: VectorSpan, x: VectorSpan, y: VectorSpan, length: int) -> Simd:
    total = splat(x, 0)
    for k in range(length):
        total += weights[k] * x[k] * y[k]
    return horizontal_sum(total)


@jit_function
def accept_and_extrapolate(
    state: AndersonState, b: VectorSpan, length: int, point_count: int
) -> bool:
    """Accepts the trial point, and proposes the next one from `point_count` earlier points.

    Returns whether the proposal is Anderson's extrapolation and not Sinkhorn's step.
    """
    step, direction, sums = state.sinkhorn_step, state.search_direction, state.column_sums
    floor = get_limits(sums).denominator_floor
    newest = (point_count + _HISTORY_LENGTH - 1) % _HISTORY_LENGTH
    change = state.history + 2 * newest * length
    correction = change + length
    for k in range(length):
        new_step = log((b[k] + floor) / (sums[k] + floor))
        change[k] = step[k] - new_step
        correction[k] = direction[k] - change[k]
        state.log_scaling[k] += direction[k]
        step[k] = direction[k] = new_step
    if point_count == 0:
        return False
    squared_norm = compute_weighted_dot(b, change, change, length)
    for age in range(min(point_count, _HISTORY_LENGTH) - 1, -1, -1):
        older = state.history + 2 * ((newest + _HISTORY_LENGTH - age) % _HISTORY_LENGTH) * length
        projection, scale = splat(change, 0), splat(change, 1)
        if age:
            projection = compute_weighted_dot(b, change, older, length)
        else:
            remaining = compute_weighted_dot(b, change, change, length)
            scale /= sqrt(remaining + 1e-6 * squared_norm + floor * math.sqrt(floor))
        for k in range(length):
            change[k] = scale * change[k] - projection * older[k]
            correction[k] = scale * correction[k] - projection * older[length + k]
        coefficient = compute_weighted_dot(b, older, step, length)
        for k in range(length):
            direction[k] += coefficient * older[length + k]
    slope = step_length = splat(change, 0)
    for k in range(length):
        slope += direction[k] * (b[k] - sums[k])
        step_length = maximum(abs(direction[k]), step_length)
    is_ascent = extract_lane(horizontal_sum(slope), 0) > 0
    scale = minimum(MAX_STEP_LENGTH / horizontal_max(step_length), 1)
    for k in range(length):
        direction[k] = direction[k] * scale if is_ascent else step[k]
    return is_ascent
