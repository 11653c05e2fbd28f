"""The passes of `implicit_vjp` over one chunk of rows."""

from typing import NamedTuple

from sinkspec.backends.algorithms.transport.types import TransportGradients
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import (
    enumerate_constants,
    jit_function,
    jit_llvm_inline,
    jit_numba_inline,
)
from sinkspec.backends.kernels.cpu.runtime.row_blocks import (
    add_weighted_rows,
    compute_row_dots,
    get_row_block,
)
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    get_lane_indices,
    horizontal_sum,
    reduce_unrolled_dot,
    reduce_unrolled_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    Rows,
    load_rows,
    load_scalars,
    load_vector,
    store_rows,
    store_scalars,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import log
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import (
    ChunkSchedule,
    PassContext,
    define_pass_runner,
)
from sinkspec.backends.kernels.integers import ceil_divide, round_up

PREPARE, MATVEC, APPLY, COLUMN_ERRORS = enumerate_constants(4)


class LinearSystem(NamedTuple):
    """The workspace of the Schur complement system on the columns."""

    row_count: int
    column_count: int
    chunk_row_count: int
    column_vector_count: int
    entropy_bar: VectorSpan
    """This and the next three are one vector each, in memory so that all threads see them."""
    value_bar: VectorSpan
    inverse_eps: VectorSpan
    mass: VectorSpan
    inverse_row_sums: Floats
    column_sums: VectorSpan
    solution: VectorSpan
    residual: VectorSpan
    search_direction: VectorSpan
    matvec: VectorSpan
    partials: VectorSpan
    """For each chunk, two results for each column."""


class PlanInputs(NamedTuple):
    plan: Floats
    a: Floats
    """`a` and `b` sum to 1. They are null unless the error of the potentials is needed."""
    b: Floats


class PullbackState(NamedTuple):
    system: LinearSystem
    passes: PassContext
    inputs: PlanInputs
    plan_bar: Floats
    gradients: TransportGradients


def get_system_lengths(schedule: ChunkSchedule, itemsize: int) -> LinearSystem:
    """The argument of `plan_workspace`."""
    vector_count = ceil_divide(schedule.column_count * itemsize, VECTOR_BYTES)
    return LinearSystem(
        row_count=schedule.row_count,
        column_count=schedule.column_count,
        chunk_row_count=schedule.chunk_row_count,
        column_vector_count=vector_count,
        entropy_bar=1,
        value_bar=1,
        inverse_eps=1,
        mass=1,
        inverse_row_sums=round_up(schedule.row_count, UNROLL),
        column_sums=vector_count,
        solution=vector_count,
        residual=vector_count,
        search_direction=vector_count,
        matvec=vector_count,
        partials=2 * schedule.chunk_count * vector_count,
    )


@jit_llvm_inline
def _get_row_mask(like: VectorSpan, row: int, stop: int) -> Simd:
    """False for the padding rows of a block."""
    return get_lane_indices(as_vector4s(like)) < (stop - row) * count_lanes(like)


@jit_function
def _prepare_system(
    state: PullbackState, problem: int, start: int, stop: int, sums: VectorSpan
) -> None:
    """Computes the column sums and the right-hand side.

    The plan's total cotangent is left in `gradients.cost`, and its row means in `gradients.a`.
    """
    system, gradients = state.system, state.gradients
    stride, length, lane_count = system.column_count, system.column_vector_count, count_lanes(sums)
    offset, rhs = problem * system.row_count * stride, sums + length
    for k in range(length):
        sums[k] = rhs[k] = 0
    for row in range(start, stop, UNROLL):
        plan = get_row_block(state.inputs.plan + offset, stride, row, stop)
        bars = get_row_block(gradients.cost + offset, stride, row, stop)
        row_sum = weighted_sum = splat(as_vector4s(sums), 0)
        for k in range(length):
            entries = load_rows(plan, k * lane_count)
            bar = system.entropy_bar[0] * select(entries > 0, log(entries), 0)
            if state.plan_bar:
                plan_bar = get_row_block(state.plan_bar + offset, stride, row, stop)
                bar += load_rows(plan_bar, k * lane_count)
            store_rows(bars, k * lane_count, bar)
            row_sum += entries
            weighted_sum += entries * bar
        row_sum, mask = horizontal_sum(row_sum), _get_row_mask(sums, row, stop)
        inverse_sum = select(mask & (row_sum > 0), 1 / row_sum, 0)
        mean = horizontal_sum(weighted_sum) * inverse_sum
        store_scalars(system.inverse_row_sums, row, inverse_sum)
        store_scalars(
            get_row_block(gradients.a + problem * system.row_count, 1, row, stop), 0, mean
        )
        for k in range(length):
            entries = select(mask, load_rows(plan, k * lane_count), 0)
            sums[k] += reduce_unrolled_sum(entries)
            rhs[k] = reduce_unrolled_dot(entries, load_rows(bars, k * lane_count) - mean, rhs[k])


