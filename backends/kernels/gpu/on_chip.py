"""Small problems: each program holds a few in registers until they have converged."""

import triton
import triton.language as tl

from sinkspec.backends.kernels.gpu.anderson import (
    get_final_point,
    get_trial_point,
    initialize_state,
    is_unfinished,
    update_state,
)
from sinkspec.backends.kernels.gpu.tiles import (
    ColumnSolution,
    Problems,
    Results,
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
    sum_over_rows,
)


@triton.jit(do_not_specialize=["max_iterations"])
def solve_on_chip_kernel(
    problems: Problems,
    results: Results,
    max_iterations: int,
    FIXED_ITERATIONS: tl.constexpr,
    BLOCK_PROBLEMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    # Indices past the end of the batch repeat its last problem, and store the same results.
    batch_index = tl.program_id(0).to(tl.int64) * BLOCK_PROBLEMS + arange_along(0, BLOCK_PROBLEMS)
    batch_index = tl.minimum(batch_index, problems.n_problems - 1)
    rows, cols = arange_along(1, BLOCK_ROWS), arange_along(2, BLOCK_COLS)
    settings = load_settings(problems)
    scalars = compute_problem_scalars(problems, batch_index, BLOCK_ROWS, BLOCK_COLS)
    a = load_a(problems, batch_index, rows, scalars)
    b = load_b(problems, batch_index, cols, scalars)
    offsets, mask = get_tile_offsets(problems, batch_index, rows, cols)
    cost = load_cost(problems.cost_ptr + offsets, mask, a, b)
    sum_floor, eps = sum_over_rows(get_sum_floor(cost, settings)), scalars.eps

    state, sweep = initialize_state(problems, batch_index, cols, b), 0
    while (sweep < max_iterations) & (
        tl.max(is_unfinished(state, settings, max_iterations).to(tl.int32)) > 0
    ):
        sweep += 1
        plan, f = scale_rows(cost, a, get_trial_point(state, eps), eps)
        sums, dual = sum_over_rows(plan) + sum_floor, sum_over_rows(a * f)
        state = update_state(state, settings, max_iterations, eps, b, sums, dual, FIXED_ITERATIONS)

    g, factor = get_final_point(state, eps, FIXED_ITERATIONS)
    plan, f = scale_rows(cost, a, state.g, eps)
    plan *= factor
    tl.store(results.plan_ptr + offsets, plan * scalars.mass, mask)
    f, totals = finish_rows(cost, a, plan, f, scalars)
    columns = ColumnSolution(b, g, sum_over_rows(plan))
    gauge = store_results(
        problems, results, batch_index, cols, scalars.mass, columns, totals, state.n_iterations
    )
    store_potentials(results.f_ptr, batch_index, rows, problems.n_rows, a, f - gauge)
