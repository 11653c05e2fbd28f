"""The triplet loss, and the distances from an anchor to its positive and to its negative."""

from typing import Any

from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.metric.losses import compute_distance_ratio_loss
from sinkspec.backends.algorithms.metric.normalization import NORMALIZATION, normalize_natively
from sinkspec.backends.algorithms.metric.pairwise import get_difference_weights
from sinkspec.backends.algorithms.metric.types import (
    DistanceOptions,
    DistancePairs,
    TripletGradientInputs,
    TripletOptions,
    Triplets,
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
from sinkspec.spec.signatures import SIGNATURES


def _infer_distance_specs(shapes: Triplets, dtype: str, options: Any) -> list[OutputSpec]:
    return [OutputSpec(shapes.anchor[:-1], dtype)] * 2


def _fill_cotangents(xp: Ops, outputs: DistancePairs, cotangents: DistancePairs) -> DistancePairs:
    pairs = zip(outputs, cotangents, strict=True)
    return DistancePairs(*[xp.full_like(y, 0.0) if bar is None else bar for y, bar in pairs])


def _compute_euclidean_distances(
    xp: Ops, inputs: Triplets, options: DistanceOptions
) -> DistancePairs:
    differences = [inputs.anchor - other for other in (inputs.positive, inputs.negative)]
    squares = [xp.sum(difference * difference, -1)[..., 0] for difference in differences]
    return DistancePairs(*[xp.sqrt(square) if options.take_root else square for square in squares])


def _pull_back_euclidean_distances(
    xp: Ops,
    inputs: Triplets,
    outputs: DistancePairs,
    cotangents: DistancePairs,
    options: DistanceOptions,
    engine: Engine,
) -> Triplets:
    positive_weight, negative_weight = [
        get_difference_weights(xp, distance, bar, options.take_root)
        for distance, bar in zip(outputs, _fill_cotangents(xp, outputs, cotangents), strict=True)
    ]
    kernel_inputs = TripletGradientInputs(*inputs, positive_weight, negative_weight)
    if engine.find_kernel(EUCLIDEAN_GRADIENTS, kernel_inputs, options):
        return EUCLIDEAN_GRADIENTS.evaluate(xp, kernel_inputs, options, engine)
    positive_bar = positive_weight[..., None] * (inputs.positive - inputs.anchor)
    negative_bar = negative_weight[..., None] * (inputs.negative - inputs.anchor)
    return Triplets(-(positive_bar + negative_bar), positive_bar, negative_bar)


def _compute_cosine_distances(xp: Ops, inputs: Triplets, options: NoOptions) -> DistancePairs:
    anchor, *others = [normalize_natively(xp, Vectors(x), options).unit for x in inputs]
    return DistancePairs(*[1 - xp.sum(anchor * other, -1)[..., 0] for other in others])


def _pull_back_cosine_distances(
    xp: Ops,
    inputs: Triplets,
    outputs: DistancePairs,
    cotangents: DistancePairs,
    options: NoOptions,
    engine: Engine,
) -> Triplets:
    gradient_inputs = TripletGradientInputs(*inputs, *_fill_cotangents(xp, outputs, cotangents))
    if engine.find_kernel(COSINE_GRADIENTS, gradient_inputs, options):
        return COSINE_GRADIENTS.evaluate(xp, gradient_inputs, options, engine)
    return _compute_cosine_gradients(xp, gradient_inputs, options)


def _compute_cosine_gradients(
    xp: Ops, inputs: TripletGradientInputs, options: NoOptions
) -> Triplets:
    samples = [Vectors(x) for x in (inputs.anchor, inputs.positive, inputs.negative)]
    normalized = [normalize_natively(xp, sample, options) for sample in samples]
    anchor, positive, negative = [vectors.unit for vectors in normalized]
    x_factor, y_factor = -inputs.positive_weight[..., None], -inputs.negative_weight[..., None]
    unit_bars = [x_factor * positive + y_factor * negative, x_factor * anchor, y_factor * anchor]
    gradients = []
    for sample, (unit, inverse_norm), unit_bar in zip(samples, normalized, unit_bars, strict=True):
        outputs = [unit, xp.detach(inverse_norm)]
        gradients += NORMALIZATION.run_pullback(
            xp, sample, outputs, [unit_bar], options, NO_KERNELS
        )
    return Triplets(*gradients)


EUCLIDEAN_DISTANCES = Primitive(
    "gaps",
    Triplets,
    DistancePairs,
    DistanceOptions,
    _infer_distance_specs,
    native=_compute_euclidean_distances,
    pullback=_pull_back_euclidean_distances,
    differentiable_count=2,
    saved_outputs=("x", "y"),
)
COSINE_DISTANCES = Primitive(
    "cosines",
    Triplets,
    DistancePairs,
    NoOptions,
    _infer_distance_specs,
    native=_compute_cosine_distances,
    pullback=_pull_back_cosine_distances,
    differentiable_count=2,
    saved_outputs=("x", "y"),
)
_infer_gradient_specs = infer_like_inputs("anchor", "positive", "negative")
EUCLIDEAN_GRADIENTS = Primitive(
    "gap_gradients", TripletGradientInputs, Triplets, DistanceOptions, _infer_gradient_specs
)
COSINE_GRADIENTS = Primitive(
    "cosine_gradients",
    TripletGradientInputs,
    Triplets,
    NoOptions,
    _infer_gradient_specs,
    native=_compute_cosine_gradients,
)


def get_distance_primitive(distance: str) -> tuple[Primitive, Any]:
    """The primitive that computes a triplet's two distances, and its options."""
    if distance == "cosine":
        return COSINE_DISTANCES, NO_OPTIONS
    return EUCLIDEAN_DISTANCES, DistanceOptions(take_root=distance == "euclidean")


def _compute_triplet_loss(
    xp: Ops, inputs: Triplets, options: TripletOptions, engine: Engine
) -> Array:
    primitive, distance_options = get_distance_primitive(options.distance)
    if options.distance == "cosine" and not engine.is_fused:  # the framework differentiates it
        distances = _compute_cosine_distances(xp, inputs, distance_options)
    else:
        distances = primitive.apply(xp, inputs, distance_options, engine)
    return compute_distance_ratio_loss(xp, distances, options, engine)


TRIPLET_LOSS = Algorithm(SIGNATURES["triplet_loss"], _compute_triplet_loss)
