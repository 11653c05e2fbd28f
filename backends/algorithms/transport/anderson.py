"""Anderson acceleration of a fixed-point iteration on the column log-scalings.

Its least-squares problem is solved by Gram-Schmidt, truncated to the last two directions, in the
inner product that the column weights define.
"""

from typing import NamedTuple

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.layout import AxisLayout


class _Direction(NamedTuple):
    step_change: Array
    """A change of the fixed-point step, orthonormal to the other one."""
    correction: Array
    """What a unit of `step_change` adds to the extrapolation."""


class AndersonHistory(NamedTuple):
    latest: _Direction
    previous: _Direction


def start_history(zero: Array) -> AndersonHistory:
    return AndersonHistory(_Direction(zero, zero), _Direction(zero, zero))


def extrapolate_step(
    layout: AxisLayout,
    history: AndersonHistory,
    weights: Array,
    *,
    last_update: Array,
    last_step: Array,
    step: Array,
    keep_history: Array,
) -> tuple[Array, AndersonHistory]:
    """The update to try in place of the fixed-point `step`, and the new history.

    `last_update` led to the current point from the one whose step was `last_step`. `keep_history`
    is 1 or 0 for each problem; 0 clears its history, and its update must then be ignored.
    """
    xp = layout.xp

    def dot_columns(x: Array, y: Array) -> Array:
        return xp.sum_product(x, y, layout.column_axis)

    change = last_step - step
    correction, update = last_update - change, step
    squared_norm = dot_columns(weights * change, change)
    for direction in history:
        weighted = weights * direction.step_change
        overlap = dot_columns(weighted, change)
        change = change - overlap * direction.step_change
        correction = correction - overlap * direction.correction
        update = update + dot_columns(weighted, step) * direction.correction
    squared_remainder = dot_columns(weights * change, change)
    norm = xp.sqrt(squared_remainder + 1e-6 * squared_norm + layout.denominator_floor**1.5)
    latest = _Direction(*[x * (keep_history / norm) for x in (change, correction)])
    update = update + dot_columns(weights * latest.step_change, step) * latest.correction
    previous = _Direction(*[x * keep_history for x in history.latest])
    return update, AndersonHistory(latest, previous)
