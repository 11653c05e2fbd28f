"""The building blocks of the `_vjp` functions, which replace a framework's autodiff."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive, Record

Pullback = Callable[..., Any]


def linearize_primitive(
    xp: Ops, primitive: Primitive, inputs: Record, options: Any, engine: Engine
) -> tuple[Record, Pullback]:
    """A primitive's outputs, and the pullback from the cotangents of its differentiable ones."""
    outputs, precomputed = xp.call_eagerly(
        lambda xp, x: xp.evaluate_for_backward(primitive, x, options, engine), inputs
    )

    def pull_back(*cotangents: Array) -> Arrays:
        return xp.call_eagerly(
            lambda xp, x: xp.pull_back(
                primitive, x, outputs, cotangents, options, engine, precomputed
            ),
            inputs,
        )

    return primitive.output_type(*outputs), pull_back


def convert_cotangent(xp: Ops, name: str, value: Any, output: Array) -> Array:
    cotangent = xp.asarray(value, xp.get_dtype(output))
    if cotangent.shape not in ((), output.shape):
        raise ValueError(
            f"{name} must be a number or of shape {output.shape}, got {cotangent.shape}"
        )
    return xp.broadcast_to(cotangent, output.shape) if output.shape else cotangent


def sum_to_shape(gradient: Array, like: Array) -> Array:
    """The gradient in `like`, from that in its broadcast."""
    if gradient.shape == like.shape:
        return gradient
    gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
    return gradient.sum(tuple(k for k, size in enumerate(like.shape) if size == 1), keepdims=True)


def protect_saved_outputs(primitive: Primitive, outputs: Record) -> Record:
    """The outputs for the caller, who cannot modify through them what the pullback reads."""
    protected = []
    for name, output in zip(outputs._fields, outputs, strict=True):
        if name in primitive.saved_outputs and isinstance(output, np.ndarray):
            output = output.view()
            output.setflags(write=False)
        elif name in primitive.saved_outputs:  # CuPy has no read-only arrays
            output = output.copy()
        protected.append(output)
    return outputs._make(protected)
