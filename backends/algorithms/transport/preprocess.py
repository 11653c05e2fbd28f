"""Checks the values of the caller's problems, and normalises them for the native solvers."""

import math
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.cost_operator import DenseCost
from sinkspec.backends.algorithms.transport.layout import (
    AxisLayout,
    finite_or_zero,
    should_transpose,
)
from sinkspec.backends.algorithms.transport.marginals import EqualityConstraint
from sinkspec.backends.algorithms.transport.problem import Problem
from sinkspec.backends.algorithms.transport.types import SolveOptions, TransportInputs
from sinkspec.spec.result import Status
from sinkspec.spec.rules import Shape


class Batch(NamedTuple):
    """The problems with mass 1 and one batch axis, and what is needed to restore the caller's."""

    layout: AxisLayout
    problem: Problem
    row_min: Array
    """The least cost of each row, or 0 if it is not finite."""
    initial_g: Array | None
    mass: Array
    error_status: Array
    """The `Status` of each problem's first input error, or 0."""
    has_isolated_point: Array
    """Whether points with no allowed partner make the problem infeasible."""
    is_solvable: Array
    batch_shape: Shape
    is_transposed: bool


class _Weights(NamedTuple):
    marginals: EqualityConstraint
    mass: Array
    error_status: Array


def preprocess_inputs(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, may_transpose: bool
) -> Batch:
    """With `may_transpose`, the shorter side becomes the columns, which the solvers iterate on."""
    cost, a, b, eps, initial_f, initial_g = inputs
    batch_shape = xp.get_dynamic_shape(cost)[:-2]
    is_transposed = may_transpose and should_transpose(xp.get_shape(cost))
    if is_transposed:
        cost, a, b, initial_g = xp.transpose(cost), b, a, initial_f
    layout = _select_layout(xp, inputs.cost, is_transposed)
    row_count, column_count = xp.get_dynamic_shape(cost)[-2:]

    def flatten_batch(x: Array, *core_shape: Any) -> Array:
        return x if x is None else layout.to_internal_layout(xp.reshape(x, (-1, *core_shape)))

    cost = xp.reshape(cost, (-1, row_count, column_count))
    ones = EqualityConstraint(
        *[layout.to_internal_layout(xp.full_like(x, 1.0)) for x in (cost[:, :, :1], cost[:, :1, :])]
    )
    one = xp.max(ones.b, layout.column_axis)
    eps = one * options.eps if eps is None else flatten_batch(eps, 1, 1)
    initial_g = flatten_batch(initial_g, 1, column_count)
    given = EqualityConstraint(flatten_batch(a, row_count, 1), flatten_batch(b, 1, column_count))
    marginals, mass, status = _normalize_weights(layout, given, ones, eps, options, is_transposed)

    cost = layout.to_internal_layout(cost)
    if a is not None or b is not None:
        cost = xp.where((marginals.a > 0) & (marginals.b > 0), cost, math.inf)
    row_min = _find_row_minima(layout, cost)
    has_invalid_cost = layout.any_along(
        (row_min == -math.inf) | (row_min != row_min), layout.row_axis
    )
    status = _record_error(xp, status, has_invalid_cost, Status.INVALID_COST)

    is_solvable, has_isolated_point = (status == 0) & (mass > 0), status < 0
    if options.sweeps is None:  # such points would keep the iterations going until max_iter
        isolated_mass = _get_isolated_mass(layout, cost, row_min, marginals)
        has_isolated_point = is_solvable & (2 * isolated_mass > options.tol)
        is_solvable = is_solvable & ~has_isolated_point
    return Batch(
        layout=layout,
        problem=Problem(DenseCost(cost), marginals, xp.where(status > 0, 1.0, eps)),
        row_min=finite_or_zero(xp, row_min),
        initial_g=initial_g,
        mass=mass,
        error_status=status,
        has_isolated_point=has_isolated_point,
        is_solvable=is_solvable,
        batch_shape=batch_shape,
        is_transposed=is_transposed,
    )


def _select_layout(xp: Ops, cost: Array, is_transposed: bool) -> AxisLayout:
    *batch_shape, row_count, column_count = xp.get_shape(cost)
    if is_transposed:
        row_count, column_count = column_count, row_count
    batch_size = None if None in batch_shape else math.prod(batch_shape)
    order = xp.select_axis_order((batch_size, row_count, column_count))
    return AxisLayout(xp, xp.get_dtype(cost), order)


def _record_error(xp: Ops, status: Array, condition: Array, error: Status) -> Array:
    return xp.where(condition & (status == 0), error.value, status)


def _find_row_minima(layout: AxisLayout, cost: Array) -> Array:
    """NaN or -inf for a row with a NaN."""
    xp = layout.xp
    cost = xp.detach(cost)
    if not xp.min_propagates_nan:
        cost = xp.where(cost == cost, cost, -math.inf)
    return xp.min(cost, layout.column_axis)


def _get_isolated_mass(
    layout: AxisLayout, cost: Array, row_min: Array, marginals: EqualityConstraint
) -> Array:
    """The larger of the two sides' masses of points that have no allowed partner."""
    xp = layout.xp
    row_mass = xp.sum(xp.where(row_min == math.inf, marginals.a, 0.0), layout.row_axis)
    is_isolated = xp.min(cost, layout.row_axis) == math.inf
    column_mass = xp.sum(xp.where(is_isolated, marginals.b, 0.0), layout.column_axis)
    return xp.maximum(row_mass, column_mass)


def _normalize_weights(
    layout: AxisLayout,
    given: EqualityConstraint,
    ones: EqualityConstraint,
    eps: Array,
    options: SolveOptions,
    is_transposed: bool,
) -> _Weights:
    """Also checks `eps`, whose error takes precedence over those of the weights."""
    xp, axes = layout.xp, (layout.row_axis, layout.column_axis)
    has_invalid_eps = ~((eps > 0) & (eps < math.inf))
    status = _record_error(xp, xp.full_like(eps, 0.0), has_invalid_eps, Status.INVALID_EPS)
    normalized, masses = [], []
    for weights, uniform, axis in zip(given, ones, axes, strict=True):
        if weights is None:
            normalized.append(uniform / xp.sum(uniform, axis))
            continue
        status = _record_error(
            xp, status, layout.any_along(weights < 0, axis), Status.NEGATIVE_WEIGHT
        )
        total = xp.sum(weights, axis)
        # Not a negated comparison, which TensorFlow would rewrite into one that misses NaN.
        is_nonfinite = (total == math.inf) | (total != total)
        status = _record_error(xp, status, is_nonfinite, Status.NONFINITE_WEIGHT)
        positive = xp.where(weights > 0, weights, 0.0)
        mass = xp.sum(positive, axis)
        masses.append(mass)
        normalized.append(positive / xp.where(mass > 0, mass, 1.0))
    if len(masses) == 2:
        row_mass, column_mass = masses
        point_count = xp.sum(ones.a, layout.row_axis) + xp.sum(ones.b, layout.column_axis)
        limit = options.get_mass_tol(point_count, xp.minimum) * xp.maximum(row_mass, column_mass)
        is_unequal = xp.abs(row_mass - column_mass) > limit
        status = _record_error(xp, status, is_unequal, Status.UNEQUAL_MASS)
    # The caller's `a` sets the mass, if it is given.
    mass = masses[-1 if is_transposed else 0] if masses else xp.full_like(eps, 1.0)
    return _Weights(EqualityConstraint(*normalized), mass, status)
