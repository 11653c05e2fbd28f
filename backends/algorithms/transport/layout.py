"""The order of the axes in which the native solvers hold a batch.

Every array has rank 3, so one that is per row, per column or per problem broadcasts against the
cost, whichever order the backend chose.
"""

import math

from sinkspec.backends.algorithms.array_ops import is_long_sum
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import DENOMINATOR_FLOOR, MIN_INVERTIBLE
from sinkspec.spec.rules import MACHINE_EPSILON, Shape


class AxisLayout:
    """The array operations, the dtype's constants and the position of each axis."""

    def __init__(self, xp: Ops, dtype: str, order: tuple[int, int, int]) -> None:
        self.xp, self.dtype, self._order = xp, dtype, order
        self.batch_axis, self.row_axis, self.column_axis = (order.index(k) for k in range(3))
        self.machine_epsilon = MACHINE_EPSILON[dtype]
        self.denominator_floor = DENOMINATOR_FLOOR[dtype]

    def to_internal_layout(self, x: Array) -> Array:
        """From (batch, rows, columns) to this order."""
        return self.xp.make_contiguous(self.xp.permute_dims(x, self._order))

    def from_internal_layout(self, x: Array) -> Array:
        return self.xp.permute_dims(x, (self.batch_axis, self.row_axis, self.column_axis))

    def multiply_vector(self, matrix: Array, vector: Array, axis: int) -> Array:
        """The product of each matrix with a vector that lies along `axis`."""
        xp = self.xp
        if self.batch_axis != 0:
            return xp.sum_product(matrix, vector, axis)
        if axis == self.row_axis and is_long_sum(xp.get_shape(matrix)[axis]):
            return xp.sum(matrix * vector, axis)  # a matrix product would add the terms in order
        if axis == self.row_axis:
            return xp.sum_over_rows(vector, matrix)
        return xp.matmul(matrix, xp.transpose(vector))

    def sum_entries(self, matrix: Array) -> Array:
        return self.xp.sum(self.xp.sum(matrix, self.row_axis), self.column_axis)

    def any_along(self, condition: Array, axis: int) -> Array:
        return self.xp.sum(self.xp.astype(condition, self.dtype), axis) > 0

    def log_sum_exp(self, logits: Array, axis: int) -> Array:
        xp = self.xp
        maximum = finite_or_zero(xp, xp.max(xp.detach(logits), axis))
        total = xp.sum(xp.exp(logits - maximum), axis)
        return maximum + xp.log(xp.maximum(total, self.denominator_floor))


def should_transpose(shape: Shape) -> bool:
    """Whether the rows are the shorter side. A size unknown while tracing counts as long."""
    row_count, column_count = shape[-2:]
    return row_count is not None and (column_count is None or row_count < column_count)


def finite_or_zero(xp: Ops, x: Array) -> Array:
    return xp.where(xp.abs(x) < math.inf, x, 0.0)


def log_or_zero(xp: Ops, plan: Array) -> Array:
    """0 for entries so small that the derivative of the logarithm would overflow."""
    return xp.log(xp.where(plan > MIN_INVERTIBLE[xp.get_dtype(plan)], plan, 1.0))
