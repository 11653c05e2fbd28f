"""The linear system of `schur_solver`, one in each lane, and Newton's step with it.

The system is a graph Laplacian on the columns, and is stored in `LaneGroup.scratch`.
"""

from sinkspec.backends.kernels.cpu.runtime.annotations import Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.record_types import define_field_replacer
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    allocate_local,
    any_lane,
    as_vector4s,
    maximum,
    minimum,
    select,
    splat,
    split_vector4,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import (
    INF,
    exp_decay,
    get_decay_constants,
    log,
)
from sinkspec.backends.kernels.cpu.transport.batch_simd.lane_group import (
    LaneGroup,
    get_system_length,
)
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits

_ONE_TILE_SYSTEM_LENGTH = get_system_length(UNROLL)
_replace_system = define_field_replacer("column_count", "tile_count", "column_sums", "scratch")


@jit_llvm_inline
def compute_edge_weights(group: LaneGroup) -> None:
    """Fills the lower triangle with the mass that each two columns share through the rows."""
    gibbs_kernel, u, v = as_vector4s(group.gibbs_kernel), group.u, group.v
    edges, padded_count = group.scratch, UNROLL * group.tile_count
    if group.tile_count == 1:  # all sums fit in registers
        s10 = s20 = s21 = s30 = s31 = s32 = splat(v, 0)
        for i in range(group.row_count):
            k0, k1, k2, _ = split_vector4(gibbs_kernel[i])
            _, w1, w2, w3 = split_vector4(gibbs_kernel[i] * (u[i] * u[i] * group.inverse_a[i]))
            s10, s20, s21 = s10 + w1 * k0, s20 + w2 * k0, s21 + w2 * k1
            s30, s31, s32 = s30 + w3 * k0, s31 + w3 * k1, s32 + w3 * k2
        edges[4], edges[8], edges[9] = s10 * v[1] * v[0], s20 * v[2] * v[0], s21 * v[2] * v[1]
        edges[12], edges[13], edges[14] = s30 * v[3] * v[0], s31 * v[3] * v[1], s32 * v[3] * v[2]
        return
    for i in range(group.row_count):
        u[i] *= u[i] * group.inverse_a[i]
    for j in range(1, group.column_count):
        for t in range((j + UNROLL - 1) // UNROLL):
            total = splat(gibbs_kernel, 0)
            for i in range(group.row_count):
                entries = gibbs_kernel[i * group.tile_count + t]
                total += entries * (group.gibbs_kernel[i * padded_count + j] * u[i])
            as_vector4s(edges + j * padded_count)[t] = total * v[j] * as_vector4s(v)[t]


@jit_llvm_inline
def get_rhs(group: LaneGroup) -> VectorSpan:
    """The right-hand side, which is the requested change of the column sums."""
    return group.scratch + UNROLL * group.tile_count * UNROLL * group.tile_count


@jit_llvm_inline
def solve_laplacian(group: LaneGroup, column_count: int, padded_count: int) -> None:
    """After `compute_edge_weights`, overwrites the right-hand side with the solution.

    The ridge is relative to `column_sums`, which are overwritten with the inverse pivots.
    """
    edges, rhs, inverse_pivots = group.scratch, get_rhs(group), group.column_sums
    ridge, limits = rhs + padded_count, get_limits(group.v)
    for j in range(column_count):
        ridge[j] = 8 * limits.machine_epsilon * group.column_sums[j] + limits.denominator_floor
    # This form of Gaussian elimination has no subtraction, so it is accurate in float32.
    for k in range(column_count - 1, -1, -1):
        row, degree = edges + k * padded_count, ridge[k]
        for j in range(k):
            degree += row[j]
        inverse_pivots[k] = 1 / degree
        for j in range(k):
            multiplier = row[j] * inverse_pivots[k]
            ridge[j] += multiplier * ridge[k]
            rhs[j] += multiplier * rhs[k]
            for m in range(j):
                edges[j * padded_count + m] += multiplier * row[m]
    for k in range(column_count):
        total = rhs[k]
        for j in range(k):
            total += edges[k * padded_count + j] * rhs[j]
        rhs[k] = total * inverse_pivots[k]


@jit_llvm_inline
def _update_scalings(
    group: LaneGroup, is_active: Simd, column_count: int, padded_count: int
) -> None:
    """A Newton step on the columns, damped so that it is certain to raise the dual.

    Along a step whose entries have the range d, the dual's curvature grows by at most a factor
    exp(d). That bounds the safe step length, so no line search is needed.
    """
    b, v, step = group.b, group.v, get_rhs(group)
    for j in range(column_count):
        step[j] = b[j] - group.column_sums[j]
        group.column_sums[j] = maximum(b[j], group.column_sums[j])
    solve_laplacian(group, column_count, padded_count)
    low, high = splat(v, INF), splat(v, -INF)
    for j in range(column_count):
        low = minimum(select(b[j] > 0, step[j], INF), low)
        high = maximum(select(b[j] > 0, step[j], -INF), high)
    spread, damping, constants = high - low, splat(v, 1), get_decay_constants(splat(v, 1))
    if any_lane(spread > 1.5):
        damping = select(spread > 1.5, minimum(1.1 * log(1 + spread) + 0.49, 16) / spread, 1)
    for t in range(padded_count // UNROLL):
        factor = exp_decay(damping * (0.5 * (low + high) - as_vector4s(step)[t]), constants)
        as_vector4s(v)[t] *= select(is_active & (as_vector4s(b)[t] > 0), factor, 1)


@jit_function
def take_newton_step(group: LaneGroup, is_active: Simd) -> None:
    if group.tile_count > 1:
        compute_edge_weights(group)
        _update_scalings(group, is_active, group.column_count, UNROLL * group.tile_count)
        return
    # With constant sizes the loops unroll, and the system stays in registers.
    column_sums = allocate_local(group.v, UNROLL)
    scratch = allocate_local(group.v, _ONE_TILE_SYSTEM_LENGTH)
    as_vector4s(column_sums)[0] = as_vector4s(group.column_sums)[0]
    one_tile = _replace_system(group, (UNROLL, 1, column_sums, scratch))
    compute_edge_weights(one_tile)
    _update_scalings(one_tile, is_active, UNROLL, UNROLL)
