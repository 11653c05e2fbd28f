"""Makes primitives work with autograd, `torch.func`, `torch.compile` and `torch.export`.

No one mechanism serves all four. An `autograd.Function` has forward mode but is inlined by export,
which loses its backward. A custom operator survives export, but its forward mode is silently zero.
"""

from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import (
    NO_OPTIONS,
    Array,
    Arrays,
    NoOptions,
    OutputSpec,
    Primitive,
)
from sinkspec.backends.torch import compat, custom_ops
from sinkspec.backends.torch.flattening import (
    PrimitiveCall,
    decode_call,
    encode_options,
    move_mapped_axes,
    pad_with_none,
    pull_back_saved_call,
    save_call,
    split_saved_tensors,
)
from sinkspec.backends.torch.kernel_launch import TorchKernelOps


class _Factors(NamedTuple):
    x: Array
    y: Array


class _Product(NamedTuple):
    product: Array


def _pull_back_product(
    xp: Ops, inputs: _Factors, outputs: _Product, cotangents: _Product, options: Any, engine: Engine
) -> _Factors:
    bar = cotangents.product
    return _Factors(xp.matmul(bar, inputs.y.mT), xp.matmul(inputs.x.mT, bar))


# Under autocast, PyTorch's own backward of a matrix product would run in half precision.
_FULL_PRECISION_PRODUCT = Primitive(
    "product",
    _Factors,
    _Product,
    NoOptions,
    lambda shapes, dtype, _: [OutputSpec((*shapes.x[:-1], shapes.y[-1]), dtype)],
    native=lambda xp, inputs, _: _Product(TorchKernelOps.matmul(xp, inputs.x, inputs.y)),
    pullback=_pull_back_product,
    differentiable_count=1,
)


class TorchOps(TorchKernelOps):
    def matmul(self, x: Array, y: Array) -> Array:
        if x.is_meta or not torch.is_autocast_enabled(x.device.type) or not self.tracks([x, y]):
            return super().matmul(x, y)
        batch_shape = self.broadcast_shapes([tuple(z.shape[:-2]) for z in (x, y)])
        factors = _Factors(*[z.expand(*batch_shape, -1, -1) if batch_shape else z for z in (x, y)])
        return _FULL_PRECISION_PRODUCT.apply(self, factors, NO_OPTIONS, NO_KERNELS).product

    def solve(self, matrix: Array, rhs: Array) -> Array:
        # PyTorch's derivatives of a solve multiply matrices, which TF32 and autocast would round.
        has_autocast = matrix.is_cpu or matrix.is_cuda
        is_autocast = has_autocast and torch.is_autocast_enabled(matrix.device.type)
        if (is_autocast or self.rounds_products(matrix)) and self.tracks([matrix, rhs]):
            return super().solve(matrix.double(), rhs.double()).to(matrix.dtype)
        return super().solve(matrix, rhs)

    def get_concrete_value(self, x: Array) -> Any:
        if torch.compiler.is_compiling():
            return None
        if compat.is_transform_active():
            return compat.read_transformed_tensor(x)
        is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        return x.numpy(force=True) if compat.is_plain_tensor(x) and not is_capturing else None

    def detach(self, x: Array) -> Array:
        return x.detach()

    def tracks(self, arrays: Arrays) -> bool:
        tensors = [x for x in arrays if x is not None]
        if compat.is_transform_active():
            return True
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return True
        return not torch.compiler.is_compiling() and not all(map(compat.is_plain_tensor, tensors))

    def evaluate(
        self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine
    ) -> Arrays:
        if torch.compiler.is_compiling() or not compat.is_plain_tensor(inputs[0]):
            return _call_primitive_op(primitive, inputs, options, engine)
        return super().evaluate(primitive, inputs, options, engine)

    def apply(self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine) -> Arrays:
        if is_compiling := torch.compiler.is_compiling():
            primitive, inputs, options = _lift_symbolic_option(primitive, inputs, options)
        if compat.is_transform_active():
            encoded_options = encode_options(options)
            return _apply_transformed(primitive.name, encoded_options, engine.is_fused, *inputs)
        if is_compiling or not compat.is_plain_tensor(inputs[0]):
            return _call_primitive_op(primitive, inputs, options, engine)
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
            return _EagerFunction.apply(PrimitiveCall(self, primitive, options, engine), *inputs)
        return super().evaluate(primitive, inputs, options, engine)


