"""Numba types for SIMD vectors and pointers, and their operators.

Numba's own vectoriser needs `fastmath`, which assumes that no value is NaN or infinite, and cannot
keep values in registers across loops. These types lower to LLVM's portable vectors instead.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

from sinkspec.backends.kernels.cpu.runtime.codegen import (
    build_constant,
    emit_call,
    emit_shuffle,
    get_intrinsic_suffix,
)

VECTOR_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
CACHE_LINE_BYTES = 64
# `contract` allows fused multiply-adds, and is the only deviation from IEEE arithmetic.
FLOAT_FLAGS = ("contract",)


class Vector(types.Type):
    """`count` floats or booleans. One that is wider than a register occupies several."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


class Span(types.Type):
    """A pointer to elements of `count` scalars each. A null one is false."""

    def __init__(self, dtype: Any, count: int = 1) -> None:
        self.dtype, self.count = dtype, count
        self.element = dtype if count == 1 else Vector(dtype, count)
        super().__init__(f"Span({dtype}, {count})")


def count_dtype_lanes(dtype: Any) -> int:
    return 8 * VECTOR_BYTES // dtype.bitwidth


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


@register_model(Span)
class _SpanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, span: Span) -> None:
        super().__init__(manager, span, manager.lookup(span.element).get_value_type().as_pointer())


def emit_broadcast(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Repeats a scalar, or a narrower vector, of type `source` to fill the type `target`."""
    if not isinstance(source, Vector):
        scalar = context.cast(builder, value, source, target.dtype)
        one_lane = ir.Constant(ir.VectorType(scalar.type, 1), None)
        value = builder.insert_element(one_lane, scalar, cgutils.int32_t(0))
    return emit_shuffle(builder, value, [k % value.type.count for k in range(target.count)])


def get_broadcast_type(*operand_types: Any) -> Vector | None:
    """The widest vector type among the operands, or `None` if this is no vector operation."""
    if not all(isinstance(x, Vector | types.Number | types.Boolean) for x in operand_types):
        return None
    vector_types = [x for x in operand_types if isinstance(x, Vector)]
    return max(vector_types, key=lambda vector: vector.count, default=None)


def _define_binary(operators: Any, emit_code: Callable[..., Any], is_mask: bool = False) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        vector = get_broadcast_type(left, right)
        return Vector(types.boolean, vector.count) if vector and is_mask else vector

    def lower_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = get_broadcast_type(*signature.args)
        assert vector is not None
        operands = zip(values, signature.args, strict=True)
        return emit_code(builder, *[emit_broadcast(context, builder, *x, vector) for x in operands])

    for function in operators:
        type_callable(function)(lambda context: infer_type)
        for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *pair)(lower_operator)


def _define_unary(function: Any, emit_code: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda x: x if isinstance(x, Vector) else None)
    lower_builtin(function, Vector)(lambda context, builder, _, values: emit_code(builder, *values))


_define_binary((operator.add, operator.iadd), lambda b, x, y: b.fadd(x, y, flags=FLOAT_FLAGS))
_define_binary((operator.sub, operator.isub), lambda b, x, y: b.fsub(x, y, flags=FLOAT_FLAGS))
_define_binary((operator.mul, operator.imul), lambda b, x, y: b.fmul(x, y, flags=FLOAT_FLAGS))
_define_binary((operator.truediv, operator.itruediv), lambda b, x, y: b.fdiv(x, y))
_define_binary((operator.and_, operator.iand), lambda b, x, y: b.and_(x, y))
_define_binary((operator.or_, operator.ior), lambda b, x, y: b.or_(x, y))
_define_binary((operator.lt,), lambda b, x, y: b.fcmp_ordered("<", x, y), is_mask=True)
_define_binary((operator.le,), lambda b, x, y: b.fcmp_ordered("<=", x, y), is_mask=True)
_define_binary((operator.gt,), lambda b, x, y: b.fcmp_ordered(">", x, y), is_mask=True)
_define_binary((operator.ge,), lambda b, x, y: b.fcmp_ordered(">=", x, y), is_mask=True)
_define_unary(operator.neg, lambda b, x: b.fneg(x))
_define_unary(operator.invert, lambda b, x: b.xor(x, build_constant(x.type, 1)))
_define_unary(
    abs, lambda b, x: emit_call(b, f"llvm.fabs.{get_intrinsic_suffix(x.type)}", x.type, x)
)


def _is_indexing(span: Any, index: Any) -> bool:
    return isinstance(span, Span) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda _: lambda span, i: span if _is_indexing(span, i) else None)
type_callable(operator.getitem)(
    lambda _: lambda span, i: span.element if _is_indexing(span, i) else None
)
type_callable(operator.setitem)(
    lambda _: lambda span, i, x: types.none if _is_indexing(span, i) else None
)
type_callable(bool)(lambda _: lambda span: types.boolean if isinstance(span, Span) else None)


@lower_builtin(operator.add, Span, types.Integer)
def _lower_offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]], inbounds=True)


@lower_builtin(operator.getitem, Span, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_lower_offset(context, builder, signature, values), align=1)


@lower_builtin(operator.setitem, Span, types.Integer, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (span, _, value_type), (_, _, value) = signature.args, values
    if span.count == 1:
        value = context.cast(builder, value, value_type, span.dtype)
    else:
        value = emit_broadcast(context, builder, value, value_type, span.element)
    builder.store(value, _lower_offset(context, builder, signature, values), align=1)
    return context.get_dummy_value()


@lower_builtin(bool, Span)
def _lower_bool(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@unbox(Span)
def _unbox_span(span: Span, array: Any, c: Any) -> NativeValue:
    builder, byte_pointer = c.builder, cgutils.voidptr_t
    address = cgutils.alloca_once_value(builder, byte_pointer(None))
    is_int = builder.icmp_unsigned(
        "==", c.pyapi.get_type(array), c.pyapi.get_c_object("PyLong_Type")
    )
    with builder.if_then(is_int):
        builder.store(c.pyapi.long_as_voidptr(array), address)
    is_none = builder.icmp_unsigned("==", array, c.pyapi.borrow_none())
    with builder.if_then(builder.not_(builder.or_(is_int, is_none))):
        view = builder.bitcast(c.pyapi.alloca_buffer(), byte_pointer.as_pointer())
        # A simple request fails unless the array is contiguous. The caller's arguments keep the
        # memory alive, so the view is released at once.
        error = emit_call(
            builder, "PyObject_GetBuffer", cgutils.int32_t, array, view, cgutils.int32_t(0)
        )
        with cgutils.if_likely(builder, cgutils.is_null(builder, error)):
            builder.store(builder.load(view), address)
            emit_call(builder, "PyBuffer_Release", ir.VoidType(), view)
    pointer = builder.bitcast(builder.load(address), c.context.get_value_type(span))
    return NativeValue(pointer, is_error=cgutils.is_not_null(builder, c.pyapi.err_occurred()))
