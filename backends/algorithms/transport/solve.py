"""The native solver of a batch, and what it does for the problems that a kernel leaves."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import map_arrays
from sinkspec.backends.algorithms.transport.constants import (
    get_max_sweep_count,
    get_stopping_tolerance,
)
from sinkspec.backends.algorithms.transport.fixed_sweeps import run_fixed_sweeps
from sinkspec.backends.algorithms.transport.newton import finish_with_newton
from sinkspec.backends.algorithms.transport.postprocess import build_result
from sinkspec.backends.algorithms.transport.preprocess import preprocess_inputs
from sinkspec.backends.algorithms.transport.scaling import run_scaling_solver
from sinkspec.backends.algorithms.transport.types import (
    SolveOptions,
    TransportInputs,
    infer_result_specs,
)
from sinkspec.spec.result import SinkhornResult


def solve_natively(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, initial_iteration_count: int = 0
) -> SinkhornResult[Any]:
    """Solves a large batch in chunks, so that the intermediate arrays stay in the cache.

    `initial_iteration_count` is the number of sweeps that a kernel spent on the initial potentials.
    """
    shape, dtype = xp.get_shape(inputs.cost), xp.get_dtype(inputs.cost)
    is_static = all(isinstance(size, int) for size in shape)
    chunk_elements = is_static and xp.get_chunk_element_count(inputs.cost)
    if not chunk_elements or math.prod(shape) < 2 * chunk_elements or math.prod(shape[:-2]) < 2:
        return solve_chunk(xp, inputs, options, initial_iteration_count)
    batch_shape = shape[:-2]
    batch_size = math.prod(batch_shape)
    chunk_count = min(batch_size, math.prod(shape) // chunk_elements)
    flat = map_arrays(
        lambda x: xp.reshape(x, (batch_size, *xp.get_shape(x)[len(batch_shape) :])), inputs
    )
    outputs = xp.map_chunks(
        lambda chunk: solve_chunk(xp, chunk, options, initial_iteration_count),
        flat,
        infer_result_specs(map_arrays(xp.get_shape, flat), dtype, options),
        -(-batch_size // chunk_count),
    )
    return SinkhornResult(*[xp.reshape(y, (*batch_shape, *xp.get_shape(y)[1:])) for y in outputs])


def solve_chunk(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, initial_iteration_count: int = 0
) -> SinkhornResult[Any]:
    """With `options.sweeps`, every operation is differentiable."""
    # The result of a fixed number of sweeps depends on which side is scaled first.
    batch = preprocess_inputs(xp, inputs, options, may_transpose=options.sweeps is None)
    if options.sweeps is not None:
        return build_result(batch, run_fixed_sweeps(batch, options.sweeps), options.tol)
    layout, problem = batch.layout, batch.problem
    tolerance = get_stopping_tolerance(options.tol, layout.dtype)
    max_iter = max(1, options.max_iter - initial_iteration_count)
    column_count = xp.get_shape(problem.marginals.b)[layout.column_axis]
    max_sweeps = 1 if initial_iteration_count else get_max_sweep_count(column_count, max_iter)
    progress = run_scaling_solver(batch, tolerance, max_sweeps)
    solution = finish_with_newton(layout, problem, progress, tolerance, max_iter)
    return build_result(batch, solution, options.tol)


def finish_kernel_solve(
    xp: Ops,
    result: SinkhornResult[Any],
    inputs: TransportInputs,
    options: SolveOptions,
    iteration_count: int,
    resume_solve: Callable[..., SinkhornResult[Any]] = solve_natively,
) -> None:
    """Solves, in place, the problems that a kernel rejected or left after `iteration_count` sweeps.

    A kernel marks a problem as rejected by a residual of NaN.
    """
    is_rejected = result.residual != result.residual
    is_unconverged = ~(result.converged | is_rejected)
    reason = "transport problems that the kernel rejected"
    run_fallback(xp, is_rejected, solve_natively, inputs, result, options, reason)
    if is_unconverged.any() and options.sweeps is None and iteration_count < options.max_iter:
        kernel_iterations = result.iterations[is_unconverged]
        resume = partial(resume_solve, initial_iteration_count=iteration_count)
        inputs = inputs._replace(init_f=result.f, init_g=result.g)
        reason = "transport problems that the kernel left unconverged"
        run_fallback(xp, is_unconverged, resume, inputs, result, options, reason)
        result.iterations[is_unconverged] += kernel_iterations
