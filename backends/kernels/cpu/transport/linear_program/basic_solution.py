"""Solves one problem at `eps=0`, and verifies the optimality of the result.

With Numba's JIT disabled, Python interprets these functions, except for the assignment method.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Doubles, Int64s
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    with_python_fallback,
)
from sinkspec.backends.kernels.cpu.runtime.record_types import define_field_replacer
from sinkspec.backends.kernels.cpu.runtime.simd import (
    as_vectors,
    count_lanes,
    extract_lane,
    horizontal_min,
    minimum,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import load_vector
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.transport.linear_program.assignment import (
    Assignment,
    solve_assignment,
)
from sinkspec.backends.kernels.cpu.transport.linear_program.network_simplex import (
    LANE_COUNT,
    SPARSITY_FACTOR,
    Network,
    build_initial_tree,
    get_arc_index,
    optimize_tree,
)
from sinkspec.backends.kernels.cpu.transport.numerics import add_compensated

_TOTAL_FLOW = 2**60
# A smaller flow can result from the rounding errors of the weights.
_NEGLIGIBLE_FLOW = _TOTAL_FLOW >> 48
_MIN_COST = 2.0**-1022  # not subnormal, since JAX and TensorFlow flush those to zero
_MIN_SAMPLED_ASPECT_RATIO = 8
# Larger costs are scaled down, so that sums of costs cannot overflow.
_MAX_COST, _COST_SCALE = 2.0**960, 2.0**-64

_replace_row_count = define_field_replacer("row_count")
_replace_shape = define_field_replacer("row_count", "column_count", "stride")


class Side(NamedTuple):
    """The rows or the columns of a problem."""

    size: int
    stride: int
    """The distance in the cost and the plan between two consecutive points."""
    weights: Doubles
    """They sum to 1."""
    potential: Doubles
    indices: Int64s
    """Scratch memory for the indices of the positive weights."""


class Support(NamedTuple):
    """A plan of mass 1 in coordinate format."""

    rows: Int64s
    columns: Int64s
    values: Doubles


@with_python_fallback(lambda array, offset: array[offset:])
@jit_llvm_inline
def advance_span(span: Any, offset: int) -> Any:
    return span + offset


def _find_minimum_in_numpy(costs: Doubles, g: Doubles, weights: Doubles, size: int) -> float:
    min_value = np.min(costs[:size] - g[:size], where=weights[:size] > 0, initial=INF)
    return min_value if min_value > -INF else -INF


@with_python_fallback(_find_minimum_in_numpy)
@jit_function
def find_minimum(costs: Doubles, g: Doubles, weights: Doubles, size: int) -> float:
    """The minimum of `costs − g` over the positive `weights`, or −inf if one of these is NaN."""
    min_value = splat(as_vectors(costs), INF)
    for k in range(0, size, count_lanes(costs)):
        value = load_vector(costs, k, size) - load_vector(g, k, size)
        value = select(value > -INF, value, -INF)
        min_value = minimum(select(load_vector(weights, k, size) > 0, value, INF), min_value)
    return extract_lane(horizontal_min(min_value), 0)


@with_python_fallback(lambda *arguments: 0)
@jit_function
def run_assignment(
    cost: Doubles, rows: Side, columns: Side, support: Support, state: Assignment, control: Int64s
) -> int:
    """Returns the size of the support, or 0 unless the problem is a feasible assignment."""
    size = rows.size
    if size != columns.size:
        return 0
    for k in range(size):
        if rows.weights[k] != rows.weights[0] or columns.weights[k] != columns.weights[0]:
            return 0
    if not solve_assignment(state, cost, rows.potential, control):
        return 0
    for k in range(size):
        support.rows[k], support.columns[k] = k, state.column_of_row[k]
        support.values[k], columns.potential[k] = rows.weights[k], state.g[k]
    return size


@jit_function
def _select_positive_weights(side: Side) -> int:
    count = 0
    for k in range(side.size):
        side.indices[count] = k
        count += 1 if side.weights[k] > 0 else 0
    return count


@jit_function
def _shuffle_indices(side: Side, count: int) -> None:
    """A fixed pseudorandom permutation, which makes each prefix a sample of all points."""
    indices, state = side.indices, 1
    for k in range(1, count):
        state = state * 48271 % (2**31 - 1)
        other = state % (k + 1)
        indices[k], indices[other] = indices[other], indices[k]


@jit_function
def _quantize_weights(side: Side, count: int, total: int, supply: Int64s) -> None:
    """Positive integers that sum to `total`, and that are equal if the weights are uniform."""
    heaviest, remainder, is_uniform = 0, total, True
    mass = compensation = 0.0
    for k in range(count):
        is_uniform &= side.weights[side.indices[k]] == side.weights[side.indices[0]]
        mass, compensation = add_compensated(mass, compensation, side.weights[side.indices[k]])
    for k in range(count):
        share = max(int(side.weights[side.indices[k]] / mass * total), 1)
        supply[k] = total // count if is_uniform else share
        remainder -= supply[k]
        heaviest = k if supply[k] > supply[heaviest] else heaviest
    supply[heaviest] += remainder


@jit_function
def _load_costs(
    network: Network, cost: Doubles, rows: Side, columns: Side, scale: float, control: Int64s
) -> tuple[float, float]:
    """Copy `scale × cost`, minus the row minima and then the column minima.

    The minima become the potentials of `rows` and `columns`. Returns the maximum finite size of
    a cost, and the maximum finite reduced cost. That is NaN if a point has no allowed pair.
    """
    stride, column_count, minima = network.stride, network.column_count, network.potential
    magnitude = max_cost = 0.0
    for j in range(column_count):
        minima[j] = INF
    for i in range(network.row_count):
        source = advance_span(cost, rows.indices[i] * rows.stride)
        target, min_value = advance_span(network.cost, i * stride), INF
        for j in range(column_count):
            target[j] = value = scale * source[columns.indices[j] * columns.stride]
            min_value = value if value < min_value else min_value
            magnitude = abs(value) if magnitude < abs(value) < INF else magnitude
        if min_value == INF or is_cancelled(control, i * stride):
            return 0.0, math.nan
        for j in range(column_count):
            target[j] = value = target[j] - min_value
            minima[j] = value if value < minima[j] else minima[j]
        for j in range(column_count, stride):
            target[j] = INF
        rows.potential[rows.indices[i]] = min_value
    for j in range(column_count):
        columns.potential[columns.indices[j]] = minima[j]
        if minima[j] == INF:
            return magnitude, math.nan
    for i in range(network.row_count):
        if is_cancelled(control, i * stride):
            return 0.0, math.nan
        for j in range(column_count):
            network.cost[i * stride + j] = value = network.cost[i * stride + j] - minima[j]
            max_cost = value if max_cost < value < INF else max_cost
    return magnitude, max_cost


@jit_function
def _clip_costs(network: Network, limit: float) -> int:
    """If few costs are below `limit`, lists their arcs and returns their count; otherwise 0."""
    stride, arc_count = network.stride, 0
    for i in range(network.row_count):
        for k in range(i * stride, i * stride + network.column_count):
            arc_count += network.cost[k] < limit
            network.cost[k] = network.cost[k] if network.cost[k] < limit else limit
    if arc_count > network.row_count * network.column_count // SPARSITY_FACTOR:
        return 0
    index = 0
    for i in range(network.row_count):
        for j in range(network.column_count):
            if network.cost[i * stride + j] < limit:
                network.arc_nodes[2 * index], network.arc_nodes[2 * index + 1] = stride + i, j
                network.arc_costs[index] = network.cost[i * stride + j]
                index += 1
    return arc_count


@jit_llvm_inline
def _initialize_tree(network: Network, rows: Side, columns: Side, control: Int64s) -> int:
    """Returns the root of a feasible tree, or −1 if the job is cancelled.

    With many rows for each column a pivot updates many potentials. So growing samples of the rows
    are solved first, each from the column potentials of the previous one, which saves most pivots.
    """
    stride, column_count, shift = network.stride, network.column_count, 0
    for j in range(stride):
        network.potential[j] = 0
    while network.row_count >> shift >= _MIN_SAMPLED_ASPECT_RATIO * stride:
        shift += 1
    while True:
        row_count = network.row_count >> shift
        sample = _replace_row_count(network, (row_count,))
        total = _TOTAL_FLOW - _TOTAL_FLOW % (row_count * column_count)
        _quantize_weights(columns, column_count, total, network.supply)
        _quantize_weights(rows, row_count, total, advance_span(network.supply, stride))
        root = build_initial_tree(sample, control)
        if shift == 0 or root < 0:
            return root
        optimize_tree(sample, root, np.int64(0), control)
        shift -= 1


@jit_llvm_inline
def _optimize_with_clipping(
    network: Network, rows: Side, columns: Side, max_cost: float, control: Int64s
) -> tuple[int, float]:
    """Returns the root of the optimal tree, and the limit to which the costs were clipped.

    A cycle that improves a plan removes flow from at most `column_count` of its arcs. So no
    optimal plan uses a cost above `column_count` times the maximum cost of any feasible plan, and
    clipping above that changes no solution. It makes forbidden pairs finite, and it removes large
    masks from the potentials, whose rounding errors would hide the other costs.
    """
    stride, factor = network.stride, 2.0 * network.column_count + 2
    limit = factor * max_cost if max_cost > 0 else 1.0
    arc_count = _clip_costs(network, limit)
    root = _initialize_tree(network, rows, columns, control)
    while root >= 0:
        if arc_count:
            optimize_tree(network, root, arc_count, control)
        magnitude = optimize_tree(network, root, np.int64(0), control)
        node, max_cost, is_clipped = network.successor[root], 0.0, False
        while node != root:
            if network.flow[node] > _NEGLIGIBLE_FLOW + network.row_count:
                value = network.cost[get_arc_index(network, node)]
                max_cost = max(max_cost, value if value < limit else 0.0)
                is_clipped |= value >= limit
            node = network.successor[node]
        if max_cost == 0 and not is_clipped:  # the minima are optimal potentials
            for node in range(stride + network.row_count):
                network.potential[node] = 0
            return root, _MIN_COST
        if not 0 < 2 * factor * max_cost < min(magnitude, limit):
            return root, limit
        limit = factor * max_cost
        arc_count = _clip_costs(network, limit)
    return root, limit


@jit_function
def run_network_simplex(
    cost: Doubles, rows: Side, columns: Side, support: Support, network: Network, control: Int64s
) -> int:
    """Returns the size of the support, or 0 if a point has no allowed pair.

    Mass that only forbidden pairs could carry is omitted from the plan.
    """
    row_count, column_count = _select_positive_weights(rows), _select_positive_weights(columns)
    if row_count < column_count:
        rows, columns, row_count, column_count = columns, rows, column_count, row_count
        support = Support(support.columns, support.rows, support.values)
    stride = (column_count + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT
    network = _replace_shape(network, (row_count, column_count, stride))
    if row_count >= _MIN_SAMPLED_ASPECT_RATIO * stride:
        _shuffle_indices(rows, row_count)
    scale, supply = 1.0, network.supply
    magnitude, max_cost = _load_costs(network, cost, rows, columns, scale, control)
    if magnitude > _MAX_COST:
        scale = _COST_SCALE
        _, max_cost = _load_costs(network, cost, rows, columns, scale, control)
    if math.isnan(max_cost):
        return 0
    root, limit = _optimize_with_clipping(network, rows, columns, max_cost, control)
    if root < 0:
        return 0
    for i in range(row_count):
        row = rows.indices[i]
        rows.potential[row] = (rows.potential[row] + network.potential[stride + i]) / scale
    for j in range(column_count):
        column = columns.indices[j]
        columns.potential[column] = (columns.potential[column] - network.potential[j]) / scale
    node, count = network.successor[root], 0
    while node != root:
        if network.flow[node] > 0 and network.cost[get_arc_index(network, node)] < limit:
            i, j = max(node, network.parent[node]), min(node, network.parent[node])
            support.rows[count] = row = rows.indices[i - stride]
            support.columns[count] = column = columns.indices[j]
            # A fraction of the smaller weight, whose quantization error is relatively larger.
            weight = min(rows.weights[row], columns.weights[column])
            support.values[count] = weight * (network.flow[node] / min(supply[i], supply[j]))
            count += 1
        node = network.successor[node]
    return count


@jit_function
def verify_optimality(
    cost: Doubles, rows: Side, columns: Side, support: Support, count: int, control: Int64s
) -> bool:
    """Whether the potentials are feasible and the duality gap is 0, up to rounding errors.

    Those are relative to the costs in the support, so that a large mask cannot hide a violation.
    """
    f, g, magnitude, gap = rows.potential, columns.potential, 0.0, 0.0
    for k in range(count):
        i, j = support.rows[k], support.columns[k]
        value = cost[i * columns.size + j]
        magnitude = max(magnitude, abs(value))
        gap += support.values[k] * abs(value - g[j] - f[i])
    node_count = rows.size + columns.size
    tolerance = 2.0**-47 * min(rows.size, columns.size) * (8 + math.sqrt(node_count)) * magnitude
    for i in range(rows.size):
        if is_cancelled(control, i * columns.size):
            return False
        if rows.weights[i] > 0:
            costs = advance_span(cost, i * columns.size)
            if not find_minimum(costs, g, columns.weights, columns.size) - f[i] >= -tolerance:
                return False
    return gap <= tolerance
