"""The kernels that solve large problems, with row-major or row-panel passes."""

import math
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel, jit_numba_inline
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_vectors,
    count_lanes,
    extract_lane,
    horizontal_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import load_vector, store_vector
from sinkspec.backends.kernels.cpu.runtime.vector_math import (
    FLUSH_SUBNORMALS,
    INF,
    log,
    set_flush_mode,
)
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.numerics import add_compensated, write_status
from sinkspec.backends.kernels.cpu.transport.records import (
    NANOSECONDS_PER_ENTRY,
    Problems,
    Results,
    Settings,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.anderson import (
    AndersonState,
    get_anderson_lengths,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.iteration import (
    Solver,
    run_iterations,
    run_solver_pass,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import (
    FINISH,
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
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.row_panel import Panels, get_panel_lengths
from sinkspec.spec.result import PADDING_POTENTIAL
from sinkspec.spec.rules import Shape


class Workspace(NamedTuple):
    matrix: Matrix
    anderson: AndersonState
    panels: Panels


@jit_numba_inline
def _write_solution(
    solver: Solver, problem: int, f: Floats, g: Floats
) -> tuple[float, float, float]:
    """Writes the plan and the potentials. Returns the transport cost, objective and row error."""
    matrix = solver.matrix
    a, u, row_sums = as_vectors(matrix.a), as_vectors(matrix.u), as_vectors(matrix.row_sums)
    row_potential, column_potential = as_vectors(matrix.row_min), matrix.absorbed_g
    eps, mass, lane_count = matrix.eps[0], matrix.mass[0], count_lanes(a)
    for k in range(matrix.row_vector_count):
        u[k] = select(a[k] > 0, a[k] / row_sums[k], 0)
    run_solver_pass(solver, problem, FINISH, AS_LEADER)
    total_cost = row_moment = column_moment = error = splat(a, 0)
    cost_compensation = moment_compensation = splat(a, 0)
    for k in range(matrix.row_vector_count):
        row_sum = select(a[k] > 0, row_sums[k], 0)
        row_potential[k] = select(a[k] > 0, row_potential[k] + eps * (log(u[k]) + log(mass)), 0)
        row_cost = select(a[k] > 0, as_vectors(matrix.row_costs)[k], 0)
        total_cost, cost_compensation = add_compensated(total_cost, cost_compensation, row_cost)
        row_moment, moment_compensation = add_compensated(
            row_moment, moment_compensation, row_sum * row_potential[k]
        )
        error += abs(row_sum - a[k])
    for k in range(matrix.column_vector_count):
        column_potential[k] += eps * log(matrix.v[k])
        column_moment += solver.anderson.column_sums[k] * column_potential[k]
    gauge = 0.5 * horizontal_sum(row_moment - column_moment)
    for k in range(matrix.row_vector_count):
        potential = select(a[k] > 0, row_potential[k] - gauge, PADDING_POTENTIAL)
        store_vector(f, k * lane_count, matrix.row_count, potential)
    for k in range(matrix.column_vector_count):
        potential = select(matrix.b[k] > 0, column_potential[k] + gauge, PADDING_POTENTIAL)
        store_vector(g, k * lane_count, matrix.column_count, potential)
    return (
        extract_lane(mass * horizontal_sum(total_cost), 0),
        extract_lane(mass * horizontal_sum(row_moment + column_moment), 0),
        extract_lane(horizontal_sum(error), 0),
    )


def _define_kernel(uses_panels: bool) -> Any:
    """Each kind of pass has its own kernel, so that a call compiles only the one it needs."""

    def solve_matrices(
        worker: int,
        control: Int64s,
        memory: Floats,
        layout: Layout[Workspace],
        schedule: ChunkSchedule,
        settings: Settings,
        problems: Problems,
        results: Results,
    ) -> None:
        if dispatch_to_openmp():
            return
        passes = build_pass_context(control, schedule)
        workspace = partition_workspace(memory, layout, 0 if passes.is_shared else worker)
        matrix, panels = workspace.matrix, workspace.panels if uses_panels else None
        solver = Solver(matrix, workspace.anderson, panels, passes, problems.cost, results.plan)
        row_count, column_count = matrix.row_count, matrix.column_count
        f, g = (results.g, results.f) if schedule.is_transposed else (results.f, results.g)
        flush_mode = set_flush_mode(FLUSH_SUBNORMALS)
        if passes.is_shared and worker:
            run_solver_pass(solver, UNUSED, UNUSED, AS_FOLLOWER)
            set_flush_mode(flush_mode)
            return
        problem = claim_item(control, worker, schedule.batch_size, NO_ITEM)
        while problem >= 0:
            a_mass, b_mass, is_valid = load_weights(matrix, problems, problem, settings.mass_tol)
            eps = problems.eps[problem] if problems.eps else settings.eps
            matrix.eps[0], matrix.mass[0] = eps, b_mass if schedule.is_transposed else a_mass
            for k in range(matrix.column_vector_count):
                matrix.absorbed_g[k] = 0
                if problems.init_g:
                    init_g = problems.init_g + problem * column_count
                    matrix.absorbed_g[k] = load_vector(init_g, k * count_lanes(g), column_count)
            transport_cost = objective = residual = math.nan
            sweep_count = 0
            if is_valid and 0 < eps < INF:
                residual, sweep_count = run_iterations(
                    solver, settings, problem, bool(problems.init_g)
                )
                transport_cost, objective, row_error = _write_solution(
                    solver, problem, f + problem * row_count, g + problem * column_count
                )
                residual += row_error + 0 * objective  # NaN unless that is finite
            results.transport_cost[problem], results.objective[problem] = transport_cost, objective
            results.residual[problem] = residual
            write_status(results, problem, sweep_count, settings.tol)
            problem = claim_item(control, worker, schedule.batch_size, problem)
        signal_shutdown(control)
        set_flush_mode(flush_mode)

    return jit_kernel(solve_matrices)


_solve_row_major, _solve_row_panels = _define_kernel(False), _define_kernel(True)


def plan_launch(
    shape: Shape, dtype: np.dtype[Any], is_transposed: bool, uses_panels: bool
) -> LaunchPlan:
    """Only row panels can read a transposed matrix."""
    itemsize = dtype.itemsize
    schedule = schedule_chunks(shape, itemsize, is_transposed and uses_panels)
    matrix = get_matrix_lengths(schedule, itemsize)
    panels = get_panel_lengths(schedule, itemsize) if uses_panels else Panels(False, 0, 0)
    lengths = Workspace(matrix, get_anderson_lengths(matrix.column_vector_count), panels)
    return LaunchPlan(
        (_solve_row_panels if uses_panels else _solve_row_major)(itemsize),
        dtype,
        plan_workspace(lengths, itemsize),
        schedule,
        math.prod(shape) * NANOSECONDS_PER_ENTRY,
    )
