"""Launches backpropagation through fixed sweeps, with the log domain as its fallback."""

from functools import lru_cache
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.engine import NO_KERNELS
from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.transport.primitives import FIXED_SWEEPS
from sinkspec.backends.algorithms.transport.types import (
    SolveOptions,
    SweepGradientInputs,
    TransportGradients,
    TransportInputs,
)
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan, launch_kernel
from sinkspec.backends.kernels.cpu.transport.batch_simd import fixed_sweeps_vjp as batch_simd
from sinkspec.backends.kernels.cpu.transport.launch_solve import compute_result
from sinkspec.backends.kernels.cpu.transport.records import (
    Settings,
    build_cotangents,
    build_problems,
    build_settings,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked import fixed_sweeps_vjp as row_blocked
from sinkspec.backends.kernels.cpu.transport.selection import gradient_prefers_batch_simd
from sinkspec.spec.rules import Shape


@lru_cache(maxsize=256)
def _plan_launch(
    shape: Shape, dtype: np.dtype[Any], options: SolveOptions
) -> tuple[LaunchPlan, Settings]:
    settings = build_settings(shape, dtype, options)
    if gradient_prefers_batch_simd(shape, keep_orientation=True):
        return batch_simd.plan_launch(shape, dtype, settings.max_iterations), settings
    return row_blocked.plan_launch(shape, dtype, settings.max_iterations), settings


def compute_sweep_gradients(
    gradients: TransportGradients, inputs: SweepGradientInputs, options: SolveOptions
) -> None:
    cost = inputs.cost
    if not cost.size:
        return
    plan, settings = _plan_launch(cost.shape, cost.dtype, options)
    problems = build_problems(cost, inputs.a, inputs.b)
    rejections = np.empty(cost.shape[:-2], cost.dtype)
    launch_kernel(plan, settings, problems, build_cotangents(inputs), gradients, rejections)
    mask, reason = np.isnan(rejections), "gradients through sweeps that need the log domain"
    run_fallback(NUMPY_OPS, mask, _pull_back_in_log_domain, inputs, gradients, options, reason)


def _pull_back_in_log_domain(
    xp: Ops, inputs: SweepGradientInputs, options: SolveOptions
) -> TransportInputs:
    problems = TransportInputs(inputs.cost, inputs.a, inputs.b)
    result = compute_result(problems, options)
    cotangents = [inputs.plan_bar, inputs.transport_cost_bar, inputs.objective_bar]
    return FIXED_SWEEPS.run_pullback(xp, problems, result, cotangents, options, NO_KERNELS)
