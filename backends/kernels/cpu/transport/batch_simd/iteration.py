"""Sinkhorn's iteration with Newton steps, for one group of problems."""

import math

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Simd
from sinkspec.backends.kernels.cpu.runtime.codegen import mark_noinline
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import (
    NON_LITERAL_TRUE,
    jit_function,
    jit_llvm_inline,
)
from sinkspec.backends.kernels.cpu.runtime.simd import (
    any_lane,
    as_vector4s,
    count_lanes,
    maximum,
    minimum,
    reduce_unrolled_dot,
    reduce_unrolled_max,
    reduce_unrolled_min,
    reduce_unrolled_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import prefetch_element
from sinkspec.backends.kernels.cpu.runtime.vector_math import (
    INF,
    exp,
    exp_decay,
    get_decay_constants,
    log,
)
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import LaneGroup
from sinkspec.backends.kernels.cpu.transport.batch_simd.newton import take_newton_step
from sinkspec.backends.kernels.cpu.transport.numerics import (
    ISOLATED_POINT_CHECK_ITERATION,
    compute_reduced_cost,
    get_limits,
)
from sinkspec.backends.kernels.cpu.transport.records import Settings

# One step in this many is Sinkhorn's, which corrects columns of small weight at once.
_SINKHORN_STEP_INTERVAL = 5
# The initial guess ignores a cost this many eps above its row's minimum, as a probable mask.
_MASK_THRESHOLD = 400
# With no more rows than this, the initial guess saves less time than it takes.
_MAX_ROWS_WITHOUT_GUESS = 8


@jit_function
def _build_gibbs_kernel(
    group: LaneGroup, eps: Simd, has_potentials: bool, prefetched: tuple[Floats, Floats]
) -> None:
    """For the current `absorbed_g`, with each row's largest entry 1.

    The memory bus is idle during the exponentials, so the spans `prefetched` are loaded meanwhile.
    """
    cost, gibbs_kernel = as_vector4s(group.cost), as_vector4s(group.gibbs_kernel)
    g, row_min, tile_count = as_vector4s(group.absorbed_g), group.row_min, group.tile_count
    constants = get_decay_constants(eps)
    for t in range(tile_count):
        potential = g[t]
        for i in range(group.row_count):
            tile_min = reduce_unrolled_min(cost[i * tile_count + t] - potential)
            row_min[i] = select(group.a[i] > 0, minimum(tile_min, row_min[i]) if t else tile_min, 0)
    for t in range(tile_count):
        for i in range(group.row_count):
            k = i * tile_count + t
            prefetch_element(as_vector4s(prefetched[0]) + t * group.row_count + i)
            prefetch_element(as_vector4s(prefetched[1]) + t * group.row_count + i)
            if has_potentials:
                gibbs_kernel[k] = exp_decay(
                    compute_reduced_cost(cost[k], g[t], row_min[i]), constants
                )
            else:
                gibbs_kernel[k] = exp_decay(cost[k] - row_min[i], constants)


@jit_llvm_inline
def _guess_scalings(group: LaneGroup, eps: Simd) -> None:
    """Sets `v` so that it equalises the columns' mean costs."""
    cost, v, tile_count = as_vector4s(group.cost), as_vector4s(group.v), group.tile_count
    low, max_spread = splat(group.a, INF), 2 * (get_limits(v).max_log_scaling - 2)
    for t in range(tile_count):
        mean = splat(v, 0)
        for i in range(group.row_count):
            reduced_cost = cost[i * tile_count + t] - group.row_min[i]
            mean += select(reduced_cost < _MASK_THRESHOLD * eps, reduced_cost, 0) * group.a[i]
        v[t] = mean = select(as_vector4s(group.b)[t] > 0, mean / eps, INF)
        low = minimum(reduce_unrolled_min(mean), low)
    high = splat(group.a, 0)
    for t in range(tile_count):
        v[t] = log_scaling = select(v[t] < INF, minimum(v[t] - low, max_spread), 0)
        high = maximum(reduce_unrolled_max(log_scaling), high)
    for t in range(tile_count):
        v[t] = exp(v[t] - 0.5 * high)


@jit_function
def _absorb_scalings(group: LaneGroup, eps: Simd, mask: Simd) -> None:
    """In the lanes of `mask`, moves `v` into `absorbed_g`, and c-transforms underflowed columns."""
    cost, b, v = as_vector4s(group.cost), as_vector4s(group.b), as_vector4s(group.v)
    g, column_min = as_vector4s(group.absorbed_g), as_vector4s(group.scratch)
    tile_count = group.tile_count
    for t in range(tile_count):
        log_scaling = log(v[t])
        new_g = g[t] + eps * log_scaling
        remainder = log_scaling - (new_g - g[t]) / eps
        v[t] = select(mask, exp(select(abs(remainder) < 8, remainder, 0)), v[t])
        g[t] = select(mask, new_g, g[t])
        column_min[t] = INF
    for i in range(group.row_count):
        row, row_min = cost + i * tile_count, splat(group.a, INF)
        for t in range(tile_count):
            row_min = minimum(reduce_unrolled_min(row[t] - g[t]), row_min)
        for t in range(tile_count):
            column_min[t] = minimum(row[t] - g[t] - row_min, column_min[t])
    for t in range(tile_count):
        increase = column_min[t] + eps * log(b[t] + get_limits(b).denominator_floor)
        g[t] += select(mask & (increase > 0) & (increase < INF), increase, 0)
    mean = deviation = splat(group.a, 0)  # the native solver centres its potentials likewise
    for t in range(tile_count):
        mean = reduce_unrolled_dot(b[t], g[t], mean)
    for t in range(tile_count):
        deviation = reduce_unrolled_dot(b[t], abs(g[t] - mean), deviation)
    for t in range(tile_count):
        g[t] -= select(mask & (abs(mean) > deviation), mean, 0)


@jit_llvm_inline
def _scale_rows(group: LaneGroup) -> None:
    """Sets `u` so that the row sums are exact, and computes `column_sums`."""
    gibbs_kernel, v = as_vector4s(group.gibbs_kernel), as_vector4s(group.v)
    column_sums, tile_count = as_vector4s(group.column_sums), group.tile_count
    floor = splat(group.a, get_limits(v).denominator_floor)
    if tile_count == 1:  # all sums fit in registers
        scaling, total = v[0], splat(column_sums, 0)
        for i in range(group.row_count):
            entries = gibbs_kernel[i]
            group.u[i] = u = group.a[i] / reduce_unrolled_dot(entries, scaling, floor)
            total += entries * u
        column_sums[0] = total * scaling
        return
    for i in range(group.row_count):
        total = gibbs_kernel[i * tile_count] * v[0]
        for t in range(1, tile_count):
            total += gibbs_kernel[i * tile_count + t] * v[t]
        group.u[i] = group.a[i] / (reduce_unrolled_sum(total) + floor)
    for t in range(tile_count):
        total = splat(column_sums, 0)
        for i in range(group.row_count):
            total += gibbs_kernel[i * tile_count + t] * group.u[i]
        column_sums[t] = total * v[t]


@jit_function
def _get_isolated_mass(group: LaneGroup) -> Simd:
    """The weight of the points that have no allowed pair."""
    mark_noinline()
    total = splat(group.a, 0)
    for i in range(group.row_count):
        total += select(group.row_min[i] < INF, 0, group.a[i])
    for j in range(group.column_count):
        total += select(group.column_sums[j] > 0, 0, group.b[j])
    return total


@jit_function
def run_iterations(
    control: Int64s,
    group: LaneGroup,
    settings: Settings,
    eps: Simd,
    is_valid: Simd,
    is_warm_start: bool,
    prefetched: tuple[Floats, Floats],
) -> tuple[Simd, Simd]:
    """Returns each lane's column error, which is NaN if it is rejected, and its iteration count."""
    b, v, sums = as_vector4s(group.b), as_vector4s(group.v), as_vector4s(group.column_sums)
    tile_count, is_fixed, limits = group.tile_count, settings.fixed_iterations, get_limits(v)
    floor, max_scaling = limits.denominator_floor, math.exp(limits.max_log_scaling)
    is_active, iteration_count, error = is_valid, splat(group.a, 0), splat(group.a, 0)
    if is_warm_start:
        _absorb_scalings(group, eps, is_valid)
    _build_gibbs_kernel(group, eps, is_warm_start, prefetched)
    has_guess = not (is_warm_start or is_fixed) and group.row_count > _MAX_ROWS_WITHOUT_GUESS
    if has_guess:
        _guess_scalings(group, eps)
    sinkhorn_phase = 0 if has_guess and tile_count == 1 else 1  # a guess replaces the first step
    for iteration in range(1, settings.max_iterations + 1):
        if is_cancelled(control, iteration * group.row_count * group.column_count * count_lanes(v)):
            break
        if group.history_length:
            for t in range(tile_count):
                as_vector4s(group.v_history)[(iteration - 1) * tile_count + t] = v[t]
        _scale_rows(group)
        iteration_count += select(is_active, 1, 0 * iteration_count)
        if not is_fixed:
            errors = abs(b[0] - sums[0])
            for t in range(1, tile_count):
                errors += abs(b[t] - sums[t])
            error = reduce_unrolled_sum(errors)
            is_active &= error > settings.stopping_tolerance
            if iteration == settings.max_iterations or not any_lane(is_active):
                break
            if iteration == ISOLATED_POINT_CHECK_ITERATION:
                is_valid &= ~(is_active & (_get_isolated_mass(group) > settings.stopping_tolerance))
                is_active &= is_valid
        magnitude = splat(v, 1)
        if not is_fixed and iteration % _SINKHORN_STEP_INTERVAL != sinkhorn_phase:
            take_newton_step(group, is_active)
        else:
            for t in range(tile_count):
                v[t] *= select(is_active, (b[t] + floor) / (sums[t] + floor), 1)
                if is_fixed:  # `floor` must not have changed the step
                    magnitude = select((b[t] > 0) & (sums[t] < 1e8 * floor), INF, magnitude)
                    sums[t] = b[t]
        for t in range(tile_count):
            magnitude = maximum(select(v[t] < 1 / max_scaling, INF, v[t]), magnitude)
        needs_absorption = is_active & (reduce_unrolled_max(magnitude) > max_scaling)
        if is_fixed:
            is_valid = is_active = is_active & ~needs_absorption
        elif any_lane(needs_absorption):
            _absorb_scalings(group, eps, needs_absorption)
            _build_gibbs_kernel(group, eps, NON_LITERAL_TRUE, prefetched)
    return select(is_valid, error, math.nan), iteration_count
