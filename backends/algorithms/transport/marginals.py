"""What the scaling solver requires of the plan's row and column sums.

Implementations are named tuples of arrays, which `iterate_while` can compact. `row_sums` is always
K·v, and `column_sums` are those of the plan after its rows have been scaled.
"""

from typing import NamedTuple, Protocol

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.layout import AxisLayout


class MarginalConstraint(Protocol):
    @property
    def a(self) -> Array:
        """The row weights, normalised. A weight of 0 marks padding."""

    @property
    def b(self) -> Array:
        """The column weights, normalised."""

    def get_row_scaling(self, row_sums: Array) -> Array:
        """The u that maximises the dual objective for the current v."""

    def get_log_row_scaling(self, layout: AxisLayout, row_sums: Array) -> Array:
        """log u, which is finite for padding too."""

    def get_column_factor(self, layout: AxisLayout, column_sums: Array) -> Array:
        """What Sinkhorn's update multiplies v by; 1 for padding."""

    def get_column_error(self, column_sums: Array) -> Array:
        """The gradient of the dual objective in log v."""

    def compute_dual(self, layout: AxisLayout, log_v: Array, row_sums: Array) -> Array:
        """The dual objective in units of eps, up to a constant."""

    def compute_residual(self, layout: AxisLayout, plan_rows: Array, plan_columns: Array) -> Array:
        """The residual of a plan with these row and column sums."""


class EqualityConstraint(NamedTuple):
    """T·1 = a and Tᵀ·1 = b."""

    a: Array
    b: Array

    def get_row_scaling(self, row_sums: Array) -> Array:
        return self.a / row_sums

    def get_log_row_scaling(self, layout: AxisLayout, row_sums: Array) -> Array:
        xp = layout.xp
        return xp.log(xp.where(self.a > 0, self.a, 1.0)) - xp.log(row_sums)

    def get_column_factor(self, layout: AxisLayout, column_sums: Array) -> Array:
        return (self.b + layout.denominator_floor) / (column_sums + layout.denominator_floor)

    def get_column_error(self, column_sums: Array) -> Array:
        return self.b - column_sums

    def compute_dual(self, layout: AxisLayout, log_v: Array, row_sums: Array) -> Array:
        xp = layout.xp
        column_term = xp.sum_product(self.b, log_v, layout.column_axis)
        return column_term - xp.sum_product(self.a, xp.log(row_sums), layout.row_axis)

    def compute_residual(self, layout: AxisLayout, plan_rows: Array, plan_columns: Array) -> Array:
        xp = layout.xp
        row_error = xp.sum(xp.abs(plan_rows - self.a), layout.row_axis)
        return row_error + xp.sum(xp.abs(plan_columns - self.b), layout.column_axis)
