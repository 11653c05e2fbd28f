"""A batch of problems as the native solvers hold it, and operations on its potentials."""

from typing import NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.cost_operator import CostOperator
from sinkspec.backends.algorithms.transport.layout import AxisLayout, finite_or_zero
from sinkspec.backends.algorithms.transport.marginals import MarginalConstraint
from sinkspec.spec.result import PADDING_POTENTIAL


class Problem(NamedTuple):
    cost: CostOperator
    marginals: MarginalConstraint
    eps: Array


def compute_objective(
    layout: AxisLayout, row_sums: Array, f: Array, column_sums: Array, g: Array
) -> Array:
    """The objective of a plan with these sums and potentials."""
    row_term = layout.xp.sum_product(row_sums, f, layout.row_axis)
    return row_term + layout.xp.sum_product(column_sums, g, layout.column_axis)


def absorb_scaling(g: Array, log_scaling: Array, eps: Array) -> tuple[Array, Array]:
    """Moves a log-scaling into the potentials. Returns them, and the part that rounding left."""
    absorbed = g + eps * log_scaling
    return absorbed, log_scaling - (absorbed - g) / eps


def apply_c_transform(layout: AxisLayout, problem: Problem, g: Array, eps: Array) -> Array:
    """Raises the potential of each column whose entries are all too small to carry its mass."""
    xp, b = layout.xp, problem.marginals.b
    slack = problem.cost.get_column_slack(layout, g) + eps * xp.log(b + layout.denominator_floor)
    return centre_potentials(layout, g + xp.maximum(finite_or_zero(xp, slack), 0.0), b)


def centre_potentials(layout: AxisLayout, g: Array, b: Array) -> Array:
    """Removes a common shift that dominates the potentials, since it would cost them digits.

    A smaller one stays, since subtracting it would round them.
    """
    xp = layout.xp
    mean = xp.sum(b * g, layout.column_axis)
    deviation = xp.sum(b * xp.abs(g - mean), layout.column_axis)
    return g - xp.where(xp.abs(mean) > deviation, mean, 0.0)


def centre_initial_potentials(xp: Ops, g: Array, weights: Array | None, axis: int) -> Array:
    """`g` minus its mean. An entry that was padding or NaN becomes 0."""
    is_usable = xp.abs(g) < -PADDING_POTENTIAL / 2
    if weights is not None:
        is_usable = is_usable & (weights > 0)
    g = xp.where(is_usable, g, 0.0)
    count = xp.maximum(xp.sum(xp.astype(is_usable, xp.get_dtype(g)), axis), 1.0)
    return xp.where(is_usable, g - xp.sum(g, axis) / count, 0.0)
