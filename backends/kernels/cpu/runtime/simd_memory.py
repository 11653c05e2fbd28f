"""SIMD loads and stores that access nothing beyond the end of a row."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats
from sinkspec.backends.kernels.cpu.runtime.codegen import (
    build_constant,
    define_lowering,
    emit_call,
    emit_concatenation,
    emit_shuffle,
    emit_split,
    get_intrinsic_suffix,
)
from sinkspec.backends.kernels.cpu.runtime.simd import UNROLL
from sinkspec.backends.kernels.cpu.runtime.vector_types import (
    CACHE_LINE_BYTES,
    Span,
    Vector,
    count_dtype_lanes,
    emit_broadcast,
)


class Rows(NamedTuple):
    """Rows of a matrix. Any row beyond `valid_count` is padding, and aliases the last valid one."""

    start: Floats
    stride: int
    valid_count: int


def get_vector_type(span: Any) -> Vector:
    return Vector(span.dtype, count_dtype_lanes(span.dtype))


def _get_vector4_type(span: Any) -> Vector:
    return Vector(span.dtype, UNROLL * count_dtype_lanes(span.dtype))


def emit_row_pointers(builder: Any, rows: Any, count: int) -> list[Any]:
    start, stride, valid_count = cgutils.unpack_tuple(builder, rows)
    last = builder.sub(valid_count, valid_count.type(1))
    indices = [
        emit_call(builder, "llvm.smin.i64", last.type, last, last.type(k)) for k in range(count)
    ]
    return [builder.gep(start, [builder.mul(index, stride)]) for index in indices]


def _emit_masked_access(
    builder: Any, starts: list[Any], vector_type: Any, offset: Any, size: Any, values: Any = None
) -> Any:
    """Loads a vector at `offset` from each of `starts`, or stores `values`, up to index `size`."""
    pointer_type, lane_count = vector_type.as_pointer(), vector_type.count
    pointers = [builder.bitcast(builder.gep(start, [offset]), pointer_type) for start in starts]
    remaining, alignment = builder.sub(size, offset), cgutils.int32_t(1)
    result = cgutils.alloca_once(
        builder, ir.VectorType(vector_type.element, lane_count * len(starts))
    )
    is_full = builder.icmp_signed(">=", remaining, remaining.type(lane_count))
    # In reverse order, so that the last valid row overwrites the padding rows that alias it.
    stores = list(zip(values or [], pointers, strict=False))[::-1]
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            for value, pointer in stores:
                builder.store(value, pointer, align=1)
            if not values:
                loaded = [builder.load(pointer, align=1) for pointer in pointers]
                builder.store(emit_concatenation(builder, loaded), result)
        with if_partial:
            index_type, int32 = ir.VectorType(cgutils.int32_t, lane_count), cgutils.int32_t
            limit = builder.insert_element(
                index_type(None), builder.trunc(remaining, int32), int32(0)
            )
            limit = emit_shuffle(builder, limit, [0] * lane_count)
            mask = builder.icmp_signed("<", index_type(list(range(lane_count))), limit)
            operation = "store" if values else "load"
            name = f"llvm.masked.{operation}.{get_intrinsic_suffix(vector_type)}.p0"
            for value, pointer in stores:
                emit_call(builder, name, ir.VoidType(), value, pointer, alignment, mask)
            if not values:
                zero = build_constant(vector_type, 0)
                loaded = [
                    emit_call(builder, name, vector_type, pointer, alignment, mask, zero)
                    for pointer in pointers
                ]
                builder.store(emit_concatenation(builder, loaded), result)
    return builder.load(result)


@intrinsic
def load_vector(_: Any, span: Any, offset: Any, size: Any) -> Any:
    """The vector that starts at scalar `offset` of `size`, with zeros past the end."""
    result = get_vector_type(span)

    def emit_code(context: Any, builder: Any, start: Any, index: Any, stop: Any) -> Any:
        return _emit_masked_access(builder, [start], context.get_value_type(result), index, stop)

    return define_lowering(result, (span, offset, size), emit_code)


@intrinsic
def store_vector(_: Any, span: Any, offset: Any, size: Any, x: Any) -> Any:
    def emit_code(
        context: Any, builder: Any, start: Any, index: Any, stop: Any, value: Any
    ) -> None:
        _emit_masked_access(builder, [start], value.type, index, stop, [value])

    return define_lowering(types.none, (span, offset, size, x), emit_code)


def _emit_row_access(
    builder: Any, rows: Any, vector_type: Any, column: Any, values: Any = None
) -> Any:
    starts, size = emit_row_pointers(builder, rows, UNROLL), builder.extract_value(rows, 1)
    return _emit_masked_access(builder, starts, vector_type, column, size, values)


@intrinsic
def load_rows(_: Any, rows: Any, column: Any) -> Any:
    """A vector4 with one vector from each of four rows, whose length is their stride."""

    def emit_code(context: Any, builder: Any, block: Any, index: Any) -> Any:
        return _emit_row_access(
            builder, block, context.get_value_type(get_vector_type(rows[0])), index
        )

    return define_lowering(_get_vector4_type(rows[0]), (rows, column), emit_code)


@intrinsic
def load_rows_unmasked(_: Any, rows: Any, column: Any) -> Any:
    """`load_rows` for vectors that are known to end within the rows."""

    def emit_code(context: Any, builder: Any, block: Any, index: Any) -> Any:
        pointer_type = context.get_value_type(get_vector_type(rows[0])).as_pointer()
        pointers = [
            builder.gep(start, [index]) for start in emit_row_pointers(builder, block, UNROLL)
        ]
        loaded = [
            builder.load(builder.bitcast(pointer, pointer_type), align=1) for pointer in pointers
        ]
        return emit_concatenation(builder, loaded)

    return define_lowering(_get_vector4_type(rows[0]), (rows, column), emit_code)


@intrinsic
def store_rows(_: Any, rows: Any, column: Any, x: Any) -> Any:
    def emit_code(context: Any, builder: Any, block: Any, index: Any, value: Any) -> None:
        vectors = emit_split(builder, value, UNROLL)
        _emit_row_access(builder, block, vectors[0].type, index, vectors)

    return define_lowering(types.none, (rows, column, x), emit_code)


def _emit_scalar_pointers(builder: Any, source: Any, index: Any) -> list[Any]:
    if isinstance(source.type, ir.PointerType):
        starts = [builder.gep(source, [cgutils.intp_t(k)]) for k in range(UNROLL)]
    else:
        starts = emit_row_pointers(builder, source, UNROLL)
    return [builder.gep(start, [index]) for start in starts]


@intrinsic
def load_scalars(_: Any, source: Any, index: Any) -> Any:
    """A vector4 whose vectors each repeat one scalar.

    From `Rows`, the scalars are those of column `index`. From a span, they are the four that start
    at `index`.
    """
    span = source if isinstance(source, Span) else source[0]

    def emit_code(context: Any, builder: Any, value: Any, offset: Any) -> Any:
        scalars = [
            builder.load(pointer) for pointer in _emit_scalar_pointers(builder, value, offset)
        ]
        vectors = [
            emit_broadcast(context, builder, x, span.dtype, get_vector_type(span)) for x in scalars
        ]
        return emit_concatenation(builder, vectors)

    return define_lowering(_get_vector4_type(span), (source, index), emit_code)


@intrinsic
def store_scalars(_: Any, target: Any, index: Any, x: Any) -> Any:
    """The inverse of `load_scalars`."""

    def emit_code(context: Any, builder: Any, value: Any, offset: Any, vector4: Any) -> None:
        for k, pointer in reversed(list(enumerate(_emit_scalar_pointers(builder, value, offset)))):
            lane = cgutils.int32_t(k * x.count // UNROLL)
            builder.store(builder.extract_element(vector4, lane), pointer)

    return define_lowering(types.none, (target, index, x), emit_code)


@intrinsic
def prefetch_element(_: Any, span: Any) -> Any:
    """Starts to load the span's first element into the cache. The address need not be valid."""

    def emit_code(context: Any, builder: Any, pointer: Any) -> None:
        start = builder.bitcast(pointer, cgutils.voidptr_t)
        hints = [cgutils.int32_t(hint) for hint in (0, 2, 1)]  # read, into level 2, data
        for offset in range(0, span.count * span.dtype.bitwidth // 8, CACHE_LINE_BYTES):
            line = builder.gep(start, [cgutils.intp_t(offset)])
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints)

    return define_lowering(types.none, (span,), emit_code)
