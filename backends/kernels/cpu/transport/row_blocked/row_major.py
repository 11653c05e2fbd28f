"""Passes along the rows of a matrix, four rows at a time, from `start` to `stop`.

The Gibbs kernel is stored in the plan's memory.
"""

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    jit_numba_inline,
)
from sinkspec.backends.kernels.cpu.runtime.row_blocks import add_weighted_rows, get_row_block
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    horizontal_min,
    horizontal_sum,
    minimum,
    reduce_unrolled_dot,
    reduce_unrolled_min,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    Rows,
    load_rows,
    load_rows_unmasked,
    load_scalars,
    prefetch_element,
    store_rows,
    store_scalars,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF, exp_decay, get_decay_constants
from sinkspec.backends.kernels.cpu.transport.numerics import compute_reduced_cost, get_limits
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import (
    COLUMN_MINIMA,
    REBUILD,
    SWEEP,
    Matrix,
)


@jit_llvm_inline
def _find_row_minima(matrix: Matrix, costs: Rows, has_weight: Simd) -> Simd:
    row_min = splat(as_vector4s(matrix.v), INF)
    for k in range(matrix.column_vector_count):
        difference = load_rows(costs, k * count_lanes(matrix.v)) - matrix.absorbed_g[k]
        row_min = minimum(select(matrix.b[k] > 0, difference, INF), row_min)
    return select(has_weight, horizontal_min(row_min), 0)


@jit_function
def build_gibbs_kernel(
    matrix: Matrix, cost: Floats, gibbs_kernel: Floats, start: int, stop: int, has_potentials: bool
) -> None:
    constants, stride = get_decay_constants(matrix.eps[0]), matrix.column_count
    for row in range(start, stop, UNROLL):
        costs = get_row_block(cost, stride, row, stop)
        block = get_row_block(gibbs_kernel, stride, row, stop)
        has_weight = load_scalars(matrix.a, row) > 0
        row_min = _find_row_minima(matrix, costs, has_weight)
        store_scalars(matrix.row_min, row, row_min)
        for k in range(matrix.column_vector_count):
            prefetch_element(as_vector4s(cost + (row + UNROLL) * stride) + k)
            entries = load_rows(costs, k * count_lanes(cost))
            if has_potentials:
                reduced_cost = compute_reduced_cost(entries, matrix.absorbed_g[k], row_min)
            else:
                reduced_cost = entries - row_min
            entries = select(has_weight & (matrix.b[k] > 0), exp_decay(reduced_cost, constants), 0)
            store_rows(block, k * count_lanes(cost), entries)


@jit_function
def sweep_rows(
    matrix: Matrix, gibbs_kernel: Floats, start: int, stop: int, sums: VectorSpan
) -> None:
    """Computes each block's row sums while it adds the previous block to the column `sums`."""
    for k in range(matrix.column_vector_count):
        sums[k] = 0
    stride, lane_count = matrix.column_count, count_lanes(sums)
    u, previous = splat(as_vector4s(sums), 0), get_row_block(gibbs_kernel, stride, start, stop)
    full_count = stride // lane_count
    for row in range(start, stop, UNROLL):
        current, total = get_row_block(gibbs_kernel, stride, row, stop), splat(as_vector4s(sums), 0)
        if full_count < matrix.column_vector_count:
            total = load_rows(current, full_count * lane_count) * matrix.v[full_count]
            entries = load_rows(previous, full_count * lane_count)
            sums[full_count] = reduce_unrolled_dot(entries, u, sums[full_count])
        for k in range(full_count):
            total += load_rows_unmasked(current, k * lane_count) * matrix.v[k]
            # Backwards, or rows a power of two apart would compete for one set of the cache.
            j = full_count - 1 - k
            sums[j] = reduce_unrolled_dot(load_rows_unmasked(previous, j * lane_count), u, sums[j])
        total = horizontal_sum(total) + get_limits(gibbs_kernel).denominator_floor
        store_scalars(matrix.row_sums, row, total)
        u, previous = load_scalars(matrix.a, row) / total, current
    add_weighted_rows(previous, u, sums)


@jit_function
def _find_column_minima(
    matrix: Matrix, cost: Floats, start: int, stop: int, minima: VectorSpan
) -> None:
    for k in range(matrix.column_vector_count):
        minima[k] = INF
    for row in range(start, stop, UNROLL):
        costs = get_row_block(cost, matrix.column_count, row, stop)
        has_weight = load_scalars(matrix.a, row) > 0
        row_min = _find_row_minima(matrix, costs, has_weight)
        for k in range(matrix.column_vector_count):
            reduced_cost = load_rows(costs, k * count_lanes(cost)) - matrix.absorbed_g[k] - row_min
            block_min = reduce_unrolled_min(select(has_weight, reduced_cost, INF))
            minima[k] = minimum(block_min, minima[k])


@jit_function
def _write_plan(matrix: Matrix, cost: Floats, plan: Floats, start: int, stop: int) -> None:
    """Scales the Gibbs kernel into the plan, and computes `row_sums` and `row_costs`."""
    mass, stride, lane_count = matrix.mass[0], matrix.column_count, count_lanes(plan)
    for row in range(start, stop, UNROLL):
        costs = get_row_block(cost, stride, row, stop)
        block = get_row_block(plan, stride, row, stop)
        u = load_scalars(matrix.u, row)
        row_sum = row_cost = splat(as_vector4s(matrix.v), 0)
        for k in range(matrix.column_vector_count):
            entries = load_rows(block, k * lane_count) * matrix.v[k] * u
            row_sum += entries
            finite_costs = minimum(load_rows(costs, k * lane_count), get_limits(plan).max_float)
            row_cost += entries * finite_costs
            store_rows(block, k * lane_count, entries * mass)
        store_scalars(matrix.row_sums, row, horizontal_sum(row_sum))
        store_scalars(matrix.row_costs, row, horizontal_sum(row_cost))


@jit_numba_inline
def run_row_major_chunk(matrix: Matrix, cost: Floats, plan: Floats, task: int, chunk: int) -> None:
    start = chunk * matrix.chunk_row_count
    stop = min(matrix.row_count, start + matrix.chunk_row_count)
    partials = matrix.partials + chunk * matrix.column_vector_count
    if task <= REBUILD:
        build_gibbs_kernel(matrix, cost, plan, start, stop, task == REBUILD)
    if task <= SWEEP:
        sweep_rows(matrix, plan, start, stop, partials)
    elif task == COLUMN_MINIMA:
        _find_column_minima(matrix, cost, start, stop, partials)
    else:
        _write_plan(matrix, cost, plan, start, stop)
