"""The distance-ratio loss."""

import math
from dataclasses import replace
from typing import Any

from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.metric.types import (
    DistancePairs,
    Loss,
    LossGradientInputs,
    LossOptions,
    LossWithGradients,
    ReductionOptions,
    TripletOptions,
)
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, OutputSpec, Primitive, infer_like_inputs
from sinkspec.spec.signatures import SIGNATURES


def _exp_negative_abs(xp: Ops, z: Array) -> Array:
    # `abs` and `maximum` would give wrong derivatives at z = 0.
    return xp.exp(xp.where(z > 0, -z, z))


def _reduce_losses(xp: Ops, losses: Array, options: LossOptions) -> Array:
    return (xp.sum(losses, -1) * options.scale)[..., 0] if options.is_summed else losses


def _compute_losses(xp: Ops, inputs: DistancePairs, options: LossOptions) -> Loss:
    return Loss(_reduce_losses(xp, xp.softplus(inputs.x - inputs.y), options))


def _compute_differentiable_losses(xp: Ops, inputs: DistancePairs, options: LossOptions) -> Array:
    """For a compiler to fuse and differentiate."""
    z = inputs.x - inputs.y
    return _reduce_losses(xp, xp.where(z > 0, z, 0.0) + xp.log1p(_exp_negative_abs(xp, z)), options)


def _compute_sigmoid(xp: Ops, z: Array) -> Array:
    if not xp.tracks([z]):
        return xp.sigmoid(z)
    decay = _exp_negative_abs(xp, z)
    return xp.where(z > 0, 1.0, decay) / (1 + decay)


def _infer_loss_specs(shapes: DistancePairs, dtype: str, options: LossOptions) -> list[OutputSpec]:
    return [OutputSpec(shapes.x[:-1] if options.is_summed else shapes.x, dtype)]


def _pull_back_losses(
    xp: Ops,
    inputs: DistancePairs,
    outputs: Loss,
    cotangents: Loss,
    options: LossOptions,
    engine: Engine,
) -> DistancePairs:
    loss_bar = cotangents.loss
    kernel_inputs = LossGradientInputs(inputs.x, inputs.y, loss_bar)
    if engine.find_kernel(LOSS_GRADIENTS, kernel_inputs, options):
        return LOSS_GRADIENTS.evaluate(xp, kernel_inputs, options, engine)
    if options.is_summed:
        loss_bar = loss_bar[..., None] * options.scale
    gradient = loss_bar * _compute_sigmoid(xp, inputs.x - inputs.y)
    return DistancePairs(gradient, -gradient)


def _pull_back_loss_with_gradients(
    xp: Ops,
    inputs: DistancePairs,
    outputs: LossWithGradients,
    cotangents: LossWithGradients,
    options: LossOptions,
    engine: Engine,
) -> DistancePairs:
    z, (loss_bar, x_bar, y_bar) = inputs.x - inputs.y, cotangents
    factor = loss_bar[..., None] + (x_bar - y_bar) * _compute_sigmoid(xp, -z)
    gradient = outputs.x_gradient * factor
    return DistancePairs(gradient, -gradient)


LOSS_WITH_GRADIENTS = Primitive(
    "pair_losses_with_gradients",
    DistancePairs,
    LossWithGradients,
    LossOptions,
    lambda shapes, dtype, _: [OutputSpec(s, dtype) for s in (shapes.x[:-1], shapes.x, shapes.y)],
    pullback=_pull_back_loss_with_gradients,
    differentiable_count=3,
    saved_outputs=("x_gradient",),
)
LOSSES = Primitive(
    "pair_losses",
    DistancePairs,
    Loss,
    LossOptions,
    _infer_loss_specs,
    native=_compute_losses,
    pullback=_pull_back_losses,
    differentiable_count=1,
)
_SUMMED_LOSSES = replace(
    LOSSES, name="summed_pair_losses", variant_of=LOSSES, value_and_gradients=LOSS_WITH_GRADIENTS
)
LOSS_GRADIENTS = Primitive(
    "pair_loss_gradients",
    LossGradientInputs,
    DistancePairs,
    LossOptions,
    infer_like_inputs("x", "y"),
)


def get_loss_primitive(options: LossOptions) -> Primitive:
    return _SUMMED_LOSSES if options.is_summed else LOSSES


def _get_divisor(xp: Ops, x: Array, reduction: str) -> Any:
    shape = xp.get_dynamic_shape(x)
    return math.prod(
        shape[:1] if reduction == "batchmean" else shape if reduction == "mean" else ()
    )


def build_loss_options(xp: Ops, x: Array, reduction: str) -> LossOptions:
    """For distances of static shape. An empty batch has loss 0."""
    return LossOptions(reduction != "none", 1 / max(_get_divisor(xp, x, reduction), 1))


def compute_distance_ratio_loss(
    xp: Ops, inputs: DistancePairs, options: ReductionOptions | TripletOptions, engine: Engine
) -> Array:
    (x, y), reduction = inputs, options.reduction
    is_compiling, x_shape, y_shape = xp.is_compiling, xp.get_shape(x), xp.get_shape(y)
    has_dynamic_shape = is_compiling or None in x_shape + y_shape
    is_flat = not has_dynamic_shape and len(x_shape) == len(y_shape) == 1
    pairs = inputs if is_flat else DistancePairs(*xp.flatten_pairs(x, y))
    if has_dynamic_shape:
        loss_options = LossOptions(reduction != "none", 1.0)
    else:
        loss_options = build_loss_options(xp, x, reduction)
    if is_compiling and not engine.is_fused:
        loss = _compute_differentiable_losses(xp, pairs, loss_options)
    else:
        loss = get_loss_primitive(loss_options).apply(xp, pairs, loss_options, engine).loss
    if not loss_options.is_summed:
        return xp.reshape(loss, xp.get_dynamic_shape(x))
    if not has_dynamic_shape:
        return loss
    return loss / xp.maximum(xp.full_like_count(loss, _get_divisor(xp, x, reduction)), 1.0)


DISTANCE_RATIO_LOSS = Algorithm(SIGNATURES["distance_ratio_loss"], compute_distance_ratio_loss)
