"""Scales vectors to unit length."""

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.metric.types import (
    NormalizationGradientInputs,
    UnitVectors,
    Vectors,
)
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import (
    NO_OPTIONS,
    Array,
    NoOptions,
    OutputSpec,
    Primitive,
    infer_like_inputs,
)

# Division by a number up to this stays exact if a compiler multiplies by its reciprocal instead.
_MAX_SCALE = {"float32": 2.0**125, "float64": 2.0**1021}


def normalize_natively(xp: Ops, inputs: Vectors, options: NoOptions) -> UnitVectors:
    # Scaling first keeps the squares from overflowing or underflowing.
    largest = xp.max(xp.abs(xp.detach(inputs.x)), -1)
    is_zero = largest == 0
    scale = xp.minimum(xp.where(is_zero, 1.0, largest), _MAX_SCALE[xp.get_dtype(inputs.x)])
    scaled = inputs.x / scale
    squared_norm = xp.where(is_zero, 1.0, xp.sum(scaled * scaled, -1))
    inverse_norm = xp.where(is_zero, 0.0, 1 / xp.sqrt(squared_norm))
    return UnitVectors(scaled * inverse_norm, inverse_norm / scale)


def _pull_back_normalization(
    xp: Ops,
    inputs: Vectors,
    outputs: UnitVectors,
    cotangents: UnitVectors,
    options: NoOptions,
    engine: Engine,
) -> Vectors:
    unit, inverse_norm = outputs
    kernel_inputs = NormalizationGradientInputs(unit, inverse_norm, cotangents.unit)
    if engine.find_kernel(NORMALIZATION_GRADIENT, kernel_inputs, options):
        return NORMALIZATION_GRADIENT.evaluate(xp, kernel_inputs, options, engine)
    tangential = cotangents.unit - xp.sum(cotangents.unit * unit, -1) * unit
    if xp.tracks(inputs):
        # This equals 1 and has the derivative of the norm. That of `inverse_norm` could overflow.
        relative_norm = xp.sum(inputs.x * inverse_norm * unit, -1)
        tangential = tangential / xp.where(relative_norm > 0, relative_norm, 1.0)
    return Vectors(tangential * inverse_norm)


NORMALIZATION = Primitive(
    "normalise",
    Vectors,
    UnitVectors,
    NoOptions,
    lambda shapes, dtype, _: [OutputSpec(shapes.x, dtype), OutputSpec((*shapes.x[:-1], 1), dtype)],
    native=normalize_natively,
    pullback=_pull_back_normalization,
    differentiable_count=1,
    saved_outputs=("unit", "inverse_norm"),
)
NORMALIZATION_GRADIENT = Primitive(
    "normalise_gradient", NormalizationGradientInputs, Vectors, NoOptions, infer_like_inputs("unit")
)


def normalize_vectors(xp: Ops, x: Array, engine: Engine) -> Array:
    if engine.is_fused:
        return NORMALIZATION.apply(xp, Vectors(x), NO_OPTIONS, engine).unit
    return normalize_natively(xp, Vectors(x), NO_OPTIONS).unit  # the framework differentiates it
