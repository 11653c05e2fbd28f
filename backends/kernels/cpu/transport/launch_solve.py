"""Launches the transport solve, and runs the fallback for the problems that a kernel leaves.

The kernels solve valid problems by the fast methods. Diagnosing invalid input and Newton's method
with eps-scaling are rarely needed, and exist only in the native engine.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.transport.primitives import broadcast_inputs
from sinkspec.backends.algorithms.transport.problem import centre_initial_potentials
from sinkspec.backends.algorithms.transport.solve import finish_kernel_solve, solve_natively
from sinkspec.backends.algorithms.transport.types import (
    SolveOptions,
    TransportInputs,
    infer_result_specs,
)
from sinkspec.backends.kernels.cpu.runtime.launch_plan import launch_kernel
from sinkspec.backends.kernels.cpu.transport.batch_simd import solve as batch_simd
from sinkspec.backends.kernels.cpu.transport.records import build_problems, build_settings
from sinkspec.backends.kernels.cpu.transport.row_blocked import solve as row_blocked
from sinkspec.backends.kernels.cpu.transport.selection import (
    fits_batch_simd,
    prefers_batch_simd,
    prefers_row_panels,
    should_transpose,
)
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.rules import Shape

# Fills the result from the inputs. Returns whether all problems are known to have converged.
PlannedSolve = Callable[[SinkhornResult[Any], TransportInputs], bool]


def solve_transport(
    result: SinkhornResult[Any], inputs: TransportInputs, options: SolveOptions
) -> None:
    plan_solve(inputs.cost.shape, inputs.cost.dtype, options)(result, inputs)


@lru_cache(maxsize=256)
def plan_solve(
    shape: Shape, dtype: np.dtype[Any], options: SolveOptions, force_batch_simd: bool = False
) -> PlannedSolve:
    """`solve_transport`, with all that depends only on the cost's shape and dtype precomputed."""
    if 0 in shape:
        return lambda result, inputs: True
    settings = build_settings(shape, dtype, options)
    # The result of a fixed number of sweeps depends on which side is scaled first.
    is_fixed = settings.fixed_iterations
    should_swap, resume_solve = should_transpose(shape, is_fixed), solve_natively
    if force_batch_simd or prefers_batch_simd(shape, is_fixed):
        plan = batch_simd.plan_launch(shape, dtype, should_swap)
    else:
        plan = row_blocked.plan_launch(
            shape, dtype, should_swap, prefers_row_panels(shape, is_fixed)
        )
        if fits_batch_simd(shape):  # its Newton steps are faster than the native engine's
            resume_solve = _resume_with_batch_simd
    is_transposed = plan.schedule.is_transposed

    def run_solve(result: SinkhornResult[Any], inputs: TransportInputs) -> bool:
        if is_transposed:
            a, b, init_g = inputs.b, inputs.a, inputs.init_f
        else:
            a, b, init_g = inputs.a, inputs.b, inputs.init_g
        if init_g is not None:
            init_g = np.ascontiguousarray(centre_initial_potentials(NUMPY_OPS, init_g, b, -1))
        launch_kernel(plan, settings, build_problems(inputs.cost, a, b, inputs.eps, init_g), result)
        status = result.status
        if not (np.count_nonzero(status) if status.ndim else status):
            return True
        if not is_fixed or np.isnan(result.residual).any():
            inputs = broadcast_inputs(NUMPY_OPS, inputs)
            finish_kernel_solve(
                NUMPY_OPS, result, inputs, options, settings.max_iterations, resume_solve
            )
        return False

    return run_solve


def compute_result(
    inputs: TransportInputs, options: SolveOptions, force_batch_simd: bool = False
) -> SinkhornResult[Any]:
    """`solve_transport` into new arrays."""
    shape, dtype = inputs.cost.shape, inputs.cost.dtype
    specs = infer_result_specs(TransportInputs(shape), dtype.name, options)
    result = SinkhornResult(*[np.empty(spec.shape, spec.dtype) for spec in specs])
    plan_solve(shape, dtype, options, force_batch_simd)(result, inputs)
    return result


def _resume_with_batch_simd(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, initial_iteration_count: int = 0
) -> SinkhornResult[Any]:
    options = options._replace(max_iter=options.max_iter - initial_iteration_count)
    return compute_result(inputs, options, force_batch_simd=True)
