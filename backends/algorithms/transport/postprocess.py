"""Turns the native solvers' solutions into the caller's result."""

import math
from typing import Any

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.preprocess import Batch
from sinkspec.backends.algorithms.transport.types import Solution
from sinkspec.spec.result import PADDING_POTENTIAL, SinkhornResult, Status


def build_result(batch: Batch, solution: Solution, tol: float) -> SinkhornResult[Any]:
    """Measures the residual, fixes the gauge, and restores the caller's mass and shapes."""
    layout, xp, (cost, marginals, eps) = batch.layout, batch.layout.xp, batch.problem
    row_axis, column_axis, plan = layout.row_axis, layout.column_axis, solution.plan
    is_empty, is_invalid = batch.mass == 0, batch.error_status > 0
    mass = xp.where(is_invalid, math.nan, batch.mass)
    log_mass = xp.log(xp.where(is_empty, 1.0, mass))

    row_sums, column_sums = xp.sum(plan, column_axis), xp.sum(plan, row_axis)
    residual = marginals.compute_residual(layout, row_sums, column_sums)
    residual = xp.detach(xp.where(is_invalid, math.nan, xp.where(is_empty, 0.0, residual)))
    transport_cost = cost.compute_transport_cost(layout, plan)

    f, g = solution.f + eps * log_mass, solution.g
    imbalance = xp.sum(row_sums * f, row_axis) - xp.sum(column_sums * g, column_axis)
    plan_mass = xp.sum(column_sums, column_axis)  # below 1 if a point has no allowed partner
    gauge = imbalance / (2 * xp.maximum(plan_mass, layout.denominator_floor))
    f, g = (
        xp.where(((weights == 0) | is_empty) & ~is_invalid, PADDING_POTENTIAL, potential)
        for weights, potential in ((marginals.a, f - gauge), (marginals.b, g + gauge))
    )

    status = xp.where(
        solution.is_infeasible | batch.has_isolated_point,
        Status.INFEASIBLE.value,
        xp.full_like(eps, Status.NOT_CONVERGED.value),
    )
    status = xp.where((residual <= tol) | is_invalid, batch.error_status, status)

    def restore_batch(x: Array, *core_axes: int) -> Array:
        shape = xp.get_dynamic_shape(x)
        core_shape = [shape[axis] for axis in core_axes]
        return xp.reshape(layout.from_internal_layout(x), (*batch.batch_shape, *core_shape))

    if xp.tracks([plan]):
        plan = plan * mass
    else:
        plan *= mass
    plan = restore_batch(plan, row_axis, column_axis)
    f, g = restore_batch(f, row_axis), restore_batch(g, column_axis)
    if batch.is_transposed:
        plan, f, g = xp.transpose(plan), g, f
    return SinkhornResult(
        plan=xp.make_contiguous(plan),
        transport_cost=restore_batch(mass * transport_cost),
        objective=restore_batch(mass * (solution.objective + eps * log_mass * plan_mass)),
        f=xp.make_contiguous(f),
        g=xp.make_contiguous(g),
        residual=restore_batch(residual),
        iterations=restore_batch(xp.astype(solution.iterations, "int32")),
        converged=restore_batch(status == 0),
        status=restore_batch(xp.astype(status, "int32")),
    )
