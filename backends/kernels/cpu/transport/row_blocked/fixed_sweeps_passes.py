"""The passes of `fixed_sweeps_vjp` over one chunk of rows.

The pullback of a sweep is one pass. It adds two outer products to the Gibbs kernel's cotangent.
Their factors are stored, and one pass applies many of them.
"""

from typing import NamedTuple

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import (
    NON_LITERAL_FALSE,
    enumerate_constants,
    jit_function,
    jit_numba_inline,
)
from sinkspec.backends.kernels.cpu.runtime.row_blocks import (
    add_weighted_rows,
    compute_row_dots,
    get_row_block,
    multiply_by_panel,
)
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_scalars,
    as_vector4s,
    count_lanes,
    extract_lane,
    horizontal_sum,
    reduce_unrolled_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    load_rows,
    load_scalars,
    store_rows,
    store_scalars,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import log
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits
from sinkspec.backends.kernels.cpu.transport.row_blocked.matrix import Matrix
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import (
    PassContext,
    define_pass_runner,
)
from sinkspec.backends.kernels.cpu.transport.row_blocked.row_major import (
    build_gibbs_kernel,
    sweep_rows,
)
from sinkspec.backends.kernels.integers import round_up

# The last two tasks are passed with `TASK_COUNT` times the number of stored factors added.
TASK_COUNT = 5
BUILD_AND_SWEEP, REPEAT_SWEEP, SEED, PULL_BACK_SWEEP, APPLY_FACTORS = enumerate_constants(
    TASK_COUNT
)
MAX_FACTOR_COUNT = 48


class Tape(NamedTuple):
    """The workspace of the backward pass."""

    value_bar: VectorSpan
    """This and `entropy_bar` are one vector each, in memory so that all threads see them."""
    entropy_bar: VectorSpan
    u_bar: VectorSpan
    """This and the next three are cotangents of logarithms."""
    a_bar: VectorSpan
    row_factors: Floats
    """`MAX_FACTOR_COUNT` for each row."""
    gibbs_kernel: Floats
    v_bar: VectorSpan
    b_bar: VectorSpan
    column_sums: VectorSpan
    """In the backward pass, the negated cotangent of a sweep's column sums."""
    column_factors: VectorSpan
    """Panels that are two vectors of columns wide and `MAX_FACTOR_COUNT` long."""
    v_history: VectorSpan
    """`v` from before each sweep."""


class SweepState(NamedTuple):
    matrix: Matrix
    tape: Tape
    passes: PassContext
    cost: Floats
    plan_bar: Floats
    cost_bar: Floats


def get_tape_lengths(matrix: Matrix, sweep_count: int) -> Tape:
    """The argument of `plan_workspace`."""
    return Tape(
        value_bar=1,
        entropy_bar=1,
        u_bar=matrix.row_vector_count,
        a_bar=matrix.row_vector_count,
        row_factors=MAX_FACTOR_COUNT * round_up(matrix.row_count, UNROLL),
        gibbs_kernel=matrix.row_count * matrix.column_count,
        v_bar=matrix.column_vector_count,
        b_bar=matrix.column_vector_count,
        column_sums=matrix.column_vector_count,
        column_factors=MAX_FACTOR_COUNT * round_up(matrix.column_vector_count, 2),
        v_history=sweep_count * matrix.column_vector_count,
    )


