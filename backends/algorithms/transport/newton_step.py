"""Damped Newton steps on the column scalings of fixed logits, with the rows scaled exactly.

Arrays are `(batch, rows, columns)`, and the weights sum to `WORKING_MASS`.
"""

import math
from typing import NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import WORKING_MASS
from sinkspec.backends.algorithms.transport.layout import finite_or_zero
from sinkspec.backends.algorithms.transport.schur_solver import Laplacian
from sinkspec.spec.rules import MACHINE_EPSILON

_INITIAL_RADIUS, _MIN_RADIUS, _MAX_RADIUS = 4.0, 0.25, 1e6


class ScalingProblem(NamedTuple):
    logits: Array
    a: Array
    b: Array


class NewtonState(NamedTuple):
    log_scaling: Array
    search_direction: Array
    """The last step that was proposed."""
    radius: Array
    """The trust radius, which bounds each entry of the next step."""
    step_size: Array
    """The largest entry of `search_direction`, which estimates the error of `log_scaling` before
    that step. It is infinite if the step was rejected or the radius could hide that error."""
    residual: Array
    remaining_steps: Array
    step_tolerance: Array
    """The `step_size` at which the caller stops."""


def start_newton(
    xp: Ops, log_scaling: Array, max_steps: Array, step_tolerance: Array
) -> NewtonState:
    unknown, radius = xp.full_like(max_steps, math.inf), xp.full_like(max_steps, _INITIAL_RADIUS)
    return NewtonState(
        log_scaling, 0 * log_scaling, radius, unknown, unknown, max_steps, step_tolerance
    )


def scale_rows(xp: Ops, logits: Array, a: Array) -> tuple[Array, Array]:
    """The plan with row sums `a`, and each row's log-sum-exp."""
    row_max = finite_or_zero(xp, xp.max(logits, -1))
    # As a square, since an entry can be representable when its exponential alone is not.
    root = xp.exp_in_place(0.5 * (logits - row_max))
    sums = xp.maximum(xp.sum(root * root, -1), 1.0)
    return root * (a / sums) * root, row_max + xp.log(sums)


def get_column_errors(xp: Ops, laplacian: Laplacian, a: Array, b: Array) -> tuple[Array, Array]:
    """`b` minus the plan's column sums once its rows sum to `a`, and the rounding error of that.

    Each entry is split into a part on a fixed-point grid, whose sums are exact, and a remainder.
    """
    mass = xp.sum(b, -1)
    high = (laplacian.plan + 2 * mass) - 2 * mass
    low = laplacian.plan - high
    row_errors = (a - xp.sum(high, -1)) - xp.sum(low, -1)
    errors = (b - xp.sum(high, -2)) - xp.sum(low, -2)
    errors = errors - xp.sum_over_rows(row_errors, laplacian.conditional)
    # What is left of the difference between the masses belongs to all columns alike.
    errors = errors - b * (xp.sum(errors, -1) / xp.where(mass > 0, mass, 1.0))
    return errors, 4 * MACHINE_EPSILON[xp.get_dtype(b)] * xp.sum(xp.abs(low), -2)


def _get_sweep_step(xp: Ops, logits: Array, a: Array, b: Array) -> Array:
    """Sinkhorn's step. A column whose sum has underflowed is scaled by its largest entry."""
    plan, log_sums = scale_rows(xp, logits, a)
    ratio = xp.sum(plan, -2) / xp.where(b > 0, b, 1.0)
    del plan
    largest = xp.max(logits + (xp.log(a) - log_sums), -2)
    is_resolved = (ratio > 1e-8) & (ratio < 1e30)
    step = xp.where(is_resolved, -xp.log(ratio), xp.log(b) - largest)
    return finite_or_zero(xp, step)


def take_newton_step(
    xp: Ops,
    state: NewtonState,
    data: ScalingProblem,
    stopping_tolerance: float,
    accuracy: float = 1.0,
    may_iterate: bool = False,
) -> NewtonState:
    """Takes a sweep and then, unless the residual is within tolerance, a Newton step.

    Rounding errors alone make no step as long as `accuracy`.
    """
    dtype, (logits, a, b) = xp.get_dtype(data.b), data
    mass = WORKING_MASS[dtype]
    sweep = _get_sweep_step(xp, logits + state.log_scaling, a, b)
    log_scaling = state.log_scaling + sweep
    logits = logits + log_scaling
    plan, log_sums = scale_rows(xp, logits, a)
    laplacian = Laplacian(xp, plan)
    errors, rounding = get_column_errors(xp, laplacian, a, b)
    residual = xp.sum(xp.abs(errors), -1) / mass

    # Damping each column by its own error bounds its step by the radius, however light it is,
    # and vanishes at the solution.
    damping = xp.abs(errors) / state.radius + rounding / accuracy
    search_direction = laplacian.solve_system(errors, damping, may_iterate, fixes_gauge=False)
    del plan, laplacian
    search_direction = xp.where(
        b > 0, search_direction - xp.sum(b / mass * search_direction, -1), 0.0
    )
    step_size = xp.max(xp.abs(search_direction), -1)

    gain = -xp.sum(a / mass * scale_rows(xp, logits - log_sums + search_direction, a)[1], -2)
    slope = xp.sum(errors / mass * search_direction, -1)
    rounding_error = (
        8 * MACHINE_EPSILON[dtype] * (1 + xp.sum(b / mass * xp.abs(search_direction), -1))
    )
    is_accepted = gain > 0.05 * slope - rounding_error
    # The dual cannot show the progress of light columns; a reversal shows that they overshot.
    has_overshot = (
        (slope < rounding_error)
        & (xp.sum(search_direction * state.search_direction, -1) < 0)
        & (step_size > 1)
    )
    grown = xp.where(gain > 0.3 * slope - rounding_error, 4 * state.radius, state.radius)
    shrunk = xp.where(step_size < state.radius, step_size, state.radius) / 4
    radius = xp.where(is_accepted & ~has_overshot, grown, shrunk)
    return NewtonState(
        xp.where(
            is_accepted & (residual > stopping_tolerance),
            log_scaling + search_direction,
            log_scaling,
        ),
        xp.where(is_accepted, search_direction, 0.0),
        xp.minimum(xp.maximum(radius, _MIN_RADIUS), _MAX_RADIUS),
        xp.where(is_accepted & (state.radius >= _INITIAL_RADIUS), step_size, math.inf),
        residual,
        state.remaining_steps - 1,
        state.step_tolerance,
    )
