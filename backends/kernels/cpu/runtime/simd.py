"""SIMD operations on values in registers.

A *vector* fills one register. A *vector4* is four vectors side by side, which unrolls a loop four
times. In an expression with a vector4, a vector is repeated four times.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering, emit_shuffle, emit_split
from sinkspec.backends.kernels.cpu.runtime.vector_types import (
    FLOAT_FLAGS,
    Span,
    Vector,
    count_dtype_lanes,
    emit_broadcast,
    get_broadcast_type,
)

UNROLL = 4
# (builder, x, y) -> their combination
_Combiner = Callable[[Any, Any, Any], Any]


def _define_span_cast(get_element_size: Callable[[int], int]) -> Any:
    @intrinsic
    def cast_span(_: Any, span: Any) -> Any:
        result = Span(span.dtype, get_element_size(count_dtype_lanes(span.dtype)))
        return define_lowering(
            result, (span,), lambda c, b, p: b.bitcast(p, c.get_value_type(result))
        )

    return cast_span


as_scalars = _define_span_cast(lambda lane_count: 1)
as_vectors = _define_span_cast(lambda lane_count: lane_count)
as_vector4s = _define_span_cast(lambda lane_count: UNROLL * lane_count)


@intrinsic(prefer_literal=True)
def allocate_local(_: Any, like: Any, count: Any) -> Any:
    """A span on the stack. If all its indices are constants, it stays in registers."""

    def emit_code(context: Any, builder: Any, *values: Any) -> Any:
        return cgutils.alloca_once(
            builder, context.get_value_type(like.element), count.literal_value
        )

    return define_lowering(like, (like, count), emit_code)


@intrinsic
def count_lanes(_: Any, span: Any) -> Any:
    """How many of the span's scalars fit in a vector."""
    lane_count = cgutils.intp_t(count_dtype_lanes(span.dtype))
    return define_lowering(types.intp, (span,), lambda c, b, p: lane_count)


@intrinsic
def get_lane_indices(_: Any, span: Any) -> Any:
    """0, 1, 2, …, as a vector4 for a span of those, and otherwise as a vector."""
    result = Vector(span.dtype, max(span.count, count_dtype_lanes(span.dtype)))
    indices = list(range(result.count))
    return define_lowering(result, (span,), lambda c, b, p: c.get_value_type(result)(indices))


@intrinsic
def splat(_: Any, span: Any, value: Any) -> Any:
    """`value` in every lane of the span's element type."""
    result = span.element
    return define_lowering(
        result, (span, value), lambda c, b, p, x: emit_broadcast(c, b, x, value, result)
    )


@intrinsic
def select(_: Any, mask: Any, x: Any, y: Any) -> Any:
    value_type = get_broadcast_type(x, y)
    assert value_type is not None
    result = Vector(value_type.dtype, max(mask.count, value_type.count))
    targets = (Vector(types.boolean, result.count), result, result)

    def emit_code(context: Any, builder: Any, *values: Any) -> Any:
        operands = zip(values, (mask, x, y), targets, strict=True)
        return builder.select(*[emit_broadcast(context, builder, *operand) for operand in operands])

    return define_lowering(result, (mask, x, y), emit_code)


def _emit_add(builder: Any, x: Any, y: Any) -> Any:
    return builder.fadd(x, y, flags=FLOAT_FLAGS)


def _emit_minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


def _emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _define_lanewise(combine: _Combiner) -> Any:
    @intrinsic
    def combine_lanewise(_: Any, x: Any, y: Any) -> Any:
        result = get_broadcast_type(x, y)
        assert result is not None

        def emit_code(context: Any, builder: Any, left: Any, right: Any) -> Any:
            left = emit_broadcast(context, builder, left, x, result)
            return combine(builder, left, emit_broadcast(context, builder, right, y, result))

        return define_lowering(result, (x, y), emit_code)

    return combine_lanewise


def _define_unrolled_reduction(combine: _Combiner) -> Any:
    def emit_code(context: Any, builder: Any, value: Any) -> Any:
        first, second, third, fourth = emit_split(builder, value, UNROLL)
        return combine(builder, combine(builder, first, second), combine(builder, third, fourth))

    @intrinsic
    def reduce_unrolled(_: Any, x: Any) -> Any:
        return define_lowering(Vector(x.dtype, x.count // UNROLL), (x,), emit_code)

    return reduce_unrolled


def _define_horizontal_reduction(combine: _Combiner) -> Any:
    @intrinsic
    def reduce_horizontally(_: Any, x: Any) -> Any:
        def emit_code(context: Any, builder: Any, value: Any) -> Any:
            for bit in reversed(range(count_dtype_lanes(x.dtype).bit_length() - 1)):
                swapped = emit_shuffle(builder, value, [k ^ (1 << bit) for k in range(x.count)])
                value = combine(builder, value, swapped)
            return value

        return define_lowering(x, (x,), emit_code)

    return reduce_horizontally


# Each returns its second argument if either is NaN.
minimum = _define_lanewise(_emit_minimum)
maximum = _define_lanewise(_emit_maximum)
# These combine the four vectors of a vector4, lane by lane.
reduce_unrolled_sum = _define_unrolled_reduction(_emit_add)
reduce_unrolled_min = _define_unrolled_reduction(_emit_minimum)
reduce_unrolled_max = _define_unrolled_reduction(_emit_maximum)
# These combine the lanes of each vector, and return the result in every lane.
horizontal_sum = _define_horizontal_reduction(_emit_add)
horizontal_min = _define_horizontal_reduction(_emit_minimum)
horizontal_max = _define_horizontal_reduction(_emit_maximum)


@intrinsic
def reduce_unrolled_dot(_: Any, x: Any, y: Any, initial: Any) -> Any:
    """`initial + reduce_unrolled_sum(x * y)`, in four fused multiply-adds."""

    def emit_code(context: Any, builder: Any, left: Any, right: Any, total: Any) -> Any:
        factors = emit_split(builder, left, UNROLL), emit_split(builder, right, UNROLL)
        for pair in zip(*factors, strict=True):
            total = _emit_add(builder, builder.fmul(*pair, flags=FLOAT_FLAGS), total)
        return total

    return define_lowering(initial, (x, y, initial), emit_code)


@intrinsic
def extract_lane(_: Any, x: Any, index: Any) -> Any:
    return define_lowering(x.dtype, (x, index), lambda c, b, value, k: b.extract_element(value, k))


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.count)
    return define_lowering(
        types.boolean, (mask,), lambda c, b, m: cgutils.is_not_null(b, b.bitcast(m, bits))
    )


@intrinsic
def split_vector4(_: Any, x: Any) -> Any:
    result = types.UniTuple(Vector(x.dtype, x.count // UNROLL), UNROLL)
    return define_lowering(
        result, (x,), lambda c, b, value: c.make_tuple(b, result, emit_split(b, value, UNROLL))
    )
