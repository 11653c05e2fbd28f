"""The passes of `row_major` for a tall and skinny matrix, with one row in each SIMD lane.

A *panel* is as many rows as a vector has lanes, stored as one vector for each column. The rows are
the long side, whichever that is in the caller's matrix.
"""

from typing import NamedTuple

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.codegen import mark_noinline
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_numba_inline
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_scalars,
    as_vectors,
    count_lanes,
    extract_lane,
    get_lane_indices,
    horizontal_min,
    horizontal_sum,
    minimum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import Rows, load_vector, store_vector
from sinkspec.backends.kernels.cpu.runtime.transpose import (
    define_identity_slots,
    gather_lanes,
    scatter_lanes,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF, exp_decay, get_decay_constants
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.transport.numerics import compute_reduced_cost, get_limits
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import (
    COLUMN_MINIMA,
    REBUILD,
    SWEEP,
    Matrix,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import ChunkSchedule
from sinkspec.backends.kernels.cpu.transport.selection import MAX_UNTRANSPOSED_PANEL_COLUMNS

_SCRATCH_PANEL_COUNT = 2
_get_identity_slots = define_identity_slots(MAX_UNTRANSPOSED_PANEL_COLUMNS)


class Panels(NamedTuple):
    is_transposed: bool
    chunk_stride: int
    chunks: VectorSpan
    """For each chunk, the scratch panels and then its panels of the Gibbs kernel."""


def get_panel_lengths(schedule: ChunkSchedule, itemsize: int) -> Panels:
    """The argument of `plan_workspace`."""
    panel_count = _SCRATCH_PANEL_COUNT + schedule.chunk_row_count * itemsize // VECTOR_BYTES
    chunk_stride = panel_count * schedule.column_count
    return Panels(schedule.is_transposed, chunk_stride, schedule.chunk_count * chunk_stride)


class _Chunk(NamedTuple):
    start: int
    stop: int
    is_transposed: bool
    scratch: VectorSpan
    gibbs_kernel: VectorSpan


@jit_function
def _load_panel(
    matrix: Matrix, cost: Floats, is_transposed: bool, row: int, panel: VectorSpan
) -> Simd:
    """Fills `panel` with costs, and +inf for padding. Returns the row minima."""
    mark_noinline()
    row_count, column_count = matrix.row_count, matrix.column_count
    if is_transposed:
        for j in range(column_count):
            panel[j] = load_vector(cost + j * row_count, row, row_count)
    else:
        rows = Rows(
            cost + row * column_count, column_count, min(count_lanes(cost), row_count - row)
        )
        gather_lanes(rows, column_count, panel, _get_identity_slots())
    has_weight, row_min = as_vectors(matrix.a + row)[0] > 0, splat(panel, INF)
    for j in range(column_count):
        is_allowed = as_scalars(matrix.b)[j] > 0
        panel[j] = select(has_weight, panel[j], INF) if is_allowed else splat(panel, INF)
        row_min = minimum(panel[j] - as_scalars(matrix.absorbed_g)[j], row_min)
    return select(has_weight, row_min, 0)


@jit_function
def _build_gibbs_kernel(matrix: Matrix, chunk: _Chunk, cost: Floats, has_potentials: bool) -> None:
    constants, panel = get_decay_constants(matrix.eps[0]), chunk.gibbs_kernel
    for row in range(chunk.start, chunk.stop, count_lanes(cost)):
        row_min = _load_panel(matrix, cost, chunk.is_transposed, row, panel)
        as_vectors(matrix.row_min + row)[0] = row_min
        for j in range(matrix.column_count):
            if has_potentials:
                g = splat(panel, as_scalars(matrix.absorbed_g)[j])
                reduced_cost = compute_reduced_cost(panel[j], g, row_min)
            else:
                reduced_cost = panel[j] - row_min
            panel[j] = exp_decay(reduced_cost, constants)
        panel = panel + matrix.column_count


@jit_function
def _sweep_rows(matrix: Matrix, chunk: _Chunk, sums: Floats) -> None:
    panel, lane_sums, v = chunk.gibbs_kernel, chunk.scratch, as_scalars(matrix.v)
    for j in range(matrix.column_count):
        lane_sums[j] = 0
    for row in range(chunk.start, chunk.stop, count_lanes(v)):
        total = splat(panel, get_limits(v).denominator_floor)
        for j in range(matrix.column_count):
            total += panel[j] * v[j]
        as_vectors(matrix.row_sums + row)[0] = total
        u = as_vectors(matrix.a + row)[0] / total
        for j in range(matrix.column_count):
            lane_sums[j] += panel[j] * u
        panel = panel + matrix.column_count
    for j in range(matrix.column_count):
        sums[j] = extract_lane(horizontal_sum(lane_sums[j]), 0)


@jit_function
def _find_column_minima(matrix: Matrix, chunk: _Chunk, cost: Floats, minima: Floats) -> None:
    lane_minima, panel = chunk.scratch, chunk.scratch + matrix.column_count
    for j in range(matrix.column_count):
        lane_minima[j] = INF
    for row in range(chunk.start, chunk.stop, count_lanes(cost)):
        row_min = _load_panel(matrix, cost, chunk.is_transposed, row, panel)
        for j in range(matrix.column_count):
            reduced_cost = panel[j] - as_scalars(matrix.absorbed_g)[j] - row_min
            lane_minima[j] = minimum(reduced_cost, lane_minima[j])
    for j in range(matrix.column_count):
        minima[j] = extract_lane(horizontal_min(lane_minima[j]), 0)


@jit_function
def _write_plan(matrix: Matrix, chunk: _Chunk, cost: Floats, plan: Floats) -> None:
    gibbs_kernel, panel, mass = chunk.gibbs_kernel, chunk.scratch, matrix.mass[0]
    row_count, column_count, lane_count = matrix.row_count, matrix.column_count, count_lanes(cost)
    for row in range(chunk.start, chunk.stop, lane_count):
        _load_panel(matrix, cost, chunk.is_transposed, row, panel)
        u, row_sum, row_cost = as_vectors(matrix.u + row)[0], splat(panel, 0), splat(panel, 0)
        for j in range(column_count):
            entries = gibbs_kernel[j] * as_scalars(matrix.v)[j] * u
            row_sum += entries
            row_cost += entries * minimum(panel[j], get_limits(cost).max_float)
            panel[j] = entries * mass
        as_vectors(matrix.row_sums + row)[0] = row_sum
        as_vectors(matrix.row_costs + row)[0] = row_cost
        if chunk.is_transposed:
            for j in range(column_count):
                store_vector(plan + j * row_count, row, row_count, panel[j])
        else:
            valid_count = min(lane_count, row_count - row)
            for j in range(column_count if valid_count < lane_count else 0):  # see `scatter_lanes`
                last_row = extract_lane(panel[j], valid_count - 1)
                panel[j] = select(get_lane_indices(panel) < valid_count, panel[j], last_row)
            rows = Rows(plan + row * column_count, column_count, valid_count)
            scatter_lanes(rows, panel, _get_identity_slots())
        gibbs_kernel = gibbs_kernel + column_count


@jit_numba_inline
def run_row_panel_chunk(
    matrix: Matrix, panels: Panels, cost: Floats, plan: Floats, task: int, chunk_index: int
) -> None:
    start = chunk_index * matrix.chunk_row_count
    stop = min(matrix.row_count, start + matrix.chunk_row_count)
    scratch = panels.chunks + chunk_index * panels.chunk_stride
    gibbs_kernel = scratch + _SCRATCH_PANEL_COUNT * matrix.column_count
    chunk = _Chunk(start, stop, panels.is_transposed, scratch, gibbs_kernel)
    partials = matrix.partials + chunk_index * matrix.column_vector_count
    partials[matrix.column_vector_count - 1] = 0  # for the padding columns
    if task <= REBUILD:
        _build_gibbs_kernel(matrix, chunk, cost, task == REBUILD)
    if task <= SWEEP:
        _sweep_rows(matrix, chunk, as_scalars(partials))
    elif task == COLUMN_MINIMA:
        _find_column_minima(matrix, chunk, cost, as_scalars(partials))
    else:
        _write_plan(matrix, chunk, cost, plan)