@jit_llvm_inline
def _compute_row_means(system: LinearSystem, plan: Rows, row: int, values: VectorSpan) -> Simd:
    return compute_row_dots(plan, values) * load_scalars(system.inverse_row_sums, row)


@jit_function
def _compute_matvec(
    state: PullbackState, problem: int, start: int, stop: int, sums: VectorSpan
) -> None:
    system = state.system
    matrix = state.inputs.plan + problem * system.row_count * system.column_count
    for k in range(system.column_vector_count):
        sums[k] = 0
    for row in range(start, stop, UNROLL):
        plan = get_row_block(matrix, system.column_count, row, stop)
        add_weighted_rows(
            plan, _compute_row_means(system, plan, row, system.search_direction), sums
        )


@jit_function
def _apply_solution(
    state: PullbackState, problem: int, start: int, stop: int, moments: VectorSpan
) -> None:
    """Writes the gradients in the cost and in `a`.

    The two `moments` are the sums of |gradient| and of gradient² divided by the plan.
    """
    system, gradients = state.system, state.gradients
    stride = system.column_count
    length = system.column_vector_count
    lane_count = count_lanes(moments)
    offset = problem * system.row_count * stride
    moments[0] = moments[length] = 0
    for row in range(start, stop, UNROLL):
        plan = get_row_block(state.inputs.plan + offset, stride, row, stop)
        bars = get_row_block(gradients.cost + offset, stride, row, stop)
        a_bars = get_row_block(gradients.a + problem * system.row_count, 1, row, stop)
        a_bar = load_scalars(a_bars, 0) - _compute_row_means(system, plan, row, system.solution)
        store_scalars(a_bars, 0, a_bar)
        absolute_sum = square_sum = splat(as_vector4s(moments), 0)
        for k in range(length):
            difference = a_bar + system.solution[k] - load_rows(bars, k * lane_count)
            factor = difference * system.inverse_eps[0] + system.value_bar[0]
            gradient = load_rows(plan, k * lane_count) * factor
            store_rows(bars, k * lane_count, gradient)
            absolute_sum += abs(gradient)
            square_sum += gradient * factor
        mask = _get_row_mask(moments, row, stop)
        moments[0] += reduce_unrolled_sum(select(mask, absolute_sum, 0))
        moments[length] += reduce_unrolled_sum(select(mask, square_sum, 0))


@jit_function
def _find_column_errors(
    state: PullbackState, problem: int, start: int, stop: int, sums: VectorSpan
) -> None:
    """Like `_prepare_system`, with the right-hand side of Newton's step."""
    system, inputs = state.system, state.inputs
    row_count = system.row_count
    column_count = system.column_count
    length = system.column_vector_count
    for k in range(length):
        sums[k] = 0
    for row in range(start, stop, UNROLL):
        weights = get_row_block(inputs.a + problem * row_count, 1, row, stop)
        a = load_scalars(weights, 0) * system.mass[0]
        plan = get_row_block(
            inputs.plan + problem * row_count * column_count, column_count, row, stop
        )
        add_weighted_rows(plan, a * load_scalars(system.inverse_row_sums, row), sums)
    for k in range(length):
        b = load_vector(inputs.b + problem * column_count, k * count_lanes(sums), column_count)
        sums[length + k] = b * system.mass[0] * (0.0 if start else 1.0) - sums[k]  # `b` once


@jit_numba_inline
def _run_chunk(state: PullbackState, problem: int, task: int, chunk: int) -> None:
    system = state.system
    start = chunk * system.chunk_row_count
    stop = min(system.row_count, start + system.chunk_row_count)
    partials = system.partials + 2 * chunk * system.column_vector_count
    if task == PREPARE:
        _prepare_system(state, problem, start, stop, partials)
    elif task == MATVEC:
        _compute_matvec(state, problem, start, stop, partials)
    elif task == APPLY:
        _apply_solution(state, problem, start, stop, partials)
    else:
        _find_column_errors(state, problem, start, stop, partials)


run_pullback_pass = define_pass_runner(_run_chunk)
