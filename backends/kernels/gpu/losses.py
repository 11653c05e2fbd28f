"""The distance-ratio loss in one pass, and both of its gradients in another.

Unlike the CPU kernel, the forward pass does not compute the gradients: finding out whether the
cotangent is 1 would need a synchronisation with the device.
"""

import math
from typing import Any

import triton
import triton.language as tl

from sinkspec.backends.algorithms.metric.types import (
    DistancePairs,
    Loss,
    LossGradientInputs,
    LossOptions,
)
from sinkspec.backends.algorithms.primitive import Record
from sinkspec.backends.kernels.gpu.runtime import launch_kernel
from sinkspec.backends.kernels.integers import ceil_divide

BLOCK_SIZE = tl.constexpr(2048)


@triton.jit
def _load_differences(X_ptr: tl.tensor, Y_ptr: tl.tensor, n_cols: int) -> tl.tuple:
    """x − y and exp(−|x − y|) for this program's block; then its row, offsets and mask."""
    pid, n_blocks = tl.program_id(0).to(tl.int64), (n_cols - 1) // BLOCK_SIZE + 1
    row, cols = pid // n_blocks, pid % n_blocks * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offsets, mask = row * n_cols + cols, cols < n_cols
    z = tl.load(X_ptr + offsets, mask, 0.0) - tl.load(Y_ptr + offsets, mask, 0.0)
    return z, tl.exp(-tl.abs(z)), row, offsets, mask


@triton.jit
def loss_forward_kernel(
    X_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    n_cols: tl.int64,
    IS_SUMMED: tl.constexpr,
    scale: tl.float64,
) -> None:
    z, decay, _, offsets, mask = _load_differences(X_ptr, Y_ptr, n_cols)
    rounded = (1 + decay) - 1  # for log1p: dividing by it undoes the rounding of 1 + decay
    log1p = decay * tl.where(rounded == 0, 1.0, tl.log(1 + decay) / rounded)
    losses = tl.where(z > 0, z, 0.0) + log1p
    if IS_SUMMED:
        total = tl.sum(tl.where(mask, losses, 0.0))
        tl.store(loss_ptr + tl.program_id(0), total * tl.full((), scale, z.dtype))
    else:
        tl.store(loss_ptr + offsets, losses, mask)


@triton.jit
def loss_backward_kernel(
    X_ptr: tl.tensor,
    Y_ptr: tl.tensor,
    dloss_ptr: tl.tensor,
    dX_ptr: tl.tensor,
    dY_ptr: tl.tensor,
    n_cols: tl.int64,
    IS_SUMMED: tl.constexpr,
    scale: tl.float64,
) -> None:
    z, decay, row, offsets, mask = _load_differences(X_ptr, Y_ptr, n_cols)
    if IS_SUMMED:
        weight = tl.load(dloss_ptr + row) * tl.full((), scale, z.dtype)
    else:
        weight = tl.load(dloss_ptr + offsets, mask, 0.0)
    gradient = weight * (tl.where(z > 0, 1.0, decay) / (1 + decay))
    tl.store(dX_ptr + offsets, gradient, mask)
    tl.store(dY_ptr + offsets, -gradient, mask)


def _launch_over_rows(
    xp: Any, kernel: Any, inputs: Record, outputs: Record, options: LossOptions
) -> None:
    *batch_shape, n_cols = inputs.x.shape
    if n_programs := math.prod(batch_shape) * ceil_divide(n_cols, BLOCK_SIZE.value):
        arrays = [*map(xp.make_contiguous, inputs), *outputs]
        launch_kernel(
            xp.gpu_runtime,
            inputs.x,
            kernel,
            n_programs,
            *arrays,
            n_cols,
            options.is_summed,
            options.scale,
        )


def compute_losses(xp: Any, pairs: DistancePairs, options: LossOptions) -> Loss:
    *batch_shape, n_cols = pairs.x.shape
    n_outputs = ceil_divide(n_cols, BLOCK_SIZE.value) if options.is_summed else n_cols
    loss = xp.gpu_runtime.allocate_array(pairs.x, (*batch_shape, n_outputs), xp.get_dtype(pairs.x))
    _launch_over_rows(xp, loss_forward_kernel, pairs, Loss(loss), options)
    return Loss(loss.sum(-1) if options.is_summed else loss)


def compute_gradients(xp: Any, inputs: LossGradientInputs, options: LossOptions) -> DistancePairs:
    allocate, x, dtype = xp.gpu_runtime.allocate_array, inputs.x, xp.get_dtype(inputs.x)
    gradients = DistancePairs(allocate(x, x.shape, dtype), allocate(x, x.shape, dtype))
    _launch_over_rows(xp, loss_backward_kernel, inputs, gradients, options)
    return gradients
