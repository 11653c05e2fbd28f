"""Transposes rows into SIMD lanes and back.

Column `j` of the rows, with one row in each lane, corresponds to the vector `vectors[slots[j]]`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering, emit_shuffle
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function
from sinkspec.backends.kernels.cpu.runtime.simd import as_scalars, count_lanes
from sinkspec.backends.kernels.cpu.runtime.simd_memory import Rows, emit_row_pointers
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES, Span


def _emit_transpose(builder: Any, tile: list[Any]) -> list[Any]:
    """Transposes a square of vectors, in shuffles that take one instruction each.

    Blocks of 16 bytes are transposed by interleaving; ever larger off-diagonal ones are swapped.
    """
    size = len(tile)
    side = 16 * size // VECTOR_BYTES
    for _ in range(side.bit_length() - 1):
        low = [k - k % side + k % side // 2 + k % 2 * size for k in range(size)]
        high = [k + side // 2 for k in low]
        tile = [
            emit_shuffle(
                builder, tile[low[row & ~1]], high if row % 2 else low, tile[high[row & ~1]]
            )
            for row in range(size)
        ]
    for bit in (1 << power for power in range(side.bit_length() - 1, size.bit_length() - 1)):
        low = [size + (k ^ bit) if k & bit else k for k in range(size)]
        high = [size + k if k & bit else k ^ bit for k in range(size)]
        tile = [
            emit_shuffle(builder, tile[row & ~bit], high if row & bit else low, tile[row | bit])
            for row in range(size)
        ]
    return tile


def _define_tile_transfer(is_gather: bool) -> Any:
    @intrinsic
    def transfer_tile(_: Any, rows: Any, column: Any, vectors: Any, slots: Any) -> Any:
        def emit_code(
            context: Any, builder: Any, block: Any, index: Any, base: Any, table: Any
        ) -> None:
            starts = emit_row_pointers(builder, block, vectors.count)
            in_rows = [builder.bitcast(builder.gep(start, [index]), base.type) for start in starts]
            entries = [
                builder.gep(table, [builder.add(index, index.type(k))])
                for k in range(vectors.count)
            ]
            in_lanes = [builder.gep(base, [builder.load(entry)]) for entry in entries]
            sources, targets = (in_rows, in_lanes) if is_gather else (in_lanes, in_rows)
            tile = _emit_transpose(builder, [builder.load(source, align=1) for source in sources])
            for vector, target in zip(tile, targets, strict=True):
                builder.store(vector, target, align=1)

        return define_lowering(types.none, (rows, column, vectors, slots), emit_code)

    return transfer_tile


_gather_tile = _define_tile_transfer(is_gather=True)
_scatter_tile = _define_tile_transfer(is_gather=False)


def define_identity_slots(length: int) -> Any:
    """Returns a compiled function that returns the constant table 0, 1, …, `length` − 1."""

    @intrinsic
    def get_identity_slots(_: Any) -> Any:
        def emit_code(context: Any, builder: Any) -> Any:
            values = ir.ArrayType(ir.IntType(64), length)(list(range(length)))
            table = cgutils.global_constant(builder, f"identity_slots_{length}", values)
            return builder.bitcast(table, ir.IntType(64).as_pointer())

        return define_lowering(Span(types.int64), (), emit_code)

    return get_identity_slots


@jit_function
def gather_lanes(rows: Rows, size: int, vectors: VectorSpan, slots: Int64s) -> None:
    """Reads `size` columns. The lanes of padding rows are copies of the last valid row."""
    lane_count = count_lanes(vectors)
    if size >= lane_count:
        for column in range(0, size, lane_count):
            _gather_tile(rows, min(column, size - lane_count), vectors, slots)
        return
    source, stride, valid_count = rows
    for column in range(size):
        target = as_scalars(vectors + slots[column])
        for lane in range(lane_count):
            target[lane] = source[min(lane, valid_count - 1) * stride + column]


@jit_function
def scatter_lanes(rows: Rows, vectors: VectorSpan, slots: Int64s) -> None:
    """Writes whole rows. The lanes of padding rows must be copies of the last valid row."""
    target, size, valid_count = rows
    lane_count = count_lanes(vectors)
    if size >= lane_count:
        for column in range(0, size, lane_count):
            _scatter_tile(rows, min(column, size - lane_count), vectors, slots)
        return
    for column in range(size):
        source = as_scalars(vectors + slots[column])
        for lane in range(lane_count):
            target[min(lane, valid_count - 1) * size + column] = source[lane]
