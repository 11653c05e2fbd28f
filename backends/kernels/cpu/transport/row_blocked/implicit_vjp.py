"""The gradients through a large converged plan, as in the native `implicit_vjp`.

The linear system on the columns is solved by conjugate gradients, at one pass for each step.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.transport.types import TransportGradients
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout
from sinkspec.backends.kernels.cpu.runtime.interrupts import poll_cancellation
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel, jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    count_lanes,
    extract_lane,
    horizontal_max,
    horizontal_sum,
    maximum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import store_vector
from sinkspec.backends.kernels.cpu.runtime.vector_math import FLUSH_SUBNORMALS, INF, set_flush_mode
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits
from sinkspec.backends.kernels.cpu.transport.records import NANOSECONDS_PER_ENTRY, Cotangents
from sinkspec.backends.kernels.cpu.transport.row_blocked.anderson import compute_weighted_dot
from sinkspec.backends.kernels.cpu.transport.row_blocked.implicit_vjp_passes import (
    APPLY,
    COLUMN_ERRORS,
    MATVEC,
    PREPARE,
    LinearSystem,
    PlanInputs,
    PullbackState,
    get_system_lengths,
    run_pullback_pass,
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


class ErrorEstimates(NamedTuple):
    """One number for each problem."""

    cost_margin: Floats
    """The fraction of the mass that carries the cost's gradient; 0 if the solver failed."""
    potential_error: Floats
    """In units of eps. It is written only if the weights are given."""


@jit_function
def _run_conjugate_gradients(state: PullbackState, problem: int) -> tuple[bool, float]:
    """Computes `solution`. Returns whether it converged, and the plan's mass.

    Each equation is divided by its column's sum.
    """
    system, chunk_count = state.system, state.passes.chunk_count
    sums, solution, residual = system.column_sums, system.solution, system.residual
    direction, matvec, length = system.search_direction, system.matvec, system.column_vector_count
    limits = get_limits(sums)
    sum_chunks(system.partials, chunk_count, 2 * length, length, sums)
    sum_chunks(system.partials + length, chunk_count, 2 * length, length, residual)
    mass = rhs_norm = splat(sums, 0)
    for k in range(length):
        mass, rhs_norm = mass + sums[k], rhs_norm + abs(residual[k])
    mass, rhs_norm = horizontal_sum(mass), horizontal_sum(rhs_norm)
    for k in range(length):
        sums[k] = select(sums[k] > limits.denominator_floor * mass, sums[k] / mass, 0)
        # Normalised, so that squares neither overflow nor underflow.
        rhs = select((sums[k] > 0) & (rhs_norm > 0), residual[k] / rhs_norm / sums[k], 0)
        solution[k], residual[k], direction[k] = 0, rhs, rhs
    error = compute_weighted_dot(sums, residual, residual, length)
    tolerance = (16 * limits.machine_epsilon) ** 2 * extract_lane(error, 0)
    # A factorisation takes about as long as this many steps.
    remaining_steps = 100 + min(system.row_count, system.column_count) // 2
    while extract_lane(error, 0) > tolerance and remaining_steps > 0:
        remaining_steps -= 1
        if chunk_count > 1 and poll_cancellation(state.passes.control):
            break
        run_pullback_pass(state, problem, MATVEC, AS_LEADER)
        sum_chunks(system.partials, chunk_count, 2 * length, length, matvec)
        nullspace_term = splat(sums, 0)  # constants are in the null space of the rest
        for k in range(length):
            nullspace_term += sums[k] * direction[k]
        nullspace_term = horizontal_sum(nullspace_term)
        for k in range(length):
            product = (1 + 10 * limits.machine_epsilon) * direction[k] - matvec[k] / mass / sums[k]
            matvec[k] = select(sums[k] > 0, product + nullspace_term, 0)
        step_length = error / compute_weighted_dot(sums, direction, matvec, length)
        for k in range(length):
            solution[k] += (step_length * rhs_norm / mass) * direction[k]
            residual[k] -= step_length * matvec[k]
        previous_error, error = error, compute_weighted_dot(sums, residual, residual, length)
        for k in range(length):
            direction[k] = residual[k] + (error / previous_error) * direction[k]
    return extract_lane(error + 0 * rhs_norm, 0) <= tolerance, extract_lane(mass, 0)


@jit_llvm_inline
def _get_cost_margin(system: LinearSystem, chunk_count: int) -> float:
    absolute_sum = square_sum = splat(system.partials, 0)
    for chunk in range(chunk_count):
        absolute_sum += system.partials[2 * chunk * system.column_vector_count]
        square_sum += system.partials[(2 * chunk + 1) * system.column_vector_count]
    norm = horizontal_sum(absolute_sum)
    return extract_lane(norm * (norm / horizontal_sum(square_sum)), 0)


@jit_kernel
def pull_back_plans(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[LinearSystem],
    schedule: ChunkSchedule,
    eps: float,
    inputs: PlanInputs,
    cotangents: Cotangents,
    gradients: TransportGradients,
    estimates: ErrorEstimates,
) -> None:
    if dispatch_to_openmp():
        return
    passes = build_pass_context(control, schedule)
    system = partition_workspace(memory, layout, 0 if passes.is_shared else worker)
    state = PullbackState(system, passes, inputs, cotangents.plan, gradients)
    solution, column_count = system.solution, system.column_count
    flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
    if passes.is_shared and worker:
        run_pullback_pass(state, UNUSED, UNUSED, AS_FOLLOWER)
        set_flush_mode(flush_mode)
        return
    problem = claim_item(control, worker, schedule.batch_size, NO_ITEM)
    while problem >= 0:
        cost_bar = cotangents.transport_cost[problem] if cotangents.transport_cost else 0.0
        objective_bar = cotangents.objective[problem] if cotangents.objective else 0.0
        system.entropy_bar[0], system.inverse_eps[0] = -eps * cost_bar, 1 / eps
        system.value_bar[0] = cost_bar + objective_bar
        run_pullback_pass(state, problem, PREPARE, AS_LEADER)
        is_solved, mass = _run_conjugate_gradients(state, problem)
        run_pullback_pass(state, problem, APPLY, AS_LEADER)
        cost_margin = _get_cost_margin(system, passes.chunk_count) / mass if is_solved else 0.0
        estimates.cost_margin[problem] = cost_margin
        b_bar = gradients.b + problem * column_count
        for k in range(system.column_vector_count):
            store_vector(b_bar, k * count_lanes(b_bar), column_count, solution[k])
        if inputs.b:
            system.mass[0], magnitude = mass, splat(solution, 0)
            run_pullback_pass(state, problem, COLUMN_ERRORS, AS_LEADER)
            is_solved, _ = _run_conjugate_gradients(state, problem)
            for k in range(system.column_vector_count):
                magnitude = maximum(abs(solution[k]), magnitude)
            error = extract_lane(horizontal_max(magnitude), 0) if is_solved else INF
            estimates.potential_error[problem] = error
        problem = claim_item(control, worker, schedule.batch_size, problem)
    signal_shutdown(control)
    set_flush_mode(flush_mode)


@lru_cache(maxsize=256)
def plan_launch(shape: Shape, dtype: np.dtype[Any]) -> LaunchPlan:
    schedule = schedule_chunks(shape, dtype.itemsize)
    return LaunchPlan(
        pull_back_plans(dtype.itemsize),
        dtype,
        plan_workspace(get_system_lengths(schedule, dtype.itemsize), dtype.itemsize),
        schedule,
        math.prod(shape) * NANOSECONDS_PER_ENTRY,
    )