@jit_function
def _seed_cotangents(
    state: SweepState, offset: int, start: int, stop: int, v_bar: VectorSpan
) -> None:
    """From the results back to the last scalings. `offset` is the problem's in the cost."""
    matrix, tape = state.matrix, state.tape
    inverse_eps, mass, stride = 1 / matrix.eps[0], matrix.mass[0], matrix.column_count
    value_bar, entropy_bar = tape.value_bar[0], tape.entropy_bar[0]
    for row in range(start, stop, UNROLL):
        u = load_scalars(matrix.a, row) / load_scalars(matrix.row_sums, row) * mass
        gibbs_kernel = get_row_block(tape.gibbs_kernel, stride, row, stop)
        costs = get_row_block(state.cost + offset, stride, row, stop)
        bars = get_row_block(state.cost_bar + offset, stride, row, stop)
        u_bar = splat(as_vector4s(v_bar), 0)
        for k in range(matrix.column_vector_count):
            column = k * count_lanes(v_bar)
            plan = load_rows(gibbs_kernel, column) * matrix.v[k] * u
            slope = value_bar * load_rows(costs, column)
            if extract_lane(entropy_bar, 0) != 0:
                slope += entropy_bar * (1 + log(plan))
            slope = select(plan > 0, slope, 0)
            if state.plan_bar:
                slope += load_rows(
                    get_row_block(state.plan_bar + offset, stride, row, stop), column
                )
            log_plan_bar = plan * slope
            store_rows(bars, column, value_bar * plan - log_plan_bar * inverse_eps)
            u_bar += log_plan_bar
            v_bar[k] += reduce_unrolled_sum(log_plan_bar)
        store_scalars(as_scalars(tape.u_bar), row, horizontal_sum(u_bar))


@jit_function
def _pull_back_sweep(
    matrix: Matrix, tape: Tape, factor_count: int, start: int, stop: int, sums: VectorSpan
) -> None:
    """`matrix.v` is the sweep's input."""
    floor = get_limits(sums).denominator_floor
    for row in range(start, stop, UNROLL):
        entries = get_row_block(tape.gibbs_kernel, matrix.column_count, row, stop)
        inverse_sum = 1 / (compute_row_dots(entries, matrix.v) + floor)
        u = load_scalars(matrix.a, row) * inverse_sum
        u_bar = load_scalars(as_scalars(tape.u_bar), row) - u * compute_row_dots(
            entries, tape.column_sums
        )
        store_scalars(as_scalars(tape.u_bar), row, u_bar)
        factors = get_row_block(tape.row_factors, MAX_FACTOR_COUNT, row, row + UNROLL)
        row_factor = u_bar * inverse_sum
        store_scalars(factors, factor_count, u)
        store_scalars(factors, factor_count + 1, row_factor)
        add_weighted_rows(entries, row_factor, sums)


@jit_function
def _apply_factors(
    matrix: Matrix, tape: Tape, cost_bar: Floats, factor_count: int, start: int, stop: int
) -> None:
    lane_count, inverse_eps = count_lanes(cost_bar), 1 / matrix.eps[0]
    for row in range(start, stop, UNROLL):
        entries = get_row_block(tape.gibbs_kernel, matrix.column_count, row, stop)
        bars = get_row_block(cost_bar, matrix.column_count, row, stop)
        factors = get_row_block(tape.row_factors, MAX_FACTOR_COUNT, row, row + UNROLL)
        for k in range(0, matrix.column_vector_count, 2):
            panel = tape.column_factors + k * MAX_FACTOR_COUNT
            left, right = multiply_by_panel(factors, panel, factor_count)
            for j, product in ((k * lane_count, left), (k * lane_count + lane_count, right)):
                store_rows(
                    bars, j, load_rows(bars, j) + load_rows(entries, j) * product * inverse_eps
                )


@jit_numba_inline
def _run_chunk(state: SweepState, problem: int, task: int, chunk: int) -> None:
    matrix, tape = state.matrix, state.tape
    start = chunk * matrix.chunk_row_count
    stop = min(matrix.row_count, start + matrix.chunk_row_count)
    sums = matrix.partials + chunk * matrix.column_vector_count
    offset, factor_count = problem * matrix.row_count * matrix.column_count, task // TASK_COUNT
    for k in range(matrix.column_vector_count):
        sums[k] = 0
    if task == BUILD_AND_SWEEP:
        build_gibbs_kernel(
            matrix, state.cost + offset, tape.gibbs_kernel, start, stop, NON_LITERAL_FALSE
        )
    if task <= REPEAT_SWEEP:
        sweep_rows(matrix, tape.gibbs_kernel, start, stop, sums)
    elif task == SEED:
        _seed_cotangents(state, offset, start, stop, sums)
    elif task % TASK_COUNT == PULL_BACK_SWEEP:
        _pull_back_sweep(matrix, tape, factor_count, start, stop, sums)
    else:
        _apply_factors(matrix, tape, state.cost_bar + offset, factor_count, start, stop)


run_sweep_pass = define_pass_runner(_run_chunk)
