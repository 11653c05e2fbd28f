"""Backpropagation through a fixed number of sweeps, as in the native `fixed_sweeps_vjp`."""

import math
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.transport.types import TransportGradients
from sinkspec.backends.kernels.cpu.runtime.annotations import (
    Floats,
    Int64s,
    Layout,
    Simd,
    VectorSpan,
)
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import NON_LITERAL_FALSE, jit_function, jit_kernel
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
from sinkspec.backends.kernels.cpu.runtime.transpose import scatter_lanes
from sinkspec.backends.kernels.cpu.runtime.vector_math import FLUSH_SUBNORMALS, log, set_flush_mode
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.batch_simd.inputs import (
    fill_defaults,
    load_cotangents,
    load_group,
)
from sinkspec.backends.kernels.cpu.transport.batch_simd.iteration import run_iterations
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import (
    GroupSchedule,
    LaneGroup,
    get_group_lengths,
    schedule_groups,
)
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits
from sinkspec.backends.kernels.cpu.transport.records import (
    NANOSECONDS_PER_ENTRY,
    Cotangents,
    Problems,
    Settings,
)
from sinkspec.spec.rules import Shape


class Workspace(NamedTuple):
    bars: LaneGroup
    """Cotangents: of the plan and then of the cost in `cost`, of the Gibbs kernel in
    `gibbs_kernel`, and of the logarithms of `a`, `b`, `u` and `v` under those names."""
    group: LaneGroup


@jit_function
def _seed_cotangents(
    group: LaneGroup,
    bars: LaneGroup,
    eps: Simd,
    mass: Simd,
    transport_cost_bar: Simd,
    value_bar: Simd,
) -> Simd:
    """From the results back to the last scalings. Returns the cotangent of the mass's logarithm."""
    gibbs_kernel, cost = as_vector4s(group.gibbs_kernel), as_vector4s(group.cost)
    bar, v_bar, tile_count = as_vector4s(bars.cost), as_vector4s(bars.v), group.tile_count
    entropy_bar, mass_bar = eps * (value_bar - transport_cost_bar), splat(group.a, 0)
    for t in range(tile_count):
        v_bar[t] = as_vector4s(bars.b)[t] = 0
    for i in range(group.row_count):
        bars.u[i] = bars.a[i] = 0
        for t in range(tile_count):
            k = i * tile_count + t
            plan = gibbs_kernel[k] * as_vector4s(group.v)[t] * (group.u[i] * mass)
            slope = select(plan > 0, value_bar * cost[k] + entropy_bar * (1 + log(plan)), 0)
            log_plan_bar = plan * (bar[k] + slope)
            bar[k], as_vector4s(bars.gibbs_kernel)[k] = value_bar * plan - log_plan_bar / eps, 0
            bars.u[i] += reduce_unrolled_sum(log_plan_bar)
            v_bar[t] += log_plan_bar
        mass_bar += bars.u[i]
    return mass_bar


@jit_function
def _pull_back_sweep(group: LaneGroup, bars: LaneGroup, previous_v: Any) -> None:
    """`group.v` is the sweep's output, and is reset to its input `previous_v`."""
    gibbs_kernel, gibbs_kernel_bar = as_vector4s(group.gibbs_kernel), as_vector4s(bars.gibbs_kernel)
    v, v_bar, tile_count = as_vector4s(group.v), as_vector4s(bars.v), group.tile_count
    # The negated cotangents of the sums that the sweep divides by.
    column_factors, row_factors = as_vector4s(bars.column_sums), bars.row_min
    floor = get_limits(previous_v).denominator_floor
    for t in range(tile_count):
        as_vector4s(bars.b)[t] += v_bar[t]
        column_factors[t] = v[t] * v_bar[t] / (as_vector4s(group.b)[t] + floor)
        v[t] = previous_v[t]
    for i in range(group.row_count):
        row_sum, weighted_sum = splat(group.a, floor), splat(group.a, 0)
        for t in range(tile_count):
            entries = gibbs_kernel[i * tile_count + t]
            row_sum = reduce_unrolled_dot(entries, v[t], row_sum)
            weighted_sum = reduce_unrolled_dot(entries, column_factors[t], weighted_sum)
        inverse_sum = 1 / row_sum
        group.u[i] = u = group.a[i] * inverse_sum
        u_bar = bars.u[i] - u * weighted_sum
        bars.a[i] += u_bar
        bars.u[i], row_factors[i] = 0, u_bar * inverse_sum
    for t in range(tile_count):
        total, column_factor, scaling = splat(v, 0), column_factors[t], v[t]
        for i in range(group.row_count):
            k = i * tile_count + t
            total += gibbs_kernel[k] * row_factors[i]
            gibbs_kernel_bar[k] += group.u[i] * column_factor + row_factors[i] * scaling
        v_bar[t] = -scaling * total


