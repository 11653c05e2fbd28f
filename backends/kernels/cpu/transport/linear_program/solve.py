"""Validates each problem, solves it by `basic_solution`, and writes its results."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numba
import numpy as np

from sinkspec.backends.algorithms.fallback import run_fallback
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.linear_program import build_unsolved_result
from sinkspec.backends.algorithms.transport.types import SolveOptions, TransportInputs
from sinkspec.backends.kernels.cpu.runtime.annotations import Doubles, Floats, Int64s, Layout
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan, launch_kernel
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_small_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.cpu.transport.linear_program.assignment import (
    Assignment,
    get_assignment_lengths,
)
from sinkspec.backends.kernels.cpu.transport.linear_program.basic_solution import (
    Side,
    Support,
    advance_span,
    find_minimum,
    run_assignment,
    run_network_simplex,
    verify_optimality,
)
from sinkspec.backends.kernels.cpu.transport.linear_program.network_simplex import (
    Network,
    get_network_lengths,
)
from sinkspec.backends.kernels.cpu.transport.numerics import add_compensated, write_status
from sinkspec.backends.kernels.cpu.transport.records import (
    Problems,
    Results,
    Settings,
    build_settings,
    get_strided_weights,
)
from sinkspec.spec.result import PADDING_POTENTIAL, SinkhornResult
from sinkspec.spec.rules import Shape

_NANOSECONDS_PER_ENTRY = 15
# A smaller residual is a rounding error, and no evidence of infeasibility.
_ROUNDING_RESIDUAL = 1e-12
# Marks omitted weights. Interpreted code cannot test an array for null.
_UNIFORM_STRIDE = -1
_FLOAT64 = np.dtype(np.float64)


class _Schedule(NamedTuple):
    row_count: int
    column_count: int
    item_count: int
    grain_size: int


class _Workspace(NamedTuple):
    a: Doubles
    b: Doubles
    row_indices: Int64s
    column_indices: Int64s
    marginal: Doubles
    support: Support
    assignment: Assignment
    network: Network


@jit_function
def _load_weights(weights: Doubles, stride: int, problem: int, side: Side) -> float:
    """Normalises the weights. Returns their mass, which is NaN if one is negative."""
    mass = compensation = 0.0
    for k in range(side.size):
        side.weights[k] = weight = (
            1.0 if stride == _UNIFORM_STRIDE else weights[problem * stride + k]
        )
        mass, compensation = add_compensated(
            mass, compensation, weight if weight >= 0 else math.nan
        )
    for k in range(side.size):
        side.weights[k] /= mass
        side.potential[k] = 0
    return mass


@jit_function
def _measure_marginal(
    side: Side, indices: Int64s, support: Support, count: int, sums: Doubles
) -> tuple[float, float]:
    """The error of the plan's sums on `side`, and half the mean of its potential."""
    for k in range(side.size):
        sums[k] = 0
    for k in range(count):
        sums[indices[k]] += support.values[k]
    error = moment = 0.0
    for k in range(side.size):
        error += abs(sums[k] - side.weights[k])
        moment += sums[k] * side.potential[k] / 2 if side.weights[k] > 0 else 0.0
    return error, moment


@jit_function
def _shift_potential(side: Side, shift: float) -> None:
    for k in range(side.size):
        side.potential[k] = side.potential[k] + shift if side.weights[k] > 0 else PADDING_POTENTIAL


@jit_function
def _solve_problem(
    control: Int64s,
    workspace: _Workspace,
    schedule: _Schedule,
    settings: Settings,
    problems: Problems,
    results: Results,
    problem: int,
) -> None:
    """The residual is NaN for a problem that is invalid, empty or infeasible."""
    row_count, column_count, support = schedule.row_count, schedule.column_count, workspace.support
    cost = advance_span(problems.cost, problem * row_count * column_count)
    f = advance_span(results.f, problem * row_count)
    g = advance_span(results.g, problem * column_count)
    rows = Side(row_count, column_count, workspace.a, f, workspace.row_indices)
    columns = Side(column_count, 1, workspace.b, g, workspace.column_indices)

    results.residual[problem] = math.nan
    mass = _load_weights(problems.a, problems.a_stride, problem, rows)
    b_mass = _load_weights(problems.b, problems.b_stride, problem, columns)
    has_a, has_b = problems.a_stride != _UNIFORM_STRIDE, problems.b_stride != _UNIFORM_STRIDE
    mass = mass if has_a else b_mass if has_b else 1.0
    b_mass = b_mass if has_b else mass
    if not (abs(mass - b_mass) <= settings.mass_tol * max(mass, b_mass) < INF and mass > 0):
        return
    for i in range(row_count):
        if rows.weights[i] > 0:
            f[i] = find_minimum(advance_span(cost, i * column_count), g, workspace.b, column_count)
            if not abs(f[i]) < INF or is_cancelled(control, i * column_count):
                return

    count = run_assignment(cost, rows, columns, support, workspace.assignment, control)
    is_optimal = count > 0 and verify_optimality(cost, rows, columns, support, count, control)
    if not is_optimal:
        count = run_network_simplex(cost, rows, columns, support, workspace.network, control)
        is_optimal = count > 0 and verify_optimality(cost, rows, columns, support, count, control)
    sums = workspace.marginal
    row_error, row_moment = _measure_marginal(rows, support.rows, support, count, sums)
    column_error, column_moment = _measure_marginal(columns, support.columns, support, count, sums)
    if count == 0 or row_error + column_error > max(settings.tol, _ROUNDING_RESIDUAL):
        return

    plan, value = advance_span(results.plan, problem * row_count * column_count), 0.0
    for i in range(row_count):
        if is_cancelled(control, i * column_count):
            return
        for k in range(i * column_count, (i + 1) * column_count):
            plan[k] = 0
    for k in range(count):
        offset = support.rows[k] * column_count + support.columns[k]
        plan[offset] = mass * support.values[k]
        value += support.values[k] * cost[offset]
    _shift_potential(rows, column_moment - row_moment)
    _shift_potential(columns, row_moment - column_moment)
    results.transport_cost[problem] = results.objective[problem] = mass * value
    results.residual[problem] = row_error + column_error
    write_status(results, problem, 0.0, settings.tol if is_optimal else -1.0)


