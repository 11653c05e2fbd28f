"""Backpropagation through a fixed number of sweeps, as in the native `fixed_sweeps_vjp`."""

import math
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.transport.types import TransportGradients
from sinkspec.backends.kernels.cpu.runtime.annotations import (
    Floats,
    Int64s,
    Layout,
    Simd,
    VectorSpan,
)
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel, jit_numba_inline
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    any_lane,
    as_vectors,
    count_lanes,
    extract_lane,
    horizontal_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import store_vector
from sinkspec.backends.kernels.cpu.runtime.vector_math import FLUSH_SUBNORMALS, set_flush_mode
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits
from sinkspec.backends.kernels.cpu.transport.records import (
    NANOSECONDS_PER_ENTRY,
    Cotangents,
    Problems,
    Settings,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.fixed_sweeps_passes import (
    APPLY_FACTORS,
    BUILD_AND_SWEEP,
    MAX_FACTOR_COUNT,
    PULL_BACK_SWEEP,
    REPEAT_SWEEP,
    SEED,
    TASK_COUNT,
    SweepState,
    Tape,
    get_tape_lengths,
    run_sweep_pass,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import (
    Matrix,
    get_matrix_lengths,
    load_weights,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import (
    AS_FOLLOWER,
    AS_LEADER,
    UNUSED,
    ChunkSchedule,
    build_pass_context,
    schedule_chunks,
    signal_shutdown,
    sum_chunks,
)
from sinkspec.spec.rules import Shape


class Workspace(NamedTuple):
    matrix: Matrix
    tape: Tape


@jit_numba_inline
def _run_summing_pass(state: SweepState, problem: int, task: int, totals: VectorSpan) -> None:
    run_sweep_pass(state, problem, task, AS_LEADER)
    length = state.matrix.column_vector_count
    sum_chunks(state.matrix.partials, state.passes.chunk_count, length, length, totals)


@jit_function
def _run_forward_sweeps(state: SweepState, problem: int, sweep_count: int) -> bool:
    """Records `v_history`. Returns whether the sweeps are accurate without the log domain."""
    matrix, tape = state.matrix, state.tape
    b = matrix.b
    sums = tape.column_sums
    length = matrix.column_vector_count
    limits = get_limits(matrix.b)
    max_scaling = math.exp(limits.max_log_scaling)
    for k in range(length):
        matrix.v[k], matrix.absorbed_g[k] = 1, 0
    for sweep in range(sweep_count):
        if is_cancelled(state.passes.control, sweep * matrix.row_count * matrix.column_count):
            return False
        _run_summing_pass(state, problem, REPEAT_SWEEP if sweep else BUILD_AND_SWEEP, sums)
        for k in range(length):
            tape.v_history[sweep * length + k] = previous_v = matrix.v[k]
            matrix.v[k] = v = select(b[k] > 0, b[k] / sums[k], 1)
            is_accurate = (v < max_scaling) & (v > 1 / max_scaling)
            is_accurate &= previous_v * sums[k] > 1e8 * limits.denominator_floor
            if any_lane((b[k] > 0) & ~is_accurate):
                return False
    return True


@jit_function
def _run_backward_sweeps(state: SweepState, problem: int, sweep_count: int) -> Simd:
    """Returns the cotangent of the mass's logarithm."""
    matrix, tape = state.matrix, state.tape
    b, v, v_bar, length = matrix.b, matrix.v, tape.v_bar, matrix.column_vector_count
    mass_bar, factor_count, size = splat(b, 0), 0, matrix.row_count * matrix.column_count
    for k in range(matrix.row_vector_count):
        tape.u_bar[k] = tape.a_bar[k] = 0
    _run_summing_pass(state, problem, SEED, v_bar)
    for k in range(length):
        tape.b_bar[k] = 0
        mass_bar += v_bar[k]
    for sweep in range(sweep_count - 1, -1, -1):
        if is_cancelled(state.passes.control, (sweep_count - sweep) * size):
            break
        for k in range(length):
            factors = (
                tape.column_factors + (k - k % 2) * MAX_FACTOR_COUNT + k % 2 + 2 * factor_count
            )
            tape.b_bar[k] += v_bar[k]
            factors[0] = tape.column_sums[k] = select(b[k] > 0, v[k] * v_bar[k] / b[k], 0)
            factors[2] = v[k] = tape.v_history[sweep * length + k]
        _run_summing_pass(state, problem, PULL_BACK_SWEEP + TASK_COUNT * factor_count, v_bar)
        for k in range(length):
            v_bar[k] *= -v[k]
        for k in range(matrix.row_vector_count):
            tape.a_bar[k] += tape.u_bar[k]
            tape.u_bar[k] = 0
        factor_count += 2
        if factor_count == MAX_FACTOR_COUNT or sweep == 0:
            run_sweep_pass(state, problem, APPLY_FACTORS + TASK_COUNT * factor_count, AS_LEADER)
            factor_count = 0
    return horizontal_sum(mass_bar)


@jit_function
def _pull_back_normalization(
    weights: VectorSpan, bar: VectorSpan, size: int, mass_bar: Simd, mass: float, output: Floats
) -> None:
    """From `bar`, the cotangent of `log(weights)`, to the gradient in the caller's weights."""
    total, length = splat(bar, 0), (size + count_lanes(bar) - 1) // count_lanes(bar)
    for k in range(length):
        total += bar[k]
    mass_bar -= horizontal_sum(total)
    for k in range(length):
        gradient = select(weights[k] > 0, (bar[k] / weights[k] + mass_bar) / mass, 0)
        store_vector(output, k * count_lanes(bar), size, gradient)


@jit_kernel
def pull_back_sweeps(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[Workspace],
    schedule: ChunkSchedule,
    settings: Settings,
    problems: Problems,
    cotangents: Cotangents,
    gradients: TransportGradients,
    rejections: Floats,
) -> None:
    """`rejections` is NaN for the problems that are invalid or need the log domain."""
    if dispatch_to_openmp():
        return
    passes = build_pass_context(control, schedule)
    matrix, tape = partition_workspace(memory, layout, 0 if passes.is_shared else worker)
    state = SweepState(matrix, tape, passes, problems.cost, cotangents.plan, gradients.cost)
    row_count, column_count = matrix.row_count, matrix.column_count
    flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
    if passes.is_shared and worker:
        run_sweep_pass(state, UNUSED, UNUSED, AS_FOLLOWER)
        set_flush_mode(flush_mode)
        return
    problem = claim_item(control, worker, schedule.batch_size, NO_ITEM)
    while problem >= 0:
        mass, _, is_valid = load_weights(matrix, problems, problem, settings.mass_tol)
        objective_bar = cotangents.objective[problem] if cotangents.objective else 0.0
        cost_bar = cotangents.transport_cost[problem] if cotangents.transport_cost else 0.0
        matrix.eps[0], matrix.mass[0] = settings.eps, mass
        tape.entropy_bar[0] = settings.eps * objective_bar
        tape.value_bar[0] = objective_bar + cost_bar
        rejections[problem] = math.nan
        if is_valid and _run_forward_sweeps(state, problem, settings.max_iterations):
            mass_bar = _run_backward_sweeps(state, problem, settings.max_iterations)
            a, a_gradient = as_vectors(matrix.a), gradients.a + problem * row_count
            _pull_back_normalization(a, tape.a_bar, row_count, mass_bar, mass, a_gradient)
            b_mass_bar = 0 * mass_bar if problems.a else mass_bar  # the mass is `a`'s, if given
            b, b_gradient = matrix.b, gradients.b + problem * column_count
            _pull_back_normalization(b, tape.b_bar, column_count, b_mass_bar, mass, b_gradient)
            rejections[problem] = 0 * extract_lane(mass_bar, 0)
        problem = claim_item(control, worker, schedule.batch_size, problem)
    signal_shutdown(control)
    set_flush_mode(flush_mode)


def plan_launch(shape: Shape, dtype: np.dtype[Any], sweep_count: int) -> LaunchPlan:
    schedule = schedule_chunks(shape, dtype.itemsize)
    matrix = get_matrix_lengths(schedule, dtype.itemsize)
    return LaunchPlan(
        pull_back_sweeps(dtype.itemsize),
        dtype,
        plan_workspace(Workspace(matrix, get_tape_lengths(matrix, sweep_count)), dtype.itemsize),
        schedule,
        math.prod(shape) * NANOSECONDS_PER_ENTRY * (1 + sweep_count / 4),
    )
