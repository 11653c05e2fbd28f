"""Launches the gradients through a converged plan, and runs the fallback for inaccurate ones."""

import math
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.array_ops import WORKING_DTYPES
from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import get_derivative_accuracy
from sinkspec.backends.algorithms.transport.implicit_vjp import PLAN_GRADIENTS
from sinkspec.backends.algorithms.transport.refinement import has_light_point
from sinkspec.backends.algorithms.transport.types import (
    PlanGradientInputs,
    SolveOptions,
    TransportGradients,
)
from sinkspec.backends.kernels.cpu.runtime.launch_plan import launch_kernel
from sinkspec.backends.kernels.cpu.transport.batch_simd import implicit_vjp as batch_simd
from sinkspec.backends.kernels.cpu.transport.records import build_cotangents, make_contiguous
from sinkspec.backends.kernels.cpu.transport.row_blocked import implicit_vjp as row_blocked
from sinkspec.backends.kernels.cpu.transport.row_blocked.implicit_vjp_passes import PlanInputs
from sinkspec.backends.kernels.cpu.transport.selection import gradient_prefers_batch_simd
from sinkspec.spec.rules import MACHINE_EPSILON, Shape


def compute_plan_gradients(
    gradients: TransportGradients, inputs: PlanGradientInputs, options: SolveOptions
) -> None:
    """The kernels use the plan as it is; the native engine refines those that are too inaccurate.

    The relative error of the gradient in the cost is about the residual divided by the fraction of
    the mass that carries this gradient, which the kernels return as the cost margin. That of the
    gradients in the weights is the error of the potentials, in units of eps.
    """
    plan = inputs.plan
    if not plan.size:
        return
    dtype = WORKING_DTYPES[plan.dtype]
    residual = inputs.residual.ravel() + 16 * MACHINE_EPSILON[dtype]
    accuracy = get_derivative_accuracy(options.tol, dtype)
    weights = [x for x in (inputs.a, inputs.b) if x is not None and options.weight_gradients]
    if gradient_prefers_batch_simd(plan.shape):
        cost_margin, resistance = _launch_batch_simd(gradients, inputs, options)
        potential_error = resistance * residual
    else:
        cost_margin, potential_error = _launch_row_blocked(
            gradients, inputs, options, bool(weights)
        )
    # A zero gradient has a margin of NaN, and is correct.
    needs_fallback = residual > accuracy * cost_margin
    if weights:
        needs_fallback |= potential_error > accuracy
    for x in weights:
        needs_fallback |= has_light_point(NUMPY_OPS, x, -1).ravel()
    mask, reason = needs_fallback.reshape(plan.shape[:-2]), "gradients that need a refined plan"
    run_fallback(NUMPY_OPS, mask, PLAN_GRADIENTS.run_native, inputs, gradients, options, reason)


def _launch_batch_simd(
    gradients: TransportGradients, inputs: PlanGradientInputs, options: SolveOptions
) -> batch_simd.ErrorEstimates:
    plan = make_contiguous(inputs.plan)
    launch_plan = batch_simd.plan_launch(plan.shape, plan.dtype)
    batch_size = launch_plan.schedule.batch_size
    estimates = batch_simd.ErrorEstimates(
        np.empty(batch_size, plan.dtype), np.empty(batch_size, plan.dtype)
    )
    launch_kernel(launch_plan, options.eps, plan, build_cotangents(inputs), gradients, estimates)
    return estimates


def _launch_row_blocked(
    gradients: TransportGradients,
    inputs: PlanGradientInputs,
    options: SolveOptions,
    needs_potential_error: bool,
) -> row_blocked.ErrorEstimates:
    plan = make_contiguous(inputs.plan)
    *batch_shape, row_count, column_count = plan.shape
    a = b = None
    if needs_potential_error:
        a = _normalize_weights(inputs.a, (*batch_shape, row_count), plan.dtype)
        b = _normalize_weights(inputs.b, (*batch_shape, column_count), plan.dtype)
        # This perturbation reveals a plan whose weakest edges are below the rounding error, even
        # if its sums appear exact.
        signs = np.sign(np.sin(np.arange(1, column_count + 1) ** 2))
        b *= 1 + 4 * np.finfo(plan.dtype).eps * signs
    estimates = row_blocked.ErrorEstimates(*np.zeros((2, math.prod(batch_shape)), plan.dtype))
    launch_plan = row_blocked.plan_launch(plan.shape, plan.dtype)
    cotangents = build_cotangents(inputs)
    launch_kernel(
        launch_plan, options.eps, PlanInputs(plan, a, b), cotangents, gradients, estimates
    )
    if b is not None:  # conjugate gradients weight each column's error by its mass
        min_weight = b.min(-1, initial=1, where=b > 0)
        estimates.potential_error[:] += 16 * np.finfo(b.dtype).eps / np.sqrt(min_weight)
    return estimates


@np.errstate(all="ignore")
def _normalize_weights(weights: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Contiguous rows that sum to 1."""
    rows = np.array(np.broadcast_to(1 if weights is None else weights, shape), dtype, order="C")
    return (rows / rows.sum(-1, keepdims=True)).reshape(-1, shape[-1])
