"""The gradients through a converged plan, as in the native `implicit_vjp`."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.transport.types import TransportGradients
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout, Simd
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    reduce_unrolled_dot,
    reduce_unrolled_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import Rows, store_vector
from sinkspec.backends.kernels.cpu.runtime.transpose import gather_lanes, scatter_lanes
from sinkspec.backends.kernels.cpu.runtime.vector_math import FLUSH_SUBNORMALS, log, set_flush_mode
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.batch_simd.inputs import load_cotangents
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import (
    GroupSchedule,
    LaneGroup,
    get_group_lengths,
    schedule_groups,
)
from sinkspec.backends.kernels.cpu.transport.batch_simd.newton import (
    compute_edge_weights,
    get_rhs,
    solve_laplacian,
)
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits
from sinkspec.backends.kernels.cpu.transport.records import NANOSECONDS_PER_ENTRY, Cotangents
from sinkspec.backends.kernels.cpu.transport.selection import should_transpose
from sinkspec.spec.rules import Shape


class ErrorEstimates(NamedTuple):
    """One number for each problem."""

    cost_margin: Floats
    """The fraction of the mass that carries the gradient in the cost."""
    resistance: Floats
    """A bound on the error of the potentials for each unit of the residual."""


@jit_function
def _pull_back_group(
    group: LaneGroup, eps: Simd, entropy_bar: Simd, value_bar: Simd
) -> tuple[Simd, Simd]:
    """Takes the plan in `gibbs_kernel` and its cotangent in `cost`. Returns the `ErrorEstimates`.

    The gradient in the cost is left in `cost`. Those in the weights, as far as they come through
    the plan, are left in `row_min` and `absorbed_g`.
    """
    plan, bar = as_vector4s(group.gibbs_kernel), as_vector4s(group.cost)
    column_sums, rhs = as_vector4s(group.column_sums), as_vector4s(get_rhs(group))
    a_bar, b_bar, tile_count = group.row_min, as_vector4s(group.absorbed_g), group.tile_count
    floor, tile_masses = splat(a_bar, get_limits(a_bar).denominator_floor), splat(plan, 0)
    for k in range(group.row_count * tile_count):
        tile_masses += plan[k]
    mass = reduce_unrolled_sum(tile_masses)
    inverse_mass = select(mass > 0, 1 / mass, 1)
    for t in range(tile_count):
        column_sums[t] = rhs[t] = 0
    for i in range(group.row_count):
        row_sum, weighted_sum = floor, splat(a_bar, 0)
        for k in range(i * tile_count, (i + 1) * tile_count):
            plan[k] = entries = plan[k] * inverse_mass
            bar[k] += entropy_bar * select(entries > 0, log(entries * mass), 0)
            row_sum += reduce_unrolled_sum(entries)
            weighted_sum = reduce_unrolled_dot(entries, bar[k], weighted_sum)
        group.u[i], group.inverse_a[i] = 1, 1 / row_sum
        a_bar[i] = weighted_sum * group.inverse_a[i]
        for t in range(tile_count):
            column_sums[t] += plan[i * tile_count + t]
            rhs[t] += plan[i * tile_count + t] * (bar[i * tile_count + t] - a_bar[i])
    for t in range(tile_count):
        as_vector4s(group.b)[t] = column_sums[t]
    compute_edge_weights(group)
    solve_laplacian(group, group.column_count, UNROLL * tile_count)
    # The sum of the inverse pivots bounds the effective resistance between two columns. That of
    # the first column with any mass only fixes the gauge.
    resistance, preceding_mass = splat(a_bar, 0), splat(a_bar, 0)
    for j in range(group.column_count):
        resistance += select((preceding_mass > 0) & (group.b[j] > 0), group.column_sums[j], 0)
        preceding_mass += group.b[j]
    absolute_sum = square_sum = splat(plan, 0)
    for t in range(tile_count):
        b_bar[t] = rhs[t]
    rate, value_bar = mass / eps, mass * value_bar
    for i in range(group.row_count):
        weighted_sum = splat(a_bar, 0)
        for t in range(tile_count):
            weighted_sum = reduce_unrolled_dot(plan[i * tile_count + t], b_bar[t], weighted_sum)
        a_bar[i] -= weighted_sum * group.inverse_a[i]
        for t in range(tile_count):
            k = i * tile_count + t
            factor = (a_bar[i] + b_bar[t] - bar[k]) * rate + value_bar
            bar[k] = gradient = plan[k] * factor
            absolute_sum += abs(gradient)
            square_sum += gradient * factor
    norm = reduce_unrolled_sum(absolute_sum)
    return norm * (norm / reduce_unrolled_sum(square_sum)), 0.5 * resistance


@jit_kernel
def pull_back_plans(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[LaneGroup],
    schedule: GroupSchedule,
    eps: float,
    plan: Floats,
    cotangents: Cotangents,
    gradients: TransportGradients,
    estimates: ErrorEstimates,
) -> None:
    if dispatch_to_openmp():
        return
    group = partition_workspace(memory, layout, worker)
    row_count, column_count, batch_size = group.row_count, group.column_count, schedule.batch_size
    size, lane_count, slots = row_count * column_count, count_lanes(memory), schedule.identity_slots
    padded_count = UNROLL * group.tile_count
    a_bar = gradients.b if schedule.is_transposed else gradients.a
    b_bar = gradients.a if schedule.is_transposed else gradients.b
    flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
    item = claim_item(control, worker, schedule.item_count, NO_ITEM)
    while item >= 0:
        start = item * schedule.problems_per_item
        for first in range(start, min(batch_size, start + schedule.problems_per_item), lane_count):
            count = min(lane_count, batch_size - first)
            for k in range(row_count * padded_count):
                group.gibbs_kernel[k] = 0
            for j in range(padded_count):
                group.v[j] = 1
            rows = Rows(plan + first * size, size, count)
            gather_lanes(rows, size, group.gibbs_kernel, schedule.matrix_slots)
            cost_bar, objective_bar = load_cotangents(group, schedule, cotangents, first, count)
            cost_margin, resistance = _pull_back_group(
                group, splat(group.b, eps), cost_bar * -eps, cost_bar + objective_bar
            )

            store_vector(estimates.cost_margin, first, batch_size, cost_margin)
            store_vector(estimates.resistance, first, batch_size, resistance)
            rows = Rows(gradients.cost + first * size, size, count)
            scatter_lanes(rows, group.cost, schedule.matrix_slots)
            scatter_lanes(Rows(a_bar + first * row_count, row_count, count), group.row_min, slots)
            rows = Rows(b_bar + first * column_count, column_count, count)
            scatter_lanes(rows, group.absorbed_g, slots)
        item = claim_item(control, worker, schedule.item_count, item)
    set_flush_mode(flush_mode)


@lru_cache(maxsize=256)
def plan_launch(shape: Shape, dtype: np.dtype[Any]) -> LaunchPlan:
    is_transposed = should_transpose(shape)
    return LaunchPlan(
        pull_back_plans(dtype.itemsize),
        dtype,
        plan_workspace(get_group_lengths(shape, is_transposed), dtype.itemsize),
        schedule_groups(shape, dtype.itemsize, is_transposed),
        math.prod(shape) * NANOSECONDS_PER_ENTRY,
    )
