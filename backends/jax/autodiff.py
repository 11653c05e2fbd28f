"""Makes primitives work with JAX's derivatives.

`custom_vjp` rejects forward mode. JAX gets reverse mode from `custom_jvp` by transposing its
operations, which it cannot do for a kernel. So the tangent map is one JAX primitive: evaluated, it
runs JAX's own operations; transposed, it runs the kernels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive
from sinkspec.backends.jax import compat


class JaxAutodiff(Ops):
    def detach(self, x: Array) -> Array:
        return lax.stop_gradient(x)

    def tracks(self, arrays: Arrays) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def apply(self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine) -> Arrays:
        return _apply_primitive(_PrimitiveCall(self, primitive, options, engine), *inputs)

    def evaluate_natively(self, primitive: Primitive, inputs: Arrays, options: Any) -> Arrays:
        if (name := primitive.dynamic_option) is None:
            return primitive.run_native(self, inputs, options)
        static_options = options._replace(**{name: None})
        return _run_compiled(self, primitive, static_options, getattr(options, name), *inputs)

    def solve_iteratively(
        self, matvec: Callable[[Array], Array], solver: Callable[[Array], Array], rhs: Array
    ) -> Array:
        return lax.custom_linear_solve(matvec, rhs, lambda _, x: solver(x), symmetric=True)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_compiled(xp: Ops, primitive: Any, options: Any, value: Array, *inputs: Array) -> Arrays:
    return primitive.run_native(xp, inputs, options._replace(**{primitive.dynamic_option: value}))


class _PrimitiveCall(NamedTuple):
    xp: Ops
    primitive: Primitive
    options: Any
    engine: Engine


class _TangentMapArguments(NamedTuple):
    inputs: Arrays
    outputs: Arrays
    tangents: Arrays
    """Of the inputs; `None` for a zero tangent."""


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply_primitive(call: _PrimitiveCall, *inputs: Array) -> Arrays:
    return list(call.xp.evaluate(call.primitive, inputs, call.options, call.engine))


@partial(_apply_primitive.defjvp, symbolic_zeros=True)
def _compute_jvp(call: _PrimitiveCall, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    xp, primitive, options, engine = call
    tangents = [None if isinstance(x, SymbolicZero) else x for x in tangents]
    if engine.is_fused and primitive.value_and_gradients:
        one_pass_call = call._replace(primitive=primitive.value_and_gradients)
        value, *gradients = _apply_primitive(one_pass_call, *inputs)
        pairs = zip(gradients, tangents, strict=True)
        return [value], [sum((x * y).sum(-1) for x, y in pairs if y is not None)]
    outputs = _apply_primitive(call, *inputs)
    if primitive.specialize_options:
        options = primitive.specialize_options(options, primitive.input_type(*tangents))
        call = call._replace(options=options)
    arguments = _TangentMapArguments(list(inputs), outputs, tangents)
    if engine.find_kernel(primitive, inputs, options) and xp.get_kernel_target(inputs[0]) == "cpu":
        leaves, tree = jax.tree.flatten(arguments)
        output_tangents = _bind_tangent_map(*leaves, call=call, tree=tree)
    else:
        output_tangents = _push_forward(call, arguments)
    constants = primitive.select_constant(outputs)
    zeros = [SymbolicZero(jax.typeof(y).to_tangent_aval()) for y in constants]
    return outputs, [*output_tangents, *zeros]


def _run_differentiable_native(call: _PrimitiveCall, *inputs: Array) -> Arrays:
    """JAX differentiates a loop without unrolling it, so this compiles faster than the pullback."""
    xp, primitive, options, _ = call
    assert primitive.differentiable_native is not None
    outputs = primitive.differentiable_native(xp, primitive.input_type(*inputs), options)
    return list(primitive.select_differentiable(outputs))


@partial(jax.jit, static_argnums=0)
def _push_forward(call: _PrimitiveCall, arguments: _TangentMapArguments) -> Arrays:
    inputs, outputs, tangents = arguments
    indices = [k for k, tangent in enumerate(tangents) if tangent is not None]

    def run_perturbed(perturbed: dict[int, Array]) -> Arrays:
        return _run_differentiable_native(
            call, *[perturbed.get(k, x) for k, x in enumerate(inputs)]
        )

    def pull_back_perturbed(cotangents: Arrays) -> Arrays:
        gradients = _pull_back_natively(call, inputs, outputs, cotangents)
        return [gradients[k] for k in indices]

    if call.primitive.differentiable_native:
        primals, directions = ({k: x[k] for k in indices} for x in (inputs, tangents))
        return jax.jvp(run_perturbed, (primals,), (directions,))[1]
    like = list(call.primitive.select_differentiable(outputs))
    return jax.linear_transpose(pull_back_perturbed, like)([tangents[k] for k in indices])[0]


def _fill_with_zeros(arrays: Arrays, gradients: Arrays) -> Arrays:
    return [
        jnp.zeros_like(x) if bar is None and x is not None else bar
        for x, bar in zip(arrays, gradients, strict=True)
    ]


def _pull_back_natively(
    call: _PrimitiveCall, inputs: Arrays, outputs: Arrays, cotangents: Arrays
) -> Arrays:
    xp, primitive, options, _ = call
    if primitive.differentiable_native:
        values, pullback = jax.vjp(partial(_run_differentiable_native, call), *inputs)
        return list(pullback(_fill_with_zeros(values, cotangents)))
    gradients = primitive.run_pullback(xp, inputs, outputs, cotangents, options, NO_KERNELS)
    return _fill_with_zeros(inputs, gradients)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pull_back_with_kernels(
    call: _PrimitiveCall, inputs: Arrays, outputs: Arrays, cotangents: Arrays
) -> Arrays:
    xp, primitive, options, engine = call
    records = primitive.input_type(*inputs), primitive.build_cotangents(cotangents)
    if primitive.has_gradient_kernel and not primitive.has_gradient_kernel(
        *records, options, engine
    ):
        return _pull_back_natively(call, inputs, outputs, cotangents)
    gradients = primitive.run_pullback(xp, inputs, outputs, cotangents, options, engine)
    return _fill_with_zeros(inputs, gradients)


@_pull_back_with_kernels.defjvp
def _differentiate_pullback(call: _PrimitiveCall, arguments: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_pull_back_natively, call), arguments, tangents)


# The tangent map's arguments are the leaves of a `_TangentMapArguments`, whose structure is `tree`.


def _evaluate_tangent_map(*leaves: Array, call: _PrimitiveCall, tree: Any) -> Arrays:
    return _push_forward(call, tree.unflatten(leaves))


def _infer_tangent_types(*leaf_types: Any, call: _PrimitiveCall, tree: Any) -> Any:
    return call.primitive.select_differentiable(tree.unflatten(leaf_types).outputs)


def _transpose_tangent_map(
    cotangents: Arrays, *leaves: Array, call: _PrimitiveCall, tree: Any
) -> Arrays:
    if all(bar is None for bar in cotangents):
        return [None] * len(leaves)
    inputs, outputs, tangents = tree.unflatten(leaves)
    pairs = zip(tangents, _pull_back_with_kernels(call, inputs, outputs, cotangents), strict=True)
    gradients = [bar for tangent, bar in pairs if tangent is not None]
    return [None] * (len(leaves) - len(gradients)) + gradients  # the tangents are the last leaves


_bind_tangent_map = compat.define_linear_primitive(
    "sinkspec_tangent_map", _evaluate_tangent_map, _infer_tangent_types, _transpose_tangent_map
)
