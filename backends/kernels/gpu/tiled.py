"""Large problems: many programs share the rows of each, and read the cost once in a sweep.

A sweep is two launches. `scale_chunk_kernel` stores each chunk's column sums, and
`update_state_kernel` adds them in a fixed order, so results are reproducible bit for bit. The
programs of a finished problem return at once.
"""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl

from sinkspec.backends.kernels.gpu.anderson import (
    SolverState,
    get_final_point,
    get_trial_point,
    initialize_state,
    is_unfinished,
    update_state,
)
from sinkspec.backends.kernels.gpu.runtime import GpuRuntime
from sinkspec.backends.kernels.gpu.tiles import (
    ColumnSolution,
    Problems,
    ProblemScalars,
    Results,
    RowTotals,
    arange_along,
    compute_problem_scalars,
    finish_rows,
    get_sum_floor,
    get_tile_offsets,
    load_a,
    load_b,
    load_cost,
    load_settings,
    scale_rows,
    store_potentials,
    store_results,
    sum_over_cols,
    sum_over_rows,
)
from sinkspec.backends.kernels.integers import ceil_divide

_N_STATE_VECTORS, _N_STATE_SCALARS, _N_TOTALS = tl.constexpr(7), tl.constexpr(8), tl.constexpr(3)


class Workspace(NamedTuple):
    """What the launches pass to each other."""

    is_active_ptr: tl.tensor
    vectors_ptr: tl.tensor
    """The fields of `SolverState` that have columns."""
    scalars_ptr: tl.tensor
    """Its other fields, and then `ProblemScalars`."""
    sums_ptr: tl.tensor
    totals_ptr: tl.tensor
    """Each chunk's ⟨a, f⟩, or its `RowTotals`."""
    f_ptr: tl.tensor
    """Before the gauge is known."""
    n_chunks: int
    n_chunk_rows: int


def allocate_workspace(
    runtime: GpuRuntime, problems: Problems, dtype: str, n_chunk_rows: int, block_cols: int
) -> Workspace:
    allocate, n_problems = partial(runtime.allocate_array, problems.cost_ptr), problems.n_problems
    n_chunks = ceil_divide(problems.n_rows, n_chunk_rows)
    return Workspace(
        is_active_ptr=allocate((n_problems,), "int32"),
        vectors_ptr=allocate((n_problems, _N_STATE_VECTORS.value, block_cols), "float64"),
        scalars_ptr=allocate((n_problems, _N_STATE_SCALARS.value), "float64"),
        sums_ptr=allocate((n_problems, n_chunks, block_cols), dtype),
        totals_ptr=allocate((n_problems, n_chunks, _N_TOTALS.value), "float64"),
        f_ptr=allocate((n_problems, problems.n_rows), "float64"),
        n_chunks=n_chunks,
        n_chunk_rows=n_chunk_rows,
    )


@triton.jit
def _locate_state(workspace: Workspace, problem: tl.tensor, BLOCK_COLS: tl.constexpr) -> tl.tuple:
    """The problem's batch index and columns, and the pointers to its vectors and scalars."""
    batch_index, cols = problem.to(tl.int64) + arange_along(0, 1), arange_along(2, BLOCK_COLS)
    vector_ptrs = workspace.vectors_ptr + batch_index * _N_STATE_VECTORS * BLOCK_COLS + cols
    return batch_index, cols, vector_ptrs, workspace.scalars_ptr + batch_index * _N_STATE_SCALARS


@triton.jit
def _store_state(
    state: SolverState, vector_ptrs: tl.tensor, scalar_ptrs: tl.tensor, BLOCK_COLS: tl.constexpr
) -> None:
    for k in tl.static_range(_N_STATE_VECTORS):
        tl.store(vector_ptrs + k * BLOCK_COLS, state[k].to(tl.float64))
    tl.store(scalar_ptrs, state.dual)
    tl.store(scalar_ptrs + 1, state.error.to(tl.float64))
    tl.store(scalar_ptrs + 2, state.is_accelerated.to(tl.float64))
    tl.store(scalar_ptrs + 3, state.n_iterations.to(tl.float64))


