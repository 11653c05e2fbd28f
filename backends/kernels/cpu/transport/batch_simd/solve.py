"""The kernel that solves a batch, one group of problems at a time."""

import math
from typing import Any

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout, Simd
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_scalars,
    as_vector4s,
    count_lanes,
    minimum,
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
from sinkspec.backends.kernels.cpu.transport.batch_simd.inputs import fill_defaults, load_group
from sinkspec.backends.kernels.cpu.transport.batch_simd.iteration import run_iterations
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import (
    GroupSchedule,
    LaneGroup,
    get_group_lengths,
    schedule_groups,
)
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits, write_status
from sinkspec.backends.kernels.cpu.transport.records import (
    NANOSECONDS_PER_ENTRY,
    Problems,
    Results,
    Settings,
)
from sinkspec.spec.result import PADDING_POTENTIAL
from sinkspec.spec.rules import Shape


@jit_function
def _compute_results(
    group: LaneGroup, eps: Simd, mass: Simd, fixed_iterations: bool
) -> tuple[Simd, Simd, Simd]:
    """Overwrites `gibbs_kernel` with the plan, `row_min` with f and `absorbed_g` with g.

    Returns the transport cost, the objective and the row error.
    """
    cost, plan = as_vector4s(group.cost), as_vector4s(group.gibbs_kernel)
    b, v, g = as_vector4s(group.b), as_vector4s(group.v), as_vector4s(group.absorbed_g)
    f, row_sums, tile_count = group.row_min, group.scratch, group.tile_count
    transport_cost, log_mass = splat(v, 0), eps * log(mass)
    for i in range(group.row_count):
        row_sums[i] = group.a[i] * (0 if fixed_iterations else 1)
    for t in range(tile_count):
        scaling = v[t]
        for i in range(group.row_count):
            entries = plan[i * tile_count + t] * scaling * (group.u[i] * mass)
            transport_cost += entries * minimum(cost[i * tile_count + t], get_limits(v).max_float)
            plan[i * tile_count + t] = entries
            if fixed_iterations:  # otherwise the rows were scaled last, and are exact
                row_sums[i] += reduce_unrolled_sum(entries) / mass
    row_moment = column_moment = error = splat(group.a, 0)
    for i in range(group.row_count):
        f[i] = potential = f[i] + (eps * log(group.u[i]) + log_mass)
        row_moment += row_sums[i] * potential
        error += abs(row_sums[i] - group.a[i])
    for t in range(tile_count):
        g[t] += eps * log(v[t])
        column_moment = reduce_unrolled_dot(as_vector4s(group.column_sums)[t], g[t], column_moment)
    gauge = 0.5 * (row_moment - column_moment)
    for i in range(group.row_count):
        f[i] = select(group.a[i] > 0, f[i] - gauge, PADDING_POTENTIAL)
    for t in range(tile_count):
        g[t] = select(b[t] > 0, g[t] + gauge, PADDING_POTENTIAL)
    return reduce_unrolled_sum(transport_cost), mass * (row_moment + column_moment), error


@jit_kernel
def solve_groups(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[LaneGroup],
    schedule: GroupSchedule,
    settings: Settings,
    problems: Problems,
    results: Results,
) -> None:
    if dispatch_to_openmp():
        return
    group = partition_workspace(memory, layout, worker)
    row_count, column_count, batch_size = group.row_count, group.column_count, schedule.batch_size
    size, lane_count, slots = row_count * column_count, count_lanes(memory), schedule.identity_slots
    f, g = (results.g, results.f) if schedule.is_transposed else (results.f, results.g)
    flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
    item = claim_item(control, worker, schedule.item_count, NO_ITEM)
    if item >= 0:
        fill_defaults(group)
    while item >= 0:
        start = item * schedule.problems_per_item
        for first in range(start, min(batch_size, start + schedule.problems_per_item), lane_count):
            count = min(lane_count, batch_size - first)
            eps, mass, is_valid = load_group(group, schedule, problems, settings, first, count)
            if problems.init_g:
                rows = Rows(problems.init_g + first * column_count, column_count, count)
                gather_lanes(rows, column_count, group.absorbed_g, slots)
            plan = results.plan + first * size
            prefetched = problems.cost + (first + lane_count) * size, plan
            column_error, iteration_count = run_iterations(
                control, group, settings, eps, is_valid, bool(problems.init_g), prefetched
            )
            transport_cost, objective, row_error = _compute_results(
                group, eps, mass, settings.fixed_iterations
            )

            scatter_lanes(Rows(plan, size, count), group.gibbs_kernel, schedule.matrix_slots)
            scatter_lanes(Rows(f + first * row_count, row_count, count), group.row_min, slots)
            scatter_lanes(
                Rows(g + first * column_count, column_count, count), group.absorbed_g, slots
            )
            residual = row_error + column_error + 0 * objective  # NaN unless that is finite
            store_vector(results.transport_cost, first, batch_size, transport_cost)
            store_vector(results.objective, first, batch_size, objective)
            store_vector(results.residual, first, batch_size, residual)
            group.scratch[0] = iteration_count
            for lane in range(count):
                write_status(results, first + lane, as_scalars(group.scratch)[lane], settings.tol)
        item = claim_item(control, worker, schedule.item_count, item)
    set_flush_mode(flush_mode)


def plan_launch(shape: Shape, dtype: np.dtype[Any], is_transposed: bool) -> LaunchPlan:
    return LaunchPlan(
        solve_groups(dtype.itemsize),
        dtype,
        plan_workspace(get_group_lengths(shape, is_transposed), dtype.itemsize),
        schedule_groups(shape, dtype.itemsize, is_transposed),
        math.prod(shape) * NANOSECONDS_PER_ENTRY,
    )
