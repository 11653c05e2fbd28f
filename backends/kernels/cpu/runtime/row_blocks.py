"""Matrix products on a block of four rows."""

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    horizontal_sum,
    reduce_unrolled_dot,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    Rows,
    load_rows,
    load_rows_unmasked,
    load_scalars,
)


@jit_llvm_inline
def get_row_block(matrix: Floats, stride: int, row: int, stop_row: int) -> Rows:
    """Up to four rows, from `row` and before `stop_row`."""
    return Rows(matrix + row * stride, stride, min(UNROLL, stop_row - row))


@jit_llvm_inline
def compute_row_dots(rows: Rows, values: VectorSpan) -> Simd:
    """Each row's inner product with `values`, which are padded to whole vectors."""
    lane_count, total = count_lanes(values), splat(as_vector4s(values), 0)
    full_count = rows.stride // lane_count
    for k in range(full_count):
        total += load_rows_unmasked(rows, k * lane_count) * values[k]
    if full_count * lane_count < rows.stride:
        total += load_rows(rows, full_count * lane_count) * values[full_count]
    return horizontal_sum(total)


@jit_llvm_inline
def add_weighted_rows(rows: Rows, weights: Simd, sums: VectorSpan) -> None:
    """Runs backwards, since after `compute_row_dots` the ends of the rows are in the cache."""
    lane_count = count_lanes(sums)
    full_count = rows.stride // lane_count
    if full_count * lane_count < rows.stride:
        entries = load_rows(rows, full_count * lane_count)
        sums[full_count] = reduce_unrolled_dot(entries, weights, sums[full_count])
    for k in range(full_count - 1, -1, -1):
        sums[k] = reduce_unrolled_dot(load_rows_unmasked(rows, k * lane_count), weights, sums[k])


@jit_llvm_inline
def multiply_by_panel(rows: Rows, panel: VectorSpan, inner_size: int) -> tuple[Simd, Simd]:
    """The first `inner_size` columns of four rows, times a matrix that is two vectors wide."""
    left = right = splat(as_vector4s(panel), 0)
    for k in range(inner_size):
        entries = load_scalars(rows, k)
        left += entries * panel[2 * k]
        right += entries * panel[2 * k + 1]
    return left, right
