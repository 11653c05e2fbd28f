"""Transposes a group of the caller's problems into the lanes, with weights that sum to 1.

`first` is the index of the group's first problem, and `valid_count` its number of problems.
"""

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    jit_numba_inline,
)
from sinkspec.backends.kernels.cpu.runtime.simd import UNROLL, as_vector4s, select, splat
from sinkspec.backends.kernels.cpu.runtime.simd_memory import Rows
from sinkspec.backends.kernels.cpu.runtime.transpose import gather_lanes
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import GroupSchedule, LaneGroup
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits, sum_weights
from sinkspec.backends.kernels.cpu.transport.records import Cotangents, Problems, Settings


@jit_llvm_inline
def fill_defaults(group: LaneGroup) -> None:
    """Writes uniform weights, and the padding columns, which `load_group` leaves unchanged."""
    padded_count = UNROLL * group.tile_count
    for i in range(group.row_count):
        group.a[i], group.inverse_a[i] = 1 / group.row_count, group.row_count
        for j in range(group.column_count, padded_count):
            group.cost[i * padded_count + j] = INF
    for j in range(padded_count):
        group.b[j] = (j < group.column_count) / group.column_count


@jit_function
def _load_weights(rows: Rows, size: int, weights: VectorSpan, identity_slots: Int64s) -> Simd:
    """Returns the mass."""
    gather_lanes(rows, size, weights, identity_slots)
    mass = sum_weights(weights, size)
    for k in range(size):
        weights[k] = weights[k] / mass
    return mass


@jit_llvm_inline
def load_group(
    group: LaneGroup,
    schedule: GroupSchedule,
    problems: Problems,
    settings: Settings,
    first: int,
    valid_count: int,
) -> tuple[Simd, Simd, Simd]:
    """Returns each lane's eps and mass, and whether its problem is valid."""
    size, padded_count = group.row_count * group.column_count, UNROLL * group.tile_count
    slots, floor = schedule.identity_slots, get_limits(problems.cost).denominator_floor
    costs = Rows(problems.cost + first * size, size, valid_count)
    gather_lanes(costs, size, group.cost, schedule.matrix_slots)
    eps = splat(group.a, settings.eps)
    if problems.eps:
        gather_lanes(Rows(problems.eps + first, 1, valid_count), 1, group.scratch, slots)
        eps = group.scratch[0]
    a_mass = b_mass = splat(group.a, 1)
    if problems.a:
        rows = Rows(problems.a + first * problems.a_stride, problems.a_stride, valid_count)
        a_mass = b_mass = _load_weights(rows, group.row_count, group.a, slots)
    if problems.b:
        rows = Rows(problems.b + first * problems.b_stride, problems.b_stride, valid_count)
        b_mass = _load_weights(rows, group.column_count, group.b, slots)
        a_mass = a_mass if problems.a else b_mass
    if bool(problems.a) or bool(problems.b):
        for i in range(group.row_count):
            group.inverse_a[i] = 1 / (group.a[i] + floor)
            row = as_vector4s(group.cost + i * padded_count)
            for t in range(group.tile_count):
                row[t] = select((group.a[i] > 0) & (as_vector4s(group.b)[t] > 0), row[t], INF)
    for j in range(padded_count):
        group.v[j], group.absorbed_g[j] = 1, 0
    is_valid = (abs(a_mass - b_mass) < 0.9 * settings.mass_tol * a_mass) & (a_mass > floor)
    return eps, b_mass if schedule.is_transposed else a_mass, is_valid & (eps > 0) & (eps < INF)


@jit_numba_inline
def load_cotangents(
    group: LaneGroup, schedule: GroupSchedule, cotangents: Cotangents, first: int, valid_count: int
) -> tuple[Simd, Simd]:
    """Puts the plan's cotangent in `group.cost`, and returns those of the two values."""
    size, values = group.row_count * group.column_count, group.scratch
    for k in range(group.row_count * UNROLL * group.tile_count):
        group.cost[k] = 0
    if cotangents.plan:
        rows = Rows(cotangents.plan + first * size, size, valid_count)
        gather_lanes(rows, size, group.cost, schedule.matrix_slots)
    values[0] = values[1] = 0
    if cotangents.transport_cost:
        rows = Rows(cotangents.transport_cost + first, 1, valid_count)
        gather_lanes(rows, 1, values, schedule.identity_slots)
    if cotangents.objective:
        rows = Rows(cotangents.objective + first, 1, valid_count)
        gather_lanes(rows, 1, values + 1, schedule.identity_slots)
    return values[0], values[1]
