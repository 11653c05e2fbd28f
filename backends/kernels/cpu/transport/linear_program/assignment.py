"""The assignment problem, by shortest augmenting paths after a column reduction.

The method is that of Jonker and Volgenant (Computing 38, 1987), with each step of Dijkstra's
algorithm as one SIMD pass over a row. Potentials change only by the lengths of shortest paths,
so a large cost that the solution does not use causes no rounding error.
"""

from typing import NamedTuple

from sinkspec.backends.kernels.cpu.runtime.annotations import Doubles, Int64s
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_vectors,
    count_lanes,
    extract_lane,
    get_lane_indices,
    horizontal_min,
    minimum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import load_vector
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.integers import round_up


class Assignment(NamedTuple):
    """The workspace. Each array has `stride` entries, a whole number of SIMD vectors."""

    size: int
    stride: int
    g: Doubles
    open_g: Doubles
    """`g`, but −inf for padding and for columns whose distance is final."""
    distance: Doubles
    final_distance: Doubles
    previous_row: Doubles
    penalty: Doubles
    """0 for an unassigned column, and otherwise +inf."""
    row_of_column: Int64s
    column_of_row: Int64s
    visited_columns: Int64s


def get_assignment_lengths(size: int) -> Assignment:
    """The argument of `plan_workspace`."""
    stride = round_up(size, VECTOR_BYTES // 8)
    return Assignment(
        size=size,
        stride=stride,
        g=stride,
        open_g=stride,
        distance=stride,
        final_distance=stride,
        previous_row=stride,
        penalty=stride,
        row_of_column=stride,
        column_of_row=stride,
        visited_columns=stride,
    )


@jit_llvm_inline
def _relax_row(
    state: Assignment, cost: Doubles, row: int, reference: float, offset: float
) -> tuple[float, int]:
    """Update the distances through `row`; return the nearest open column and its distance.

    Among equally near columns an unassigned one is preferred, since it ends the search.
    """
    distance, previous_row = as_vectors(state.distance), as_vectors(state.previous_row)
    costs = cost + row * state.size
    indices = get_lane_indices(distance)
    lane_count = count_lanes(distance)
    min_value = unassigned_minimum = splat(distance, INF)
    nearest = splat(distance, 0)
    for k in range(state.stride // lane_count):
        value = (
            (load_vector(costs, k * lane_count, state.size) - reference)
            - as_vectors(state.open_g)[k]
            + offset
        )
        previous_row[k] = select(value < distance[k], row, previous_row[k])
        distance[k] = value = minimum(value, distance[k])
        nearest, min_value = select(value < min_value, indices, nearest), minimum(value, min_value)
        unassigned_minimum = minimum(value + as_vectors(state.penalty)[k], unassigned_minimum)
        indices += lane_count
    overall = horizontal_min(min_value)
    nearest = select(min_value <= overall, nearest, INF)
    if extract_lane(horizontal_min(unassigned_minimum), 0) <= extract_lane(overall, 0):
        nearest = splat(distance, INF)
        for k in range(state.stride // lane_count):
            is_nearest = distance[k] + as_vectors(state.penalty)[k] <= overall
            nearest = minimum(
                select(is_nearest, get_lane_indices(distance) + k * lane_count, INF), nearest
            )
    return extract_lane(overall, 0), int(extract_lane(horizontal_min(nearest), 0))


@jit_llvm_inline
def _augment_from_row(state: Assignment, cost: Doubles, f: Doubles, start_row: int) -> int:
    """Returns the number of assigned columns visited, or −1 if no path has a finite length."""
    for k in range(state.stride // count_lanes(state.g)):
        as_vectors(state.open_g)[k], as_vectors(state.distance)[k] = as_vectors(state.g)[k], INF
    row, reference, offset, visited_count = start_row, f[start_row], 0.0, 0
    while True:
        length, column = _relax_row(state, cost, row, reference, offset)
        if not abs(length) < INF:
            return -1
        row = state.row_of_column[column]
        if row < 0:
            break
        state.visited_columns[visited_count], state.final_distance[column] = column, length
        visited_count += 1
        state.open_g[column], state.distance[column] = -INF, INF
        reference, offset = cost[row * state.size + column], state.g[column] + length
    for k in range(visited_count):
        visited = state.visited_columns[k]
        state.g[visited] += state.final_distance[visited] - length
    state.penalty[column] = INF
    while column >= 0:
        state.row_of_column[column] = row = int(state.previous_row[column])
        state.column_of_row[row], column = column, state.column_of_row[row]
    return visited_count


@jit_function
def solve_assignment(state: Assignment, cost: Doubles, f: Doubles, control: Int64s) -> bool:
    """Returns whether every row was assigned. `f` changes from the row minima to the potentials.

    It stops early if the searches visit nearly all assigned columns. That is the method's cubic
    worst case, as for sorted points on a line, where the network simplex method is faster.
    """
    size, lane_count = state.size, count_lanes(state.g)
    assigned_count = visited_total = assigned_total = 0
    g, best_row = as_vectors(state.g), as_vectors(state.previous_row)
    for k in range(state.stride):
        state.g[k], state.previous_row[k], state.penalty[k] = INF if k < size else -INF, 0, 0
        state.row_of_column[k] = state.column_of_row[k] = -1
    for row in range(size):
        if is_cancelled(control, row * size):
            return False
        for k in range(state.stride // lane_count):
            value = load_vector(cost + row * size, k * lane_count, size) - f[row]
            best_row[k], g[k] = select(value < g[k], row, best_row[k]), minimum(value, g[k])
    for column in range(size):
        row = int(state.previous_row[column])
        if not state.g[column] < INF:
            return False
        if state.column_of_row[row] < 0:
            state.column_of_row[row], state.row_of_column[column] = column, row
            state.penalty[column], assigned_count = INF, assigned_count + 1
    for row in range(size):
        if state.column_of_row[row] >= 0:
            continue
        visited_count = _augment_from_row(state, cost, f, row)
        visited_total += visited_count
        assigned_total, assigned_count = assigned_total + assigned_count, assigned_count + 1
        is_worst_case = visited_total > max(0.9 * assigned_total, 8 * size)
        if visited_count < 0 or is_worst_case or is_cancelled(control, row * size * size):
            return False
    for row in range(size):
        column = state.column_of_row[row]
        f[row] = cost[row * size + column] - state.g[column]
    return True
