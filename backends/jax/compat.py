"""Every use of a JAX API that is private or experimental, and so may change between releases."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def get_concrete_value(x: Any) -> Any:
    """The array behind a tracer of eager `grad`; `None` under `jit` or `vmap`."""
    return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x


def is_x64_enabled_globally() -> bool:
    """The value that `jax.config.update` sets, even inside a `jax.enable_x64` context."""
    return jax.enable_x64.get_global()


def call_with_buffers(function: Callable[..., None], output_types: Any, *inputs: Any) -> Any:
    """Calls `function(context, outputs, *inputs)` on XLA's own CPU buffers, with no copy."""
    return buffer_callback(function, output_types, vmap_method="broadcast_all")(*inputs)


def define_linear_primitive(
    name: str,
    evaluate: Callable[..., Any],
    infer_types: Callable[..., Any],
    transpose: Callable[..., Any],
) -> Callable[..., Any]:
    """Defines a primitive with its own transpose, and returns the function that binds it.

    It has several outputs, and a mapped axis becomes one more leading axis of all its arrays.
    `transpose(cotangents, *arguments, **parameters)` receives `None` for a zero cotangent, and
    returns a cotangent or `None` for each argument.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(infer_types)

    def apply_transpose(cotangents: Any, *arguments: Any, **parameters: Any) -> Any:
        cotangents = [None if type(bar) is ad.Zero else bar for bar in cotangents]
        pairs = zip(arguments, transpose(cotangents, *arguments, **parameters), strict=True)
        return [bar if ad.is_undefined_primal(x) else None for x, bar in pairs]

    def compute_jvp(arguments: Any, tangents: Any, **parameters: Any) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(lambda *x: evaluate(*x, **parameters), tuple(arguments), tangents)

    def apply_batched(arguments: Any, axes: Any, **parameters: Any) -> Any:
        pairs = list(zip(arguments, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        batched = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
        outputs = primitive.bind(*batched, **parameters)
        return outputs, [0] * len(outputs)

    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=True))
    ad.primitive_transposes[primitive] = apply_transpose
    ad.primitive_jvps[primitive] = compute_jvp
    batching.primitive_batchers[primitive] = apply_batched
    return primitive.bind