OPS = TorchOps()
_primitive_op = custom_ops.define_primitive_op(OPS)
_DYNAMIC_VARIANTS = custom_ops.define_dynamic_variants(OPS)


def _call_primitive_op(
    primitive: Primitive, inputs: Arrays, options: Any, engine: Engine
) -> Arrays:
    tensors = pad_with_none(inputs, custom_ops.MAX_INPUT_COUNT)
    return _primitive_op(
        primitive.name, encode_options(options), engine.is_fused, len(inputs), *tensors
    )


def _lift_symbolic_option(primitive: Primitive, inputs: Any, options: Any) -> Any:
    """Moves a symbolic option to the inputs, so that a new value does not recompile the graph."""
    if (name := primitive.dynamic_option) is None:
        return primitive, inputs, options
    value = getattr(options, name)
    if value is None or torch.fx.experimental.symbolic_shapes.has_static_value(value):
        return primitive, inputs, options
    array = inputs[0].new_ones(inputs[0].shape[:-2]) * value
    variant = _DYNAMIC_VARIANTS[primitive.name]
    return variant, inputs._replace(**{name: array}), options._replace(**{name: None})


class _EagerFunction(torch.autograd.Function):
    """Takes `ctx` in `forward`, which `torch.func` rejects but is much faster to call."""

    @staticmethod
    def forward(ctx: Any, call: PrimitiveCall, *inputs: Array) -> Any:
        xp, primitive, options, engine = call
        outputs, precomputed = xp.evaluate_for_backward(primitive, inputs, options, engine)
        save_call(ctx, call, inputs, outputs)
        ctx.precomputed_gradients = precomputed
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Any:
        return None, *pull_back_saved_call(ctx, ctx.saved_tensors, cotangents)


class _OpaqueCall:
    """Hides a `PrimitiveCall` from `torch.func`, which would flatten it as a tree of inputs."""

    def __init__(self, call: PrimitiveCall) -> None:
        self.call = call


class _TransformedFunction(torch.autograd.Function):
    @staticmethod
    def forward(opaque: _OpaqueCall, *inputs: Array) -> Any:
        xp, primitive, options, engine = opaque.call
        return tuple(xp.evaluate(primitive, inputs, options, engine))

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, outputs: Arrays) -> None:
        opaque, *inputs = arguments
        save_call(ctx, opaque.call, inputs, outputs)
        ctx.save_for_forward(*inputs, *outputs)

    backward = staticmethod(_EagerFunction.backward)

    @staticmethod
    def jvp(ctx: Any, _call_tangent: None, *tangents: Array) -> Any:
        """Transposes the pullback, by differentiating its inner product with the tangents."""
        with compat.enable_forward_mode():
            # The level is explicit, since a compiled graph enters it without telling `forward_ad`.
            saved = [
                x if x is None else forward_ad.unpack_dual(x, level=0).primal
                for x in ctx.saved_tensors
            ]
            _, outputs = split_saved_tensors(ctx, saved)

            def compute_inner_product(*cotangents: Array) -> Array:
                pairs = zip(pull_back_saved_call(ctx, saved, cotangents), tangents, strict=True)
                terms = [(x * y).sum() for x, y in pairs if x is not None and y is not None]
                return sum(terms, 0 * cotangents[0].sum())

            zeros = [torch.zeros_like(y) for y in ctx.call.primitive.select_differentiable(outputs)]
            output_tangents = torch.func.grad(compute_inner_product, tuple(range(len(zeros))))(
                *zeros
            )
        return tuple(pad_with_none(output_tangents, len(outputs)))

    @staticmethod
    def vmap(info: Any, axes: Any, opaque: _OpaqueCall, *inputs: Array) -> Any:
        _call_axis, *input_axes = axes
        batched_inputs = move_mapped_axes(info.batch_size, input_axes, inputs)
        outputs = _TransformedFunction.apply(opaque, *batched_inputs)
        return outputs, (0,) * len(outputs)


@torch.compiler.allow_in_graph
def _apply_transformed(name: str, options: list[float], is_fused: bool, *inputs: Array) -> Arrays:
    call = decode_call(OPS, name, options, is_fused, inputs)
    return _TransformedFunction.apply(_OpaqueCall(call), *inputs)
