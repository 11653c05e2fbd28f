"""The state of Sinkhorn's iteration on one large problem, and the passes that update it."""

from typing import NamedTuple

from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import (
    enumerate_constants,
    jit_function,
    jit_llvm_inline,
)
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_vectors,
    count_lanes,
    extract_lane,
    get_lane_indices,
    horizontal_sum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import load_vector
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.transport.numerics import get_limits, sum_weights
from sinkspec.backends.kernels.cpu.transport.records import Problems
from sinkspec.backends.kernels.cpu.transport.row_blocked.parallel_passes import ChunkSchedule
from sinkspec.backends.kernels.integers import ceil_divide

# BUILD computes the Gibbs kernel, and REBUILD does so with `absorbed_g`. Both end with a SWEEP,
# while their chunk is in the cache. COLUMN_MINIMA are those of the reduced cost. FINISH writes the
# plan.
BUILD, REBUILD, SWEEP, COLUMN_MINIMA, FINISH = enumerate_constants(5)


class Matrix(NamedTuple):
    """Both sides are padded with zero weights to whole vectors."""

    row_count: int
    column_count: int
    chunk_row_count: int
    row_vector_count: int
    """The number of vectors that hold one value for each row."""
    column_vector_count: int
    a: Floats
    u: Floats
    row_min: Floats
    """Of `cost − absorbed_g`."""
    row_sums: Floats
    row_costs: Floats
    eps: VectorSpan
    """This and `mass` are one vector each, in memory so that all threads see the leader's value."""
    mass: VectorSpan
    b: VectorSpan
    v: VectorSpan
    absorbed_g: VectorSpan
    partials: VectorSpan
    """For each chunk, one result for each column."""


def get_matrix_lengths(schedule: ChunkSchedule, itemsize: int) -> Matrix:
    """The argument of `plan_workspace`."""
    row_count, lane_count = schedule.row_count, VECTOR_BYTES // itemsize
    column_vector_count = ceil_divide(schedule.column_count, lane_count)
    return Matrix(
        row_count=row_count,
        column_count=schedule.column_count,
        chunk_row_count=schedule.chunk_row_count,
        row_vector_count=ceil_divide(row_count, lane_count),
        column_vector_count=column_vector_count,
        a=row_count,
        u=row_count,
        row_min=row_count,
        row_sums=row_count,
        row_costs=row_count,
        eps=1,
        mass=1,
        b=column_vector_count,
        v=column_vector_count,
        absorbed_g=column_vector_count,
        partials=schedule.chunk_count * column_vector_count,
    )


@jit_function
def _load_normalized(source: Floats, size: int, weights: VectorSpan) -> float:
    """Fills `weights` so that they sum to 1. Returns the mass, which is NaN if one is negative."""
    lane_count = count_lanes(weights)
    vector_count = (size + lane_count - 1) // lane_count
    for k in range(vector_count):
        if source:
            weights[k] = load_vector(source, k * lane_count, size)
        else:
            mask = get_lane_indices(weights) < size - k * lane_count
            weights[k] = select(mask, splat(weights, 1), 0)
    mass = horizontal_sum(sum_weights(weights, vector_count))
    for k in range(vector_count):
        weights[k] /= mass
    return extract_lane(mass, 0)


@jit_llvm_inline
def load_weights(
    matrix: Matrix, problems: Problems, problem: int, mass_tol: float
) -> tuple[float, float, bool]:
    """Returns the mass of each side, and whether the weights are valid."""
    a, b = problems.a + problem * problems.a_stride, problems.b + problem * problems.b_stride
    a_mass = _load_normalized(a, matrix.row_count, as_vectors(matrix.a))
    b_mass = _load_normalized(b, matrix.column_count, matrix.b)
    a_mass = a_mass if a else b_mass if b else 1.0
    b_mass = b_mass if b else a_mass
    is_balanced = abs(a_mass - b_mass) < 0.9 * mass_tol * a_mass
    return a_mass, b_mass, is_balanced and a_mass > get_limits(a).denominator_floor
