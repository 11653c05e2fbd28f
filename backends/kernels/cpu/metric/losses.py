"""The distance-ratio loss and its gradients, each in one pass."""

from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.metric.types import (
    DistancePairs,
    Loss,
    LossGradientInputs,
    LossOptions,
    LossWithGradients,
)
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.kernels.cpu.runtime import thread_pool
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Simd
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel, jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    as_vectors,
    count_lanes,
    extract_lane,
    get_lane_indices,
    horizontal_sum,
    maximum,
    reduce_unrolled_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import load_vector, store_vector
from sinkspec.backends.kernels.cpu.runtime.thread_pool import choose_thread_count
from sinkspec.backends.kernels.cpu.runtime.vector_math import (
    exp,
    exp_decay,
    get_decay_constants,
    log,
    log1p,
)
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.integers import ceil_divide

# Short enough for a running sum in float32. The sums of the chunks are then added pairwise.
_CHUNK_LENGTH = 16384
# Each factor is at most 2, so a product of this many cannot overflow.
_MAX_FACTOR_COUNT = 64
_NANOSECONDS_PER_PAIR = 0.6


class _Outputs(NamedTuple):
    """The kernel fills those that are not null."""

    losses: Floats = None
    chunk_sums: Floats = None
    x_gradient: Floats = None
    y_gradient: Floats = None


@jit_llvm_inline
def _compute_scaled_sigmoid(z: Simd, decay: Simd, scale: Simd) -> Simd:
    """`decay` is exp(−|z|)."""
    return select(z > 0, scale, scale * decay) / (1 + decay)


@jit_function
def _sum_unrolled(
    x: Any, y: Any, count: int, x_gradient: Any, y_gradient: Any, scale: Simd
) -> Simd:
    """Sums the losses of `count` vector4s with few logarithms: Σ log(1 + t) = log Π (1 + t)."""
    total, constants = splat(as_vectors(x), 0), get_decay_constants(splat(as_vectors(x), 1))
    for start in range(0, count, _MAX_FACTOR_COUNT):
        linear_sum = splat(as_vectors(x), 0)
        product = splat(x, 0)  # minus 1, which keeps tiny losses accurate
        for k in range(start, min(count, start + _MAX_FACTOR_COUNT)):
            z = x[k] - y[k]
            decay = exp_decay(abs(z), constants)
            linear_sum += reduce_unrolled_sum(maximum(z, 0))
            product = product * decay + (product + decay)
            if x_gradient:
                x_gradient[k] = gradient = _compute_scaled_sigmoid(z, decay, scale)
                y_gradient[k] = -gradient
        logarithm = select(product > 1, log(1 + product), log1p(product))
        total += linear_sum + reduce_unrolled_sum(logarithm)
    return total


@jit_kernel
def _evaluate_losses(
    worker: int,
    control: Int64s,
    row_count: int,
    row_length: int,
    scale: float,
    x: Floats,
    y: Floats,
    weights: Floats,
    outputs: _Outputs,
) -> None:
    """A pair's cotangent is `scale`, times its entry of `weights` unless that is null."""
    if dispatch_to_openmp():
        return
    losses, chunk_sums, x_gradient, y_gradient = outputs
    chunk_count, lane_count = (row_length + _CHUNK_LENGTH - 1) // _CHUNK_LENGTH, count_lanes(x)
    scales = splat(as_vectors(x), scale)
    item = claim_item(control, worker, row_count * chunk_count, NO_ITEM)
    while item >= 0:
        start = item // chunk_count * row_length + item % chunk_count * _CHUNK_LENGTH
        stop = min(start + _CHUNK_LENGTH, (item // chunk_count + 1) * row_length)
        is_elementwise = bool(losses) or bool(weights)
        unrolled_count = 0 if is_elementwise else (stop - start) // (UNROLL * lane_count)
        x_bar = as_vector4s(x_gradient + (start if x_gradient else 0))
        y_bar = as_vector4s(y_gradient + (start if y_gradient else 0))
        total = _sum_unrolled(
            as_vector4s(x + start), as_vector4s(y + start), unrolled_count, x_bar, y_bar, scales
        )
        for k in range(start + unrolled_count * UNROLL * lane_count, stop, lane_count):
            z = load_vector(x, k, stop) - load_vector(y, k, stop)
            decay = exp(-abs(z))
            if x_gradient:
                cotangent = scales * load_vector(weights, k, stop) if weights else scales
                gradient = _compute_scaled_sigmoid(z, decay, cotangent)
                store_vector(x_gradient, k, stop, gradient)
                store_vector(y_gradient, k, stop, -gradient)
            if losses:
                store_vector(losses, k, stop, maximum(z, 0) + log1p(decay))
            if chunk_sums:
                total += select(get_lane_indices(x) < stop - k, maximum(z, 0) + log1p(decay), 0)
        if chunk_sums:
            chunk_sums[item] = extract_lane(horizontal_sum(total), 0) * scale
        item = claim_item(control, worker, row_count * chunk_count, item)


def _launch_kernel(
    pairs: Any,
    row_count: int,
    row_length: int,
    scale: float,
    outputs: _Outputs,
    weights: Array = None,
) -> None:
    x, y = np.ascontiguousarray(pairs.x), np.ascontiguousarray(pairs.y)
    item_count = row_count * ceil_divide(row_length, _CHUNK_LENGTH)
    thread_count = choose_thread_count(x.size * _NANOSECONDS_PER_PAIR, item_count)
    kernel = _evaluate_losses(x.itemsize)
    thread_pool.run_kernel(
        kernel, thread_count, row_count, row_length, scale, x, y, weights, outputs
    )


def _sum_losses(
    loss: Array,
    pairs: DistancePairs,
    scale: float,
    x_gradient: Array = None,
    y_gradient: Array = None,
) -> None:
    row_length = pairs.x.shape[-1]
    if 0 < row_length <= _CHUNK_LENGTH:
        chunk_sums = loss
    else:
        chunk_sums = np.empty((*loss.shape, ceil_divide(row_length, _CHUNK_LENGTH)), loss.dtype)
    outputs = _Outputs(None, chunk_sums, x_gradient, y_gradient)
    _launch_kernel(pairs, loss.size, row_length, scale, outputs)
    if chunk_sums is not loss:
        np.add.reduce(chunk_sums, -1, out=loss)


def compute_losses(outputs: Loss, pairs: DistancePairs, options: LossOptions) -> None:
    if options.is_summed:
        _sum_losses(outputs.loss, pairs, options.scale)
    else:
        _launch_kernel(pairs, 1, outputs.loss.size, 1.0, _Outputs(outputs.loss))


def compute_loss_with_gradients(
    outputs: LossWithGradients, pairs: DistancePairs, options: LossOptions
) -> None:
    _sum_losses(outputs.loss, pairs, options.scale, outputs.x_gradient, outputs.y_gradient)


def compute_gradients(
    gradients: DistancePairs, inputs: LossGradientInputs, options: LossOptions
) -> None:
    scale, weights, loss_bar = options.scale, None, inputs.loss_bar
    if loss_bar.size == 1:
        scale *= loss_bar.item()
    else:
        weights = loss_bar[..., None] if options.is_summed else loss_bar
        weights = np.ascontiguousarray(np.broadcast_to(weights, inputs.x.shape))
    outputs = _Outputs(None, None, gradients.x, gradients.y)
    _launch_kernel(inputs, 1, inputs.x.size, scale, outputs, weights)
