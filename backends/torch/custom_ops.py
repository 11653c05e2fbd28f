"""The operators through which primitives appear in compiled and exported graphs."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sinkspec.backends.algorithms.autodiff import Autodiff
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import PRIMITIVES, Array, Arrays, Primitive, Record
from sinkspec.backends.torch.flattening import (
    decode_call,
    encode_options,
    move_mapped_axes,
    pad_with_none,
    pull_back_saved_call,
    save_call,
)
from sinkspec.backends.torch.ops import DTYPES

MAX_INPUT_COUNT = 10
_TENSOR_ARGUMENTS = ", ".join(f"Tensor? x{k}=None" for k in range(MAX_INPUT_COUNT))
_SCHEMA = f"(str name, float[] options, bool host, int count, {_TENSOR_ARGUMENTS}) -> Tensor[]"
# A solve reads its progress back from the device.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def define_primitive_op(xp: Ops) -> Any:
    """Registers `sinkspec::primitive`. Exported programs store its schema; `host` means fused."""

    @torch.library.custom_op(
        "sinkspec::primitive",
        mutates_args=(),
        schema=_SCHEMA,
        tags=_TAGS,
    )
    def run_primitive(
        name: str, options: list[float], is_fused: bool, count: int, *tensors: Array
    ) -> Arrays:
        inputs = pad_with_none(tensors, count)
        call = decode_call(xp, name, options, is_fused, inputs)
        outputs = Autodiff.evaluate(xp, call.primitive, inputs, call.options, call.engine)
        return [y.contiguous() for y in outputs]

    @run_primitive.register_fake
    def build_fake_outputs(
        name: str, options: list[float], is_fused: bool, count: int, *tensors: Array
    ) -> Arrays:
        inputs = pad_with_none(tensors, count)
        call = decode_call(xp, name, options, is_fused, inputs)
        specs = call.primitive.get_output_specs(inputs, xp.get_dtype(inputs[0]), call.options)
        return [inputs[0].new_empty(spec.shape, dtype=DTYPES[spec.dtype]) for spec in specs]

    @run_primitive.register_vmap
    def run_mapped(
        info: Any, axes: Any, name: str, options: Any, is_fused: bool, count: int, *tensors: Array
    ) -> Any:
        _name, _options, _is_fused, _count, *tensor_axes = axes
        inputs = move_mapped_axes(info.batch_size, tensor_axes, tensors)
        outputs = run_primitive(name, options, is_fused, count, *inputs)
        return outputs, [0] * len(outputs)

    def save_context(ctx: Any, inputs: Any, output: Arrays) -> None:
        name, options, is_fused, count, *tensors = inputs
        inputs = pad_with_none(tensors, count)
        save_call(ctx, decode_call(xp, name, options, is_fused, inputs), inputs, output)

    def compute_gradients(ctx: Any, cotangents: Arrays) -> Any:
        gradients = [
            None,
            None,
            None,
            None,
            *pull_back_saved_call(ctx, ctx.saved_tensors, cotangents),
        ]
        return tuple(pad_with_none(gradients, len(ctx.needs_input_grad)))

    run_primitive.register_autograd(compute_gradients, setup_context=save_context)
    return run_primitive


def define_dynamic_variants(xp: Ops) -> dict[str, Primitive]:
    """By name, a variant of each primitive whose `dynamic_option` is symbolic while compiling.

    Options are constants of a graph, so the variant takes that value as an input that repeats it
    and has no gradient. Its pullback restores the option, since the gradient kernels need it.
    """

    def list_gradient_names(primitive: Primitive, inputs: Arrays) -> list[str]:
        pairs = zip(primitive.input_type._fields, inputs, strict=True)
        return [name for name, x in pairs if x is not None and name != primitive.dynamic_option]

    @torch.library.custom_op(
        "sinkspec::fused_pullback",
        mutates_args=(),
        schema="(str name, float[] options, Tensor?[] inputs, Tensor?[] outputs, "
        "Tensor?[] cotangents) -> Tensor[]",
        tags=_TAGS,
    )
    def run_fused_pullback(
        name: str,
        encoded_options: list[float],
        tensors: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
    ) -> Arrays:
        _, primitive, options, engine = decode_call(xp, name, encoded_options, True, tensors)
        inputs, option = primitive.input_type(*tensors), str(primitive.dynamic_option)
        options = options._replace(**{option: float(getattr(inputs, option).flatten()[:1].sum())})
        inputs = inputs._replace(**{option: None})
        gradients = primitive.run_pullback(xp, inputs, outputs, cotangents, options, engine)
        pairs = [
            (getattr(inputs, k), getattr(gradients, k))
            for k in list_gradient_names(primitive, inputs)
        ]
        return [x.new_zeros(x.shape) if bar is None else bar.contiguous() for x, bar in pairs]

    @run_fused_pullback.register_fake
    def build_fake_gradients(name: str, options: Any, tensors: Arrays, *_: Arrays) -> Arrays:
        inputs = PRIMITIVES[name].input_type(*tensors)
        like = [getattr(inputs, k) for k in list_gradient_names(PRIMITIVES[name], inputs)]
        return [x.new_empty(x.shape) for x in like]

    def pull_back_variant(
        primitive: Primitive,
        xp: Ops,
        inputs: Record,
        outputs: Record,
        cotangents: Record,
        options: Any,
        engine: Engine,
    ) -> Record:
        if not engine.is_fused:
            return primitive.pullback(xp, inputs, outputs, cotangents, options, engine)
        tensors = map(list, (inputs, outputs, cotangents))
        gradients = run_fused_pullback(primitive.name, encode_options(options), *tensors)
        names = list_gradient_names(primitive, inputs)
        return primitive.input_type(**dict(zip(names, gradients, strict=True)))

    return {
        primitive.name: replace(
            primitive,
            name=f"{primitive.name}_with_dynamic_{primitive.dynamic_option}",
            variant_of=primitive,
            pullback=partial(pull_back_variant, primitive),
        )
        for primitive in list(PRIMITIVES.values())
        if primitive.dynamic_option
    }