@jit_kernel
def _solve_batch(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[_Workspace],
    schedule: _Schedule,
    settings: Settings,
    problems: Problems,
    results: Results,
) -> None:
    if dispatch_to_openmp():
        return
    workspace = partition_workspace(memory, layout, worker)
    item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, NO_ITEM)
    while item >= 0:
        _solve_problem(control, workspace, schedule, settings, problems, results, item)
        item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, item)


@np.errstate(all="ignore")
def _interpret_batch(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[_Workspace],
    schedule: _Schedule,
    settings: Settings,
    problems: Problems,
    results: Results,
) -> None:
    """`_solve_batch` on one thread, for when Numba's JIT is disabled."""
    workspace = partition_workspace(memory, layout, worker)
    problems = Problems._make(x.reshape(-1) if isinstance(x, np.ndarray) else x for x in problems)
    results = Results(*[x.reshape(-1) for x in results])
    for problem in range(schedule.item_count):
        _solve_problem(control, workspace, schedule, settings, problems, results, problem)


@lru_cache(maxsize=256)
def _plan_launch(shape: Shape, options: SolveOptions) -> tuple[LaunchPlan, Settings]:
    row_count, column_count = shape[-2:]
    node_count = row_count + column_count
    lengths = _Workspace(
        a=row_count,
        b=column_count,
        row_indices=row_count,
        column_indices=column_count,
        marginal=max(row_count, column_count),
        support=Support(rows=node_count, columns=node_count, values=node_count),
        assignment=get_assignment_lengths(row_count if row_count == column_count else 0),
        network=get_network_lengths(row_count, column_count),
    )
    grain_size = 1 + 2048 // (row_count * column_count)
    schedule = _Schedule(row_count, column_count, math.prod(shape[:-2]), grain_size)
    if numba.config.DISABLE_JIT:
        kernel, nanoseconds = _interpret_batch, 0  # which selects one thread
    else:
        kernel = _solve_batch(_FLOAT64.itemsize)
        nanoseconds = math.prod(shape) * _NANOSECONDS_PER_ENTRY
    layout = plan_workspace(lengths, _FLOAT64.itemsize)
    plan = LaunchPlan(kernel, _FLOAT64, layout, schedule, nanoseconds)
    return plan, build_settings(shape, _FLOAT64, options)


def _get_float64_weights(weights: Array | None) -> tuple[Array | None, int]:
    if weights is None:
        return None, _UNIFORM_STRIDE
    weights, stride = get_strided_weights(weights)
    return np.asarray(weights, np.float64), stride


def _solve_in_float64(
    result: SinkhornResult[Any], inputs: TransportInputs, options: SolveOptions
) -> None:
    cost = np.ascontiguousarray(inputs.cost, np.float64)
    (a, a_stride), (b, b_stride) = _get_float64_weights(inputs.a), _get_float64_weights(inputs.b)
    plan, settings = _plan_launch(cost.shape, options)
    launch_kernel(plan, settings, Problems(cost, a, a_stride, b, b_stride, None, None), result)


def solve_linear_programs(
    result: SinkhornResult[Any], inputs: TransportInputs, options: SolveOptions
) -> None:
    if not inputs.cost.size:
        return
    if inputs.cost.dtype == _FLOAT64:
        _solve_in_float64(result, inputs, options)
    else:
        wide_result = SinkhornResult(
            *[np.empty(y.shape) if y.dtype.kind == "f" else y for y in result]
        )
        _solve_in_float64(wide_result, inputs, options)
        with np.errstate(all="ignore"):  # the results of unsolved problems are uninitialized
            for output, wide_output in zip(result, wide_result, strict=True):
                output[...] = wide_output
    mask = np.isnan(result.residual)
    reason = "linear programs that are invalid, empty or infeasible"
    run_fallback(NUMPY_OPS, mask, build_unsolved_result, inputs, result, options, reason)
