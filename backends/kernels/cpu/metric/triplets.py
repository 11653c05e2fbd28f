"""A triplet's two distances, and their gradients, each in one pass."""

import math
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.metric.triplets import COSINE_DISTANCES, COSINE_GRADIENTS
from sinkspec.backends.algorithms.metric.types import (
    DistanceOptions,
    DistancePairs,
    TripletGradientInputs,
    Triplets,
)
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.primitive import NoOptions
from sinkspec.backends.kernels.cpu.metric.row_parallel import claim_rows, launch_row_kernel
from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s, Simd
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel, jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.row_blocks import get_row_block
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    as_vectors,
    count_lanes,
    extract_lane,
    horizontal_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    load_rows,
    load_vector,
    store_scalars,
    store_vector,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import sqrt
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM

_NO_DISTANCES, _NO_GRADIENTS = DistancePairs(None, None), Triplets(None, None, None)
_FALLBACK_REASON = "triplets of extreme norm"


@jit_kernel
def _measure_euclidean(
    worker: int,
    control: Int64s,
    row_count: int,
    feature_count: int,
    triplets: Triplets,
    distances: DistancePairs,
    take_root: bool,
) -> None:
    if dispatch_to_openmp():
        return
    item, start, stop = claim_rows(control, worker, row_count, feature_count, NO_ITEM)
    while item >= 0:
        for row in range(start, stop, UNROLL):
            anchors = get_row_block(triplets.anchor, feature_count, row, stop)
            for other, output in (
                (triplets.positive, distances.x),
                (triplets.negative, distances.y),
            ):
                others = get_row_block(other, feature_count, row, stop)
                squares = splat(as_vector4s(other), 0)
                for column in range(0, feature_count, count_lanes(other)):
                    difference = load_rows(anchors, column) - load_rows(others, column)
                    squares += difference * difference
                squares = horizontal_sum(squares)
                distance = sqrt(squares) if take_root else squares
                store_scalars(get_row_block(output, 1, row, stop), 0, distance)
        item, start, stop = claim_rows(control, worker, row_count, feature_count, item)


def compute_euclidean_distances(
    distances: DistancePairs, triplets: Triplets, options: DistanceOptions
) -> None:
    launch_row_kernel(_measure_euclidean, triplets, distances, options.take_root)


@jit_kernel
def _pull_back_euclidean(
    worker: int,
    control: Int64s,
    row_count: int,
    feature_count: int,
    inputs: TripletGradientInputs,
    gradients: Triplets,
) -> None:
    if dispatch_to_openmp():
        return
    item, start, stop = claim_rows(control, worker, row_count, feature_count, NO_ITEM)
    while item >= 0:
        for row in range(start, stop):
            end = (row + 1) * feature_count
            for k in range(row * feature_count, end, count_lanes(inputs.anchor)):
                anchor = load_vector(inputs.anchor, k, end)
                positive_gradient = inputs.positive_weight[row] * (
                    load_vector(inputs.positive, k, end) - anchor
                )
                negative_gradient = inputs.negative_weight[row] * (
                    load_vector(inputs.negative, k, end) - anchor
                )
                store_vector(gradients.anchor, k, end, -(positive_gradient + negative_gradient))
                store_vector(gradients.positive, k, end, positive_gradient)
                store_vector(gradients.negative, k, end, negative_gradient)
        item, start, stop = claim_rows(control, worker, row_count, feature_count, item)


def compute_euclidean_gradients(
    gradients: Triplets, inputs: TripletGradientInputs, options: Any
) -> None:
    launch_row_kernel(_pull_back_euclidean, inputs, gradients)


@jit_llvm_inline
def _compute_inverse_norm(squares: Simd) -> Simd:
    """NaN for a vector whose norm is so small or so large that it needs scaling first."""
    total = horizontal_sum(squares)
    return select((total > 1e-30) & (total < 1e30), 1 / sqrt(total), math.nan)


@jit_kernel
def _measure_cosines(
    worker: int,
    control: Int64s,
    row_count: int,
    feature_count: int,
    inputs: TripletGradientInputs,
    distances: DistancePairs,
    gradients: Triplets,
) -> None:
    """Writes the `gradients` if they are not null, and otherwise the `distances`.

    The letters a, p and n stand for the anchor, the positive and the negative.
    """
    if dispatch_to_openmp():
        return
    anchor, positive, negative = inputs.anchor, inputs.positive, inputs.negative
    item, start, stop = claim_rows(control, worker, row_count, feature_count, NO_ITEM)
    while item >= 0:
        for row in range(start, stop):
            begin, end = row * feature_count, (row + 1) * feature_count
            aa = pp = nn = ap = an = splat(as_vectors(anchor), 0)
            for k in range(begin, end, count_lanes(anchor)):
                a = load_vector(anchor, k, end)
                p, n = load_vector(positive, k, end), load_vector(negative, k, end)
                aa, pp, nn, ap, an = aa + a * a, pp + p * p, nn + n * n, ap + a * p, an + a * n
            a_scale = _compute_inverse_norm(aa)
            p_scale, n_scale = _compute_inverse_norm(pp), _compute_inverse_norm(nn)
            p_cosine = horizontal_sum(ap) * a_scale * p_scale
            n_cosine = horizontal_sum(an) * a_scale * n_scale
            if not gradients.anchor:
                distances.x[row] = extract_lane(1 - p_cosine, 0)
                distances.y[row] = extract_lane(1 - n_cosine, 0)
                continue
            p_weight, n_weight = inputs.positive_weight[row], inputs.negative_weight[row]
            for k in range(begin, end, count_lanes(anchor)):
                a = load_vector(anchor, k, end) * a_scale
                p = load_vector(positive, k, end) * p_scale
                n = load_vector(negative, k, end) * n_scale
                a_bar = p_weight * (p_cosine * a - p) + n_weight * (n_cosine * a - n)
                store_vector(gradients.anchor, k, end, a_bar * a_scale)
                store_vector(gradients.positive, k, end, p_weight * (p_cosine * p - a) * p_scale)
                store_vector(gradients.negative, k, end, n_weight * (n_cosine * n - a) * n_scale)
        item, start, stop = claim_rows(control, worker, row_count, feature_count, item)


def compute_cosine_distances(
    distances: DistancePairs, triplets: Triplets, options: NoOptions
) -> None:
    inputs = TripletGradientInputs(*triplets, None, None)
    launch_row_kernel(_measure_cosines, inputs, distances, _NO_GRADIENTS)
    mask, native = np.isnan(distances.x + distances.y), COSINE_DISTANCES.run_native
    run_fallback(NUMPY_OPS, mask, native, triplets, distances, options, _FALLBACK_REASON)


def compute_cosine_gradients(
    gradients: Triplets, inputs: TripletGradientInputs, options: NoOptions
) -> None:
    launch_row_kernel(_measure_cosines, inputs, _NO_DISTANCES, gradients)
    mask, native = np.isnan(gradients.anchor[..., 0]), COSINE_GRADIENTS.run_native
    run_fallback(NUMPY_OPS, mask, native, inputs, gradients, options, _FALLBACK_REASON)
