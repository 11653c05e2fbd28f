"""Loads, scales and stores a tile of (problems, rows, columns), for both transport kernels.

Every block has rank 3. The plan is recomputed from the cost and the column potentials g in each
sweep: on a GPU that costs little more than reading a stored Gibbs kernel, and no underflow is
permanent. Only the potentials are float64. A kernel rejects a problem by making its values NaN.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from sinkspec.spec.result import PADDING_POTENTIAL, Status

INF = tl.constexpr(math.inf)
_PADDING_POTENTIAL = tl.constexpr(PADDING_POTENTIAL)
_NOT_CONVERGED = tl.constexpr(int(Status.NOT_CONVERGED))


class Problems(NamedTuple):
    """`a_ptr`, `b_ptr` and `init_g_ptr` may be None. With a stride of 0, problems share values."""

    cost_ptr: tl.tensor
    a_ptr: tl.tensor
    b_ptr: tl.tensor
    eps_ptr: tl.tensor
    init_g_ptr: tl.tensor
    settings_ptr: tl.tensor
    """The fields of `Settings`, in memory because Triton rounds a float argument to float32."""
    n_problems: int
    n_rows: int
    n_cols: int
    row_stride: int
    col_stride: int
    a_stride: int
    b_stride: int
    eps_stride: int
    is_transposed: int
    """Whether the rows are the caller's columns."""


class Results(NamedTuple):
    """The fields of `SinkhornResult`."""

    plan_ptr: tl.tensor
    transport_cost_ptr: tl.tensor
    objective_ptr: tl.tensor
    f_ptr: tl.tensor
    g_ptr: tl.tensor
    residual_ptr: tl.tensor
    iterations_ptr: tl.tensor
    converged_ptr: tl.tensor
    status_ptr: tl.tensor


class Settings(NamedTuple):
    stopping_tolerance: float
    tol: float
    mass_tol: float
    denominator_floor: float
    machine_epsilon: float


class ProblemScalars(NamedTuple):
    """One number for each problem."""

    eps: tl.tensor
    """NaN for a problem that violates an input rule."""
    a_sum: tl.tensor
    b_sum: tl.tensor
    mass: tl.tensor


class RowTotals(NamedTuple):
    """Sums over some rows of a plan T of mass 1."""

    transport_cost: tl.tensor
    moment: tl.tensor
    """⟨T·1, f⟩."""
    error: tl.tensor


