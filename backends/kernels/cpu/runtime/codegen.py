"""Helpers for emitting LLVM IR."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# (context, builder, *values) -> the value of the result
Emitter = Callable[..., Any]


def define_lowering(result_type: Any, argument_types: tuple[Any, ...], emit_code: Emitter) -> Any:
    """The signature and the code generator that a Numba intrinsic returns."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = emit_code(context, builder, *values)
        return context.get_dummy_value() if result_type == types.none else value

    return result_type(*map(types.unliteral, argument_types)), generate_code


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def build_constant(vector_type: Any, value: Any) -> Any:
    return ir.Constant(vector_type, [value] * vector_type.count)


def get_intrinsic_suffix(vector_type: Any) -> str:
    """How the name of an LLVM intrinsic spells a vector type."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def emit_shuffle(builder: Any, left: Any, indices: Any, right: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(cgutils.int32_t, len(indices)), list(indices))
    return builder.shuffle_vector(left, left if right is None else right, mask)


def emit_split(builder: Any, vector: Any, part_count: int) -> list[Any]:
    size = vector.type.count // part_count
    return [
        emit_shuffle(builder, vector, range(k * size, (k + 1) * size)) for k in range(part_count)
    ]


def emit_concatenation(builder: Any, vectors: list[Any]) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    left = emit_concatenation(builder, vectors[:middle])
    right = emit_concatenation(builder, vectors[middle:])
    return emit_shuffle(builder, left, range(2 * left.type.count), right)


@intrinsic
def mark_noinline(_: Any) -> Any:
    """Prevents LLVM from inlining the function that calls this."""
    return define_lowering(types.none, (), lambda c, b: b.function.attributes.add("noinline"))