@jit_function
def _pull_back_normalization(
    weights: VectorSpan, bar: VectorSpan, size: int, mass_bar: Simd, mass: Simd
) -> None:
    """Turns `bar`, the cotangent of `log(weights)`, into the gradient in the caller's weights."""
    for k in range(size):
        mass_bar -= bar[k]
    for k in range(size):
        bar[k] = select(weights[k] > 0, (bar[k] / weights[k] + mass_bar) / mass, 0)


@jit_kernel
def pull_back_sweeps(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[Workspace],
    schedule: GroupSchedule,
    settings: Settings,
    problems: Problems,
    cotangents: Cotangents,
    gradients: TransportGradients,
    rejections: Floats,
) -> None:
    """`rejections` is NaN for the problems that are invalid or need the log domain."""
    if dispatch_to_openmp():
        return
    bars, group = partition_workspace(memory, layout, worker)
    row_count, column_count, batch_size = group.row_count, group.column_count, schedule.batch_size
    size, lane_count, slots = row_count * column_count, count_lanes(memory), schedule.identity_slots
    sweep_count = settings.max_iterations
    flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
    item = claim_item(control, worker, schedule.item_count, NO_ITEM)
    if item >= 0:
        fill_defaults(group)
    while item >= 0:
        start = item * schedule.problems_per_item
        for first in range(start, min(batch_size, start + schedule.problems_per_item), lane_count):
            count = min(lane_count, batch_size - first)
            eps, mass, is_valid = load_group(group, schedule, problems, settings, first, count)
            cost_gradient = gradients.cost + first * size
            prefetched = problems.cost + (first + lane_count) * size, cost_gradient
            error, _ = run_iterations(
                control, group, settings, eps, is_valid, NON_LITERAL_FALSE, prefetched
            )

            cost_bar, objective_bar = load_cotangents(bars, schedule, cotangents, first, count)
            mass_bar = _seed_cotangents(group, bars, eps, mass, cost_bar, cost_bar + objective_bar)
            for sweep in range(sweep_count - 1, -1, -1):
                if is_cancelled(control, sweep_count * size * lane_count):
                    break
                _pull_back_sweep(
                    group, bars, as_vector4s(group.v_history) + sweep * group.tile_count
                )
            for k in range(row_count * UNROLL * group.tile_count):
                bars.cost[k] += group.gibbs_kernel[k] * bars.gibbs_kernel[k] / eps
            _pull_back_normalization(group.a, bars.a, row_count, mass_bar, mass)
            b_mass_bar = 0 * mass if problems.a else mass_bar  # the mass is that of `a`, if given
            _pull_back_normalization(group.b, bars.b, column_count, b_mass_bar, mass)

            scatter_lanes(Rows(cost_gradient, size, count), bars.cost, schedule.matrix_slots)
            scatter_lanes(Rows(gradients.a + first * row_count, row_count, count), bars.a, slots)
            rows = Rows(gradients.b + first * column_count, column_count, count)
            scatter_lanes(rows, bars.b, slots)
            store_vector(rejections, first, batch_size, error + 0 * mass_bar)
        item = claim_item(control, worker, schedule.item_count, item)
    set_flush_mode(flush_mode)


def plan_launch(shape: Shape, dtype: np.dtype[Any], sweep_count: int) -> LaunchPlan:
    lengths = Workspace(
        bars=get_group_lengths(shape, is_transposed=False),
        group=get_group_lengths(shape, is_transposed=False, history_length=sweep_count),
    )
    return LaunchPlan(
        pull_back_sweeps(dtype.itemsize),
        dtype,
        plan_workspace(lengths, dtype.itemsize),
        schedule_groups(shape, dtype.itemsize, is_transposed=False),
        math.prod(shape) * NANOSECONDS_PER_ENTRY * (1 + sweep_count / 4),
    )