@triton.jit
def arange_along(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """0, 1, 2, … along one of the three axes."""
    indices = tl.arange(0, SIZE).to(tl.int64)
    if AXIS == 0:
        return indices[:, None, None]
    elif AXIS == 1:  # noqa: RET505 (Triton would compile what follows a return)
        return indices[None, :, None]
    else:
        return indices[None, None, :]


@triton.jit
def sum_over_rows(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def sum_over_cols(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def mark_invalid(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, float("nan"), x)


@triton.jit
def load_settings(problems: Problems) -> Settings:
    ptr = problems.settings_ptr
    return Settings(
        tl.load(ptr), tl.load(ptr + 1), tl.load(ptr + 2), tl.load(ptr + 3), tl.load(ptr + 4)
    )


@triton.jit
def _sum_weights(
    weights_ptr: tl.tensor,
    offset: tl.tensor,
    n_points: int,
    like: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros_like(like)
    if weights_ptr is None:
        total += n_points
    else:
        start, wide_total = tl.full((), 0, tl.int64), total.to(tl.float64)
        while start < n_points:
            points = start + arange_along(2, BLOCK_SIZE)
            weights = tl.load(weights_ptr + offset + points, points < n_points, 0.0)
            wide_total += sum_over_cols(mark_invalid(weights < 0, weights).to(tl.float64))
            start += BLOCK_SIZE
        total = wide_total.to(like.dtype)
    return total


@triton.jit
def compute_problem_scalars(
    problems: Problems, batch_index: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> ProblemScalars:
    settings = load_settings(problems)
    eps = tl.load(problems.eps_ptr + batch_index * problems.eps_stride)
    a_sum = _sum_weights(
        problems.a_ptr, batch_index * problems.a_stride, problems.n_rows, eps, BLOCK_ROWS
    )
    b_sum = _sum_weights(
        problems.b_ptr, batch_index * problems.b_stride, problems.n_cols, eps, BLOCK_COLS
    )
    is_valid = (eps > 0) & (eps < INF)
    if problems.a_ptr is None:
        mass = tl.zeros_like(eps) + 1 if problems.b_ptr is None else b_sum
    elif problems.b_ptr is None:
        mass = a_sum
    else:
        mass = tl.where(problems.is_transposed != 0, b_sum, a_sum)
        is_valid &= tl.abs(a_sum - b_sum) < 0.9 * settings.mass_tol * mass
    is_valid &= (mass > settings.denominator_floor) & (mass < 1 / settings.denominator_floor)
    return ProblemScalars(mark_invalid(~is_valid, eps), a_sum, b_sum, mass)


@triton.jit
def _load_weights(
    weights_ptr: tl.tensor, offset: tl.tensor, points: tl.tensor, n_points: int, total: tl.tensor
) -> tl.tensor:
    if weights_ptr is None:
        weights = (points < n_points).to(total.dtype)
    else:
        weights = tl.load(weights_ptr + offset + points, points < n_points, 0.0)
    return weights / total


@triton.jit
def load_a(
    problems: Problems, batch_index: tl.tensor, rows: tl.tensor, scalars: ProblemScalars
) -> tl.tensor:
    """Normalised, and 0 for padding."""
    offset = batch_index * problems.a_stride
    return _load_weights(problems.a_ptr, offset, rows, problems.n_rows, scalars.a_sum)


@triton.jit
def load_b(
    problems: Problems, batch_index: tl.tensor, cols: tl.tensor, scalars: ProblemScalars
) -> tl.tensor:
    offset = batch_index * problems.b_stride
    return _load_weights(problems.b_ptr, offset, cols, problems.n_cols, scalars.b_sum)


@triton.jit
def get_tile_offsets(
    problems: Problems, batch_index: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """A tile's offsets in the cost and in the plan, and its mask."""
    offsets = rows * problems.row_stride + cols * problems.col_stride
    mask = (rows < problems.n_rows) & (cols < problems.n_cols)
    return batch_index * problems.n_rows * problems.n_cols + offsets, mask


@triton.jit
def load_cost(cost_ptrs: tl.tensor, mask: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where((a > 0) & (b > 0), tl.load(cost_ptrs, mask, 0.0), INF)


@triton.jit
def get_sum_floor(cost: tl.tensor, settings: Settings) -> tl.tensor:
    """Added to the plan, it leaves a column sum of 0 only where no pair is allowed."""
    return (cost < INF).to(cost.dtype) * (1e-10 * settings.denominator_floor)


@triton.jit
def scale_rows(cost: tl.tensor, a: tl.tensor, g: tl.tensor, eps: tl.tensor) -> tl.tuple:
    """The plan with row sums `a` and column potentials `g`, and its f minus eps·log a."""
    rounded_g = g.to(cost.dtype)
    # Both rounding errors are recovered, the subtraction's by a two-sum, since eps magnifies them.
    difference = cost - rounded_g
    change = difference - cost
    error = (cost - (difference - change)) - (rounded_g + change) - (g - rounded_g).to(cost.dtype)
    row_min = tl.where(a > 0, tl.min(difference, 2, keep_dims=True), 0.0)
    reduced_cost = (difference - row_min) + tl.where(difference < INF, error, 0.0)
    gibbs_kernel = tl.exp(reduced_cost * (-1 / eps))
    sums = tl.where(a > 0, sum_over_cols(gibbs_kernel), 1.0)
    # A row's largest entry is about 1, unless eps is too small for the dtype to resolve.
    sums = mark_invalid((sums < 1e-10) | (sums > 1e20), sums)
    return gibbs_kernel * (a / sums), row_min.to(tl.float64) - (eps * tl.log(sums)).to(tl.float64)


@triton.jit
def finish_rows(
    cost: tl.tensor, a: tl.tensor, plan: tl.tensor, f: tl.tensor, scalars: ProblemScalars
) -> tl.tuple:
    """Completes the `f` of `scale_rows`. Returns it, and the `RowTotals`."""
    f += (scalars.eps * (tl.log(tl.where(a > 0, a, 1.0)) + tl.log(scalars.mass))).to(tl.float64)
    sums = sum_over_cols(plan)
    row_costs = sum_over_cols(plan * tl.where(plan > 0, cost, 0.0)).to(tl.float64)
    errors = tl.abs(sums - a).to(tl.float64)
    return f, RowTotals(sum_over_rows(row_costs), sum_over_rows(sums * f), sum_over_rows(errors))


@triton.jit
def store_potentials(
    output_ptr: tl.tensor,
    batch_index: tl.tensor,
    points: tl.tensor,
    n_points: int,
    weights: tl.tensor,
    potentials: tl.tensor,
) -> None:
    potentials = tl.where(weights > 0, potentials.to(weights.dtype), _PADDING_POTENTIAL)
    tl.store(output_ptr + batch_index * n_points + points, potentials, points < n_points)


class ColumnSolution(NamedTuple):
    """One number for each column."""

    b: tl.tensor
    g: tl.tensor
    sums: tl.tensor


@triton.jit
def store_results(
    problems: Problems,
    results: Results,
    batch_index: tl.tensor,
    cols: tl.tensor,
    mass: tl.tensor,
    columns: ColumnSolution,
    totals: RowTotals,
    n_iterations: tl.tensor,
) -> tl.tensor:
    """Stores all results but the plan and f. Returns the gauge to subtract from f."""
    b, g, sums = columns.b, columns.g, columns.sums
    column_moment = sum_over_cols(sums * g)
    gauge = 0.5 * (totals.moment - column_moment)
    objective = mass * (totals.moment + column_moment)
    residual = (totals.error + sum_over_cols(tl.abs(sums - b)) + 0 * objective).to(b.dtype)
    is_converged = residual <= load_settings(problems).tol
    store_potentials(results.g_ptr, batch_index, cols, problems.n_cols, b, g + gauge)
    tl.store(results.transport_cost_ptr + batch_index, mass * totals.transport_cost)
    tl.store(results.objective_ptr + batch_index, objective)
    tl.store(results.residual_ptr + batch_index, residual)
    tl.store(results.iterations_ptr + batch_index, n_iterations)
    tl.store(results.converged_ptr + batch_index, is_converged)
    tl.store(results.status_ptr + batch_index, tl.where(is_converged, 0, _NOT_CONVERGED))
    return gauge
