"""Flattens a primitive's call to the arguments that autograd and the dispatcher accept.

The encoded form is stored in exported programs, so every later version must decode it.
"""

from functools import lru_cache
from typing import Any, NamedTuple, get_args

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import PRIMITIVES, Array, Arrays, Primitive
from sinkspec.backends.engines import select_engine

# PyTorch would take an empty list for a list of tensors.
_NO_OPTIONS = [0.0]


class PrimitiveCall(NamedTuple):
    """Everything about a call except its tensors."""

    xp: Ops
    primitive: Primitive
    options: Any
    engine: Engine


def encode_options(options: Any) -> list[float]:
    """`None` becomes 0."""
    return [0.0 if value is None else float(value) for value in options] or _NO_OPTIONS


def decode_call(
    xp: Ops, name: str, encoded_options: list[float], is_fused: bool, inputs: Arrays
) -> PrimitiveCall:
    """The inverse of `encode_options`. The engine suits the device that `inputs` are on now."""
    is_given = tuple([x is not None for x in inputs])
    primitive, options = _decode_options(name, tuple(map(float, encoded_options)), is_given)
    engine = select_engine(xp, "fused" if is_fused else "native", inputs[0])
    return PrimitiveCall(xp, primitive, options, engine)


@lru_cache(maxsize=256)
def _decode_options(
    name: str, numbers: tuple[float, ...], is_given: tuple[bool, ...]
) -> tuple[Primitive, Any]:
    if name not in PRIMITIVES:
        raise _build_version_error(f"the primitive {name!r}")
    primitive = PRIMITIVES[name]
    input_names, annotations = primitive.input_type._fields, primitive.options_type.__annotations__
    if len(numbers) > len(annotations) and list(numbers) != _NO_OPTIONS:
        unknown_values = list(numbers[len(annotations) :])
        raise _build_version_error(f"options of {name!r} with the values {unknown_values}")
    if len(is_given) > len(input_names):
        raise _build_version_error(f"{len(is_given)} inputs of {name!r}")

    values, is_input_given = {}, dict(zip(input_names, is_given, strict=False))
    # An option that was added after the program was exported keeps its default.
    for (option, annotation), number in zip(annotations.items(), numbers, strict=False):
        types = get_args(annotation) or (annotation,)
        if option in input_names:  # an input of the same name replaces it
            is_none = is_input_given.get(option, False)
        else:
            is_none = type(None) in types and number == 0
        values[option] = None if is_none else types[0](number)
    return primitive, primitive.options_type(**values)


def _build_version_error(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"this program uses {feature}, which this version of sinkspec does not know; "
        "upgrade sinkspec to the version that exported the program"
    )


def pad_with_none(values: Arrays, count: int) -> Arrays:
    """Exactly `count` values. The dispatcher omits trailing arguments that equal their default."""
    return [*values, *[None] * count][:count]


def save_call(ctx: Any, call: PrimitiveCall, inputs: Arrays, outputs: Arrays) -> None:
    """Records in autograd's `ctx` what `pull_back_saved_call` needs."""
    ctx.call, ctx.input_count, ctx.precomputed_gradients = call, len(inputs), None
    ctx.set_materialize_grads(False)  # so that unused outputs cost nothing
    ctx.mark_non_differentiable(*call.primitive.select_constant(outputs))
    ctx.save_for_backward(*inputs, *call.primitive.select_saved(outputs))


def split_saved_tensors(ctx: Any, saved: Arrays) -> tuple[Arrays, Arrays]:
    """The inputs and the outputs."""
    return saved[: ctx.input_count], saved[ctx.input_count :]


def pull_back_saved_call(ctx: Any, saved: Arrays, cotangents: Arrays) -> Arrays:
    xp, primitive, options, engine = ctx.call
    cotangents = primitive.select_differentiable(cotangents)
    if all(cotangent is None for cotangent in cotangents):
        return [None] * ctx.input_count
    inputs, outputs = split_saved_tensors(ctx, saved)
    precomputed = ctx.precomputed_gradients
    return xp.pull_back(primitive, inputs, outputs, cotangents, options, engine, precomputed)


def move_mapped_axes(batch_size: int, axes: Any, inputs: Arrays) -> list[Array]:
    """The inputs of a `vmap`, whose axis becomes one more batch axis of the primitive."""
    return [
        x if x is None else x.expand(batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(inputs, axes, strict=False)
    ]
