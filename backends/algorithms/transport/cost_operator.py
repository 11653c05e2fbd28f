"""How the scaling solver reads a cost, so that it does not depend on how the cost is stored.

Implementations are named tuples of arrays, which `iterate_while` can compact.
"""

import math
from typing import NamedTuple, Protocol

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import MAX_FLOAT
from sinkspec.backends.algorithms.transport.layout import AxisLayout, finite_or_zero


class GibbsKernel(Protocol):
    """K = exp(−(C − row potentials − column potentials) / eps)."""

    def multiply_vector(self, layout: AxisLayout, vector: Array, axis: int) -> Array:
        """K·v for the column axis, and Kᵀ·u for the row axis."""

    def scale_to_plan(self, u: Array, v: Array) -> Array:
        """diag(u)·K·diag(v). It may reuse the memory of K."""


class CostOperator(Protocol):
    """The cost C, which is +inf wherever a weight is zero."""

    def build_initial_kernel(self, layout: AxisLayout, row_min: Array, eps: Array) -> GibbsKernel:
        """K for column potentials of 0, given the least cost of each row."""

    def build_kernel(self, layout: AxisLayout, g: Array, eps: Array) -> tuple[GibbsKernel, Array]:
        """K for the column potentials `g`, and the row potentials that make its row maxima 1."""

    def get_column_slack(self, layout: AxisLayout, g: Array) -> Array:
        """Each column's least reduced cost, under `g` and its c-transform."""

    def compute_transport_cost(self, layout: AxisLayout, plan: Array) -> Array:
        """⟨T, C⟩."""

    def to_dense(self) -> Array:
        """C as an array, for Newton's method and for `sweeps=k`."""


class DenseGibbsKernel(NamedTuple):
    matrix: Array

    def multiply_vector(self, layout: AxisLayout, vector: Array, axis: int) -> Array:
        return layout.multiply_vector(self.matrix, vector, axis)

    def scale_to_plan(self, u: Array, v: Array) -> Array:
        plan = self.matrix
        plan *= v
        plan *= u
        return plan


class DenseCost(NamedTuple):
    matrix: Array

    def build_initial_kernel(self, layout: AxisLayout, row_min: Array, eps: Array) -> GibbsKernel:
        return _exponentiate_in_place(layout, self.matrix - row_min, eps)

    def build_kernel(self, layout: AxisLayout, g: Array, eps: Array) -> tuple[GibbsKernel, Array]:
        reduced_cost, row_min = compute_reduced_cost(layout, self.matrix, g)
        return _exponentiate_in_place(layout, reduced_cost, eps), row_min

    def get_column_slack(self, layout: AxisLayout, g: Array) -> Array:
        xp, reduced_cost = layout.xp, self.matrix - g
        reduced_cost -= finite_or_zero(xp, xp.min(reduced_cost, layout.column_axis))
        return xp.min(reduced_cost, layout.row_axis)

    def compute_transport_cost(self, layout: AxisLayout, plan: Array) -> Array:
        xp = layout.xp
        # Both branches make 0·inf equal 0. Capping is faster, but a cotangent would overflow on it.
        if xp.tracks([plan, self.matrix]):
            return layout.sum_entries(plan * xp.where(plan > 0, self.matrix, 0.0))
        terms = xp.minimum(self.matrix, MAX_FLOAT[layout.dtype])
        terms *= plan
        return layout.sum_entries(terms)

    def to_dense(self) -> Array:
        return self.matrix


def _exponentiate_in_place(layout: AxisLayout, reduced_cost: Array, eps: Array) -> GibbsKernel:
    reduced_cost *= -1 / eps
    return DenseGibbsKernel(layout.xp.exp_in_place(reduced_cost))


def compute_reduced_cost(layout: AxisLayout, cost: Array, g: Array) -> tuple[Array, Array]:
    """`cost − g` minus each row's minimum, and those minima.

    The subtraction's rounding error is recovered (Knuth's two-sum) and corrected after the row
    shift. Otherwise it would be divided by eps, which float32 has too few digits for.
    """
    xp = layout.xp
    difference = cost - g
    g_error = difference - cost
    error = difference - g_error
    error -= cost
    g_error += g
    error += g_error
    del g_error
    error = xp.where(difference < math.inf, error, 0.0)
    row_min = finite_or_zero(xp, xp.min(difference, layout.column_axis))
    difference -= row_min
    difference -= error
    del error
    # Divided by eps, that correction can be enough to overflow an exponential.
    remainder = finite_or_zero(xp, xp.min(difference, layout.column_axis))
    difference -= remainder
    return difference, row_min + remainder