@triton.jit
def _load_state(
    problems: Problems, vector_ptrs: tl.tensor, scalar_ptrs: tl.tensor, BLOCK_COLS: tl.constexpr
) -> tl.tuple:
    """The `SolverState` and the `ProblemScalars`."""
    dtype: tl.constexpr = problems.cost_ptr.dtype.element_ty
    state = SolverState(
        tl.load(vector_ptrs),
        tl.load(vector_ptrs + BLOCK_COLS).to(dtype),
        tl.load(vector_ptrs + 2 * BLOCK_COLS).to(dtype),
        tl.load(vector_ptrs + 3 * BLOCK_COLS).to(dtype),
        tl.load(vector_ptrs + 4 * BLOCK_COLS).to(dtype),
        tl.load(vector_ptrs + 5 * BLOCK_COLS).to(dtype),
        tl.load(vector_ptrs + 6 * BLOCK_COLS).to(dtype),
        tl.load(scalar_ptrs),
        tl.load(scalar_ptrs + 1).to(dtype),
        tl.load(scalar_ptrs + 2) != 0,
        tl.load(scalar_ptrs + 3).to(tl.int32),
    )
    scalars = ProblemScalars(
        tl.load(scalar_ptrs + 4).to(dtype),
        tl.load(scalar_ptrs + 5).to(dtype),
        tl.load(scalar_ptrs + 6).to(dtype),
        tl.load(scalar_ptrs + 7).to(dtype),
    )
    return state, scalars


