"""The native `scaling` solver's iteration for one large problem, at one pass for each sweep."""

import math
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.transport.constants import MAX_STEP_LENGTH
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    jit_numba_inline,
)
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_vectors,
    extract_lane,
    horizontal_max,
    horizontal_sum,
    maximum,
    minimum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF, exp, log
from sinkspec.backends.kernels.cpu.transport.numerics import (
    ISOLATED_POINT_CHECK_ITERATION,
    get_limits,
)
from sinkspec.backends.kernels.cpu.transport.records import Settings
from sinkspec.backends.kernels.cpu.transport.row_blocked.anderson import (
    AndersonState,
    accept_and_extrapolate,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import (
    BUILD,
    COLUMN_MINIMA,
    REBUILD,
    SWEEP,
    Matrix,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import (
    AS_LEADER,
    PassContext,
    define_pass_runner,
    sum_chunks,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.row_major import run_row_major_chunk
from sinkspec.backends.kernels.cpu.transport.row_blocked.row_panel import (
    Panels,
    run_row_panel_chunk,
)

# Scalings that need absorption early are far from the solution, and converge faster at a larger
# eps. It is lowered again at an error of `_STAGE_TOLERANCE`, or after `_MAX_ITERATIONS_PER_STAGE`.
_EPS_GROWTH_FACTOR, _MAX_EPS_SCALE = 8, 64
_STAGE_TOLERANCE, _MAX_ITERATIONS_PER_STAGE = 0.1, 12


class Solver(NamedTuple):
    matrix: Matrix
    anderson: AndersonState
    panels: Panels | None
    """`None` for row-major passes."""
    passes: PassContext
    cost: Floats
    plan: Floats


@jit_llvm_inline
def _dispatch_chunk(
    matrix: Matrix, panels: Any, cost: Floats, plan: Floats, task: int, chunk: int
) -> None:
    if panels is None:  # Numba compiles only one branch of such a test on an argument
        run_row_major_chunk(matrix, cost, plan, task, chunk)
    else:
        run_row_panel_chunk(matrix, panels, cost, plan, task, chunk)


@jit_numba_inline
def _run_chunk(solver: Solver, problem: int, task: int, chunk: int) -> None:
    offset = problem * solver.matrix.row_count * solver.matrix.column_count
    _dispatch_chunk(
        solver.matrix, solver.panels, solver.cost + offset, solver.plan + offset, task, chunk
    )


run_solver_pass = define_pass_runner(_run_chunk)


@jit_numba_inline
def _absorb_scalings(solver: Solver, problem: int, eps: Simd) -> None:
    """Moves the scalings into `absorbed_g`, sets `eps`, and c-transforms underflowed columns."""
    matrix, log_scaling = solver.matrix, solver.anderson.log_scaling
    b, g, length, old_eps = matrix.b, matrix.absorbed_g, matrix.column_vector_count, matrix.eps[0]
    for k in range(length):
        new_g = g[k] + old_eps * log_scaling[k]
        remainder = (log_scaling[k] - (new_g - g[k]) / old_eps) * (old_eps / eps)
        log_scaling[k], g[k] = select(abs(remainder) < MAX_STEP_LENGTH, remainder, 0), new_g
    matrix.eps[0] = eps
    run_solver_pass(solver, problem, COLUMN_MINIMA, AS_LEADER)
    for k in range(length):
        column_min = matrix.partials[k]
        for chunk in range(1, solver.passes.chunk_count):
            column_min = minimum(matrix.partials[chunk * length + k], column_min)
        increase = column_min + eps * log(b[k] + get_limits(b).denominator_floor)
        g[k] += select((b[k] > 0) & (increase > 0) & (increase < INF), increase, 0)
    mean = deviation = splat(b, 0)  # the native solver centres its potentials likewise
    for k in range(length):
        mean += b[k] * g[k]
    mean = horizontal_sum(mean)
    for k in range(length):
        deviation += b[k] * abs(g[k] - mean)
    mean = select(abs(mean) > horizontal_sum(deviation), mean, 0)
    for k in range(length):
        g[k] -= mean


@jit_numba_inline
def _evaluate_trial_point(solver: Solver, problem: int, task: int) -> tuple[float, float, float]:
    """Runs a sweep. Returns the dual, the column error and the largest |log-scaling|."""
    matrix, state = solver.matrix, solver.anderson
    b, v, sums, length = matrix.b, matrix.v, state.column_sums, matrix.column_vector_count
    dual = error = magnitude = splat(v, 0)
    for k in range(length):
        log_scaling = state.log_scaling[k] + state.search_direction[k]
        v[k] = exp(log_scaling)
        dual += b[k] * log_scaling
        magnitude = maximum(abs(log_scaling), magnitude)
    run_solver_pass(solver, problem, task, AS_LEADER)
    sum_chunks(matrix.partials, solver.passes.chunk_count, length, length, sums)
    for k in range(length):
        sums[k] *= v[k]
        error += abs(b[k] - sums[k])
    for k in range(matrix.row_vector_count):
        dual -= as_vectors(matrix.a)[k] * log(as_vectors(matrix.row_sums)[k])
    return (
        extract_lane(horizontal_sum(dual), 0),
        extract_lane(horizontal_sum(error), 0),
        extract_lane(horizontal_max(magnitude), 0),
    )


@jit_function
def _get_isolated_mass(matrix: Matrix, column_sums: VectorSpan) -> float:
    """The weight of the points that have no allowed pair."""
    total = splat(column_sums, 0)
    for k in range(matrix.row_vector_count):
        total += select(as_vectors(matrix.row_min)[k] < INF, 0, as_vectors(matrix.a)[k])
    for k in range(matrix.column_vector_count):
        total += select(column_sums[k] > 0, 0, matrix.b[k])
    return extract_lane(horizontal_sum(total), 0)


@jit_function
def run_iterations(
    solver: Solver, settings: Settings, problem: int, is_warm_start: bool
) -> tuple[float, int]:
    """Returns the column error, which is NaN if the problem is rejected, and the sweep count."""
    matrix, state, control = solver.matrix, solver.anderson, solver.passes.control
    log_scaling, step, direction = state.log_scaling, state.sinkhorn_step, state.search_direction
    b = matrix.b
    sums = state.column_sums
    length = matrix.column_vector_count
    limits = get_limits(matrix.b)
    is_fixed, max_iterations = settings.fixed_iterations, settings.max_iterations
    tolerance, size = settings.stopping_tolerance, matrix.row_count * matrix.column_count
    for k in range(length):
        log_scaling[k] = direction[k] = 0
    best_dual, is_accelerated, error, iteration = -INF, False, 0.0, 0
    point_count = int(np.int64(0))  # for a literal, Numba would compile the callee twice
    needs_absorption, task, target_eps = is_warm_start, BUILD, matrix.eps[0]
    eps_scale, may_raise_eps, stage_start = 1, True, 0
    while iteration < max_iterations and not is_cancelled(control, iteration * size):
        if needs_absorption:
            _absorb_scalings(solver, problem, target_eps * eps_scale)
            point_count, is_accelerated, task = 0, False, REBUILD
        dual, error, magnitude = _evaluate_trial_point(solver, problem, task)
        task, iteration = SWEEP, iteration + 1
        may_stop = not (is_fixed or eps_scale > 1)
        if may_stop and (not error > tolerance or iteration == max_iterations):
            break
        should_check = iteration == ISOLATED_POINT_CHECK_ITERATION and not is_fixed
        if should_check and _get_isolated_mass(matrix, sums) > tolerance:
            return math.nan, iteration
        if is_accelerated and not dual >= best_dual - 4 * limits.machine_epsilon * (1 + magnitude):
            for k in range(length):
                direction[k] = step[k]
            point_count, is_accelerated = 1, False
        else:
            best_dual, is_accelerated = dual, accept_and_extrapolate(state, b, length, point_count)
            point_count += not is_fixed
        next_magnitude = splat(b, 0)
        for k in range(length):
            next_magnitude = maximum(abs(log_scaling[k] + direction[k]), next_magnitude)
            if is_fixed:  # the denominator floor must not have changed the step
                has_underflowed = (b[k] > 0) & (sums[k] < 1e8 * limits.denominator_floor)
                next_magnitude = select(has_underflowed, INF, next_magnitude)
        needs_absorption = extract_lane(horizontal_max(next_magnitude), 0) > limits.max_log_scaling
        if needs_absorption and is_fixed:
            return math.nan, iteration
        has_iterations_left = max_iterations - iteration > 3 * _MAX_ITERATIONS_PER_STAGE
        may_raise_eps &= eps_scale < _MAX_EPS_SCALE and has_iterations_left
        if needs_absorption and may_raise_eps and error > 4 * _STAGE_TOLERANCE:
            eps_scale, stage_start = eps_scale * _EPS_GROWTH_FACTOR, iteration
        elif eps_scale > 1 and (
            not error > _STAGE_TOLERANCE or iteration - stage_start >= _MAX_ITERATIONS_PER_STAGE
        ):
            eps_scale, stage_start = eps_scale // _EPS_GROWTH_FACTOR, iteration
            may_raise_eps, needs_absorption = False, True
        if needs_absorption:
            for k in range(length):
                log_scaling[k] += step[k]
                direction[k] = 0
    if is_fixed:
        for k in range(length):
            matrix.v[k], sums[k] = exp(log_scaling[k] + direction[k]), b[k]
        error *= 0
    return error, iteration
