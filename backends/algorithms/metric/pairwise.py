"""Cost matrices between two sets of points."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sinkspec.backends.algorithms.broadcasting import broadcast_batches
from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.metric.normalization import normalize_vectors
from sinkspec.backends.algorithms.metric.types import (
    DistanceGradientInputs,
    DistanceOptions,
    PairwiseDistances,
    PointSets,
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

_MAX_DIFFERENCE_COUNT = 1 << 20


def compute_cosine_cost(xp: Ops, inputs: PointSets, options: NoOptions, engine: Engine) -> Array:
    f, g = [normalize_vectors(xp, x, engine) for x in inputs]
    return 1 - xp.matmul(f, xp.transpose(g))


def compute_alignment_cost(xp: Ops, visual: Array, text: Array, engine: Engine) -> Array:
    """The cosine cost `(B, C, M, N)` of every image with every class, from one matrix product."""
    image_count, patch_count, feature_count = xp.get_dynamic_shape(visual)
    class_count, prompt_count, _ = xp.get_dynamic_shape(text)
    points = PointSets(*[xp.reshape(x, (-1, feature_count)) for x in (visual, text)])
    cost = compute_cosine_cost(xp, points, NO_OPTIONS, engine)
    cost = xp.reshape(cost, (image_count, patch_count, class_count, prompt_count))
    return xp.permute_dims(cost, (0, 2, 1, 3))


def _iterate_differences(xp: Ops, f: Array, g: Array) -> Iterator[Array]:
    """f_i − g_j as `(..., features, M, N)`, in chunks of features to bound the memory.

    Expanding the square into a matrix product would cancel for points that are close together.
    """
    *leading_sizes, feature_count = xp.get_shape(f)
    cost_shape = (*leading_sizes, xp.get_shape(g)[-2])
    f, g = xp.transpose(f)[..., None], xp.transpose(g)[..., None, :]
    if xp.is_compiling or feature_count is None:
        yield f - g
        return
    chunk_size = 8
    if None not in cost_shape:
        chunk_size = max(1, _MAX_DIFFERENCE_COUNT // max(1, math.prod(cost_shape)))
    for start in range(0, feature_count, chunk_size):
        stop = min(start + chunk_size, feature_count)
        yield f[..., start:stop, :, :] - g[..., start:stop, :, :]


def _compute_distances(xp: Ops, inputs: PointSets, options: DistanceOptions) -> PairwiseDistances:
    chunks = _iterate_differences(xp, inputs.f, inputs.g)
    squares = sum(xp.sum(difference * difference, -3)[..., 0, :, :] for difference in chunks)
    return PairwiseDistances(xp.sqrt(squares) if options.take_root else squares)


def get_difference_weights(xp: Ops, distances: Array, cotangent: Array, take_root: bool) -> Array:
    """The factor of the difference of two points in the gradient of their distance."""
    if not take_root:
        return 2 * cotangent
    return cotangent / xp.where(distances == 0, math.inf, distances)


def _pull_back_distances(
    xp: Ops,
    inputs: PointSets,
    outputs: PairwiseDistances,
    cotangents: PairwiseDistances,
    options: DistanceOptions,
    engine: Engine,
) -> PointSets:
    (f, g), distances_bar = inputs, cotangents.distances
    distances = outputs.distances if options.take_root else distances_bar  # squares are not saved
    kernel_inputs = DistanceGradientInputs(f, g, distances, distances_bar)
    if engine.find_kernel(DISTANCE_GRADIENTS, kernel_inputs, options):
        return DISTANCE_GRADIENTS.evaluate(xp, kernel_inputs, options, engine)
    weights = get_difference_weights(xp, distances, distances_bar, options.take_root)
    if xp.get_dtype(f) != xp.widest_float:
        # With twice the digits, the matrix product's cancellation is harmless.
        f, g, weights = [xp.astype(x, xp.widest_float) for x in (f, g, weights)]
        sides = [(f, g, weights), (g, f, xp.transpose(weights))]
        return PointSets(
            *[xp.astype(xp.sum(w, -1) * x - xp.matmul(w, y), "float32") for x, y, w in sides]
        )
    f_chunks, g_chunks = [], []
    for difference in _iterate_differences(xp, f, g):
        weighted = difference * weights[..., None, :, :]
        f_chunks.append(xp.sum(weighted, -1)[..., 0])
        g_chunks.append(-xp.sum(weighted, -2)[..., 0, :])
    return PointSets(*[xp.transpose(xp.concat(chunks, -2)) for chunks in (f_chunks, g_chunks)])


DISTANCES = Primitive(
    "distances",
    PointSets,
    PairwiseDistances,
    DistanceOptions,
    lambda shapes, dtype, _: [OutputSpec((*shapes.f[:-1], shapes.g[-2]), dtype)],
    native=_compute_distances,
    pullback=_pull_back_distances,
    differentiable_count=1,
    saved_outputs=("distances",),
)
_SQUARED_DISTANCES = replace(
    DISTANCES, name="squared_distances", saved_outputs=(), variant_of=DISTANCES
)
DISTANCE_GRADIENTS = Primitive(
    "distance_gradients",
    DistanceGradientInputs,
    PointSets,
    DistanceOptions,
    infer_like_inputs("f", "g"),
)


def get_distance_primitive(take_root: bool) -> Primitive:
    return DISTANCES if take_root else _SQUARED_DISTANCES


def broadcast_point_sets(xp: Ops, inputs: PointSets) -> PointSets:
    return broadcast_batches(xp, SIGNATURES["euclidean_cost"], inputs)


def _compute_distance_cost(
    xp: Ops, inputs: PointSets, options: NoOptions, engine: Engine, take_root: bool
) -> Array:
    primitive, inputs = get_distance_primitive(take_root), broadcast_point_sets(xp, inputs)
    return primitive.apply(xp, inputs, DistanceOptions(take_root), engine).distances


COSINE_COST = Algorithm(SIGNATURES["cosine_cost"], compute_cosine_cost)
EUCLIDEAN_COST = Algorithm(
    SIGNATURES["euclidean_cost"], partial(_compute_distance_cost, take_root=True)
)
SQEUCLIDEAN_COST = Algorithm(
    SIGNATURES["sqeuclidean_cost"], partial(_compute_distance_cost, take_root=False)
)