@triton.jit
def _sum_chunks(
    workspace: Workspace,
    batch_index: tl.tensor,
    N_TOTALS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tuple:
    """The column sums, and the first `N_TOTALS` of the three totals, over a problem's chunks."""
    sums = tl.zeros((1, BLOCK_CHUNKS, BLOCK_COLS), tl.float64)
    totals = tl.zeros((1, BLOCK_CHUNKS, 4), tl.float64)
    fields, start = arange_along(2, 4), 0
    while start < workspace.n_chunks:
        chunks = start + arange_along(1, BLOCK_CHUNKS)
        offsets, mask = batch_index * workspace.n_chunks + chunks, chunks < workspace.n_chunks
        sum_ptrs = workspace.sums_ptr + offsets * BLOCK_COLS + arange_along(2, BLOCK_COLS)
        sums += tl.load(sum_ptrs, mask, 0.0)
        total_ptrs = workspace.totals_ptr + offsets * _N_TOTALS + fields
        totals += tl.load(total_ptrs, mask & (fields < N_TOTALS), 0.0)
        start += BLOCK_CHUNKS
    totals = sum_over_rows(totals)
    return (
        sum_over_rows(sums).to(workspace.sums_ptr.dtype.element_ty),
        sum_over_cols(tl.where(fields == 0, totals, 0.0)),
        sum_over_cols(tl.where(fields == 1, totals, 0.0)),
        sum_over_cols(tl.where(fields == 2, totals, 0.0)),
    )


@triton.jit
def initialize_state_kernel(
    problems: Problems, workspace: Workspace, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    batch_index, cols, vector_ptrs, scalar_ptrs = _locate_state(
        workspace, tl.program_id(0), BLOCK_COLS
    )
    scalars = compute_problem_scalars(problems, batch_index, BLOCK_ROWS * BLOCK_COLS, BLOCK_COLS)
    b = load_b(problems, batch_index, cols, scalars)
    state = initialize_state(problems, batch_index, cols, b)
    _store_state(state, vector_ptrs, scalar_ptrs, BLOCK_COLS)
    for k in tl.static_range(4):
        tl.store(scalar_ptrs + 4 + k, scalars[k].to(tl.float64))
    tl.store(workspace.is_active_ptr + batch_index, 1)


@triton.jit
def scale_chunk_kernel(
    problems: Problems,
    workspace: Workspace,
    plan_ptr: tl.tensor,
    FIXED_ITERATIONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """Scales one chunk of rows into the final plan, or without `plan_ptr` at the trial point."""
    pid = tl.program_id(0).to(tl.int64)
    problem = pid // workspace.n_chunks
    if plan_ptr is None:  # noqa: SIM102 (this is tested at compile time, the next at run time)
        if tl.load(workspace.is_active_ptr + problem) == 0:
            return
    batch_index, cols, vector_ptrs, scalar_ptrs = _locate_state(workspace, problem, BLOCK_COLS)
    state, scalars = _load_state(problems, vector_ptrs, scalar_ptrs, BLOCK_COLS)
    b = load_b(problems, batch_index, cols, scalars)
    g = get_trial_point(state, scalars.eps) if plan_ptr is None else state.g
    _, factor = get_final_point(state, scalars.eps, FIXED_ITERATIONS)

    sums = tl.zeros((1, BLOCK_ROWS, BLOCK_COLS), b.dtype)
    duals = tl.zeros((1, BLOCK_ROWS, 1), tl.float64)
    transport_cost = tl.zeros((1, 1, 1), tl.float64)
    moment, error = transport_cost, transport_cost
    start = pid % workspace.n_chunks * workspace.n_chunk_rows
    stop = tl.minimum(start + workspace.n_chunk_rows, problems.n_rows)
    while start < stop:
        rows = start + arange_along(1, BLOCK_ROWS)
        a = load_a(problems, batch_index, rows, scalars)
        offsets, mask = get_tile_offsets(problems, batch_index, rows, cols)
        cost = load_cost(problems.cost_ptr + offsets, mask, a, b)
        plan, f = scale_rows(cost, a, g, scalars.eps)
        if plan_ptr is None:
            duals += a * f
            plan += get_sum_floor(cost, load_settings(problems))
        else:
            plan *= factor
            tl.store(plan_ptr + offsets, plan * scalars.mass, mask)
            f, totals = finish_rows(cost, a, plan, f, scalars)
            f_ptrs = workspace.f_ptr + batch_index * problems.n_rows + rows
            tl.store(f_ptrs, f, rows < problems.n_rows)
            transport_cost += totals.transport_cost
            moment, error = moment + totals.moment, error + totals.error
        sums += plan
        start += BLOCK_ROWS

    tl.store(workspace.sums_ptr + pid * BLOCK_COLS + cols, sum_over_rows(sums))
    total_ptrs = workspace.totals_ptr + pid * _N_TOTALS + arange_along(0, 1)
    if plan_ptr is None:
        tl.store(total_ptrs, sum_over_rows(duals))
    else:
        tl.store(total_ptrs, transport_cost)
        tl.store(total_ptrs + 1, moment)
        tl.store(total_ptrs + 2, error)


@triton.jit(do_not_specialize=["max_iterations"])
def update_state_kernel(
    problems: Problems,
    workspace: Workspace,
    max_iterations: int,
    FIXED_ITERATIONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    if tl.load(workspace.is_active_ptr + tl.program_id(0)) == 0:
        return
    batch_index, cols, vector_ptrs, scalar_ptrs = _locate_state(
        workspace, tl.program_id(0), BLOCK_COLS
    )
    state, scalars = _load_state(problems, vector_ptrs, scalar_ptrs, BLOCK_COLS)
    settings, b = load_settings(problems), load_b(problems, batch_index, cols, scalars)
    sums, dual, _, _ = _sum_chunks(workspace, batch_index, 1, BLOCK_ROWS, BLOCK_COLS)
    state = update_state(
        state, settings, max_iterations, scalars.eps, b, sums, dual, FIXED_ITERATIONS
    )
    tl.debug_barrier()  # every warp must have read the state before one overwrites it
    _store_state(state, vector_ptrs, scalar_ptrs, BLOCK_COLS)
    is_active_ptrs = workspace.is_active_ptr + batch_index
    tl.store(is_active_ptrs, is_unfinished(state, settings, max_iterations).to(tl.int32))


@triton.jit
def store_results_kernel(
    problems: Problems,
    workspace: Workspace,
    results: Results,
    FIXED_ITERATIONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    batch_index, cols, vector_ptrs, scalar_ptrs = _locate_state(
        workspace, tl.program_id(0), BLOCK_COLS
    )
    state, scalars = _load_state(problems, vector_ptrs, scalar_ptrs, BLOCK_COLS)
    b = load_b(problems, batch_index, cols, scalars)
    g, _ = get_final_point(state, scalars.eps, FIXED_ITERATIONS)
    sums, transport_cost, moment, error = _sum_chunks(
        workspace, batch_index, _N_TOTALS, BLOCK_ROWS, BLOCK_COLS
    )
    columns, totals = ColumnSolution(b, g, sums), RowTotals(transport_cost, moment, error)
    gauge = store_results(
        problems, results, batch_index, cols, scalars.mass, columns, totals, state.n_iterations
    )
    start = tl.full((), 0, tl.int64)
    while start < problems.n_rows:
        rows = start + arange_along(2, BLOCK_ROWS * BLOCK_COLS)
        a = load_a(problems, batch_index, rows, scalars)
        f_ptrs = workspace.f_ptr + batch_index * problems.n_rows + rows
        f = tl.load(f_ptrs, rows < problems.n_rows, 0.0)
        store_potentials(results.f_ptr, batch_index, rows, problems.n_rows, a, f - gauge)
        start += BLOCK_ROWS * BLOCK_COLS
