"""The primal network simplex method for a dense transportation problem.

It follows Ahuja, Magnanti and Orlin, "Network Flows", chapter 11: a strongly feasible spanning
tree prevents cycling, and is stored as parent, depth and preorder thread indices. Flows are
integers, so degeneracy is detected exactly. Pricing searches blocks of rows.

Nodes are the columns, padded to whole SIMD vectors, followed by the rows. Every arc leads from a
row to a column, and its reduced cost is `cost − potential[row] + potential[column]`.
"""

import math
from typing import NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Doubles, Int64s
from sinkspec.backends.kernels.cpu.runtime.interrupts import is_cancelled
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    with_python_fallback,
)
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
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.integers import round_up

# A pricing block has this many times the square root of the arc count.
_BLOCK_FACTOR = 2.0
# A safeguard against cycling on rounding errors; a solve takes about 10 pivots for each node.
_MAX_PIVOTS_PER_NODE = 10_000
# Pricing uses a list of arcs if at most one pair in this many is allowed.
SPARSITY_FACTOR = 8
LANE_COUNT = VECTOR_BYTES // 8


class Network(NamedTuple):
    """The workspace. The first three fields describe the points that have positive weights."""

    row_count: int
    column_count: int
    stride: int
    """The padded column count, which is also the node index of row 0."""
    cost: Doubles
    """`row_count × stride`, with +inf in the padding."""
    potential: Doubles
    supply: Int64s
    """Each node's positive weight; rows and columns have the same total."""
    flow: Int64s
    """On the arc between a node and its parent."""
    parent: Int64s
    depth: Int64s
    successor: Int64s
    """The next node in preorder, in a circular list."""
    predecessor: Int64s
    arc_nodes: Int64s
    """A list of arcs for sparse pricing: the row node and the column of each in turn."""
    arc_costs: Doubles


def get_network_lengths(row_count: int, column_count: int) -> Network:
    """The argument of `plan_workspace`. The network's rows are the problem's longer side."""
    column_count, row_count = sorted((row_count, column_count))
    stride = round_up(column_count, LANE_COUNT)
    node_count, arc_count = stride + row_count, row_count * column_count // SPARSITY_FACTOR
    return Network(
        row_count=row_count,
        column_count=column_count,
        stride=stride,
        cost=row_count * stride,
        potential=node_count,
        supply=node_count,
        flow=node_count,
        parent=node_count,
        depth=node_count,
        successor=node_count,
        predecessor=node_count,
        arc_nodes=2 * arc_count,
        arc_costs=arc_count,
    )


@jit_llvm_inline
def get_arc_index(network: Network, node: int) -> int:
    """The index in `cost` of the arc between `node` and its parent."""
    parent = network.parent[node]
    return (max(node, parent) - network.stride) * network.stride + min(node, parent)


def _find_best_column_in_numpy(network: Network, row: int) -> int:
    costs = network.cost[row * network.stride :][: network.stride]
    return int(np.argmin(costs + network.potential[: network.stride]))


@with_python_fallback(_find_best_column_in_numpy)
@jit_function
def _find_best_column(network: Network, row: int) -> int:
    costs = as_vectors(network.cost + row * network.stride)
    potential = as_vectors(network.potential)
    min_value, column, indices = splat(costs, INF), splat(costs, 0), get_lane_indices(costs)
    for k in range(network.stride // count_lanes(costs)):
        value = costs[k] + potential[k]
        column, min_value = select(value < min_value, indices, column), minimum(value, min_value)
        indices += count_lanes(costs)
    return int(
        extract_lane(horizontal_min(select(min_value <= horizontal_min(min_value), column, INF)), 0)
    )


def _price_rows_in_numpy(network: Network, start: int, stop: int) -> tuple[float, int]:
    stride, potential = network.stride, network.potential
    costs = network.cost[start * stride : stop * stride].reshape(-1, stride)
    minima = (costs + potential[:stride]).min(1) - potential[stride + start : stride + stop]
    return minima.min(), start + int(minima.argmin())


@with_python_fallback(_price_rows_in_numpy)
@jit_llvm_inline
def _price_rows(network: Network, start: int, stop: int) -> tuple[float, int]:
    """The minimum reduced cost of the rows from `start` to `stop`, and its row."""
    costs, potential = as_vectors(network.cost), as_vectors(network.potential)
    vector_count = network.stride // count_lanes(costs)
    min_value, best_row = splat(costs, INF), splat(costs, start)
    for row in range(start, stop):
        row_costs = costs + row * vector_count
        even = odd = row_costs[0] + potential[0]
        for k in range(vector_count % 2, vector_count, 2):
            even = minimum(row_costs[k] + potential[k], even)
            odd = minimum(row_costs[k + 1] + potential[k + 1], odd)
        value = minimum(even, odd) - network.potential[network.stride + row]
        best_row, min_value = select(value < min_value, row, best_row), minimum(value, min_value)
    overall = horizontal_min(min_value)
    return extract_lane(overall, 0), int(
        extract_lane(horizontal_min(select(min_value <= overall, best_row, INF)), 0)
    )


@jit_llvm_inline
def _price_arcs(network: Network, start: int, stop: int) -> tuple[float, int]:
    """The minimum reduced cost of the listed arcs from `start` to `stop`, and its index."""
    potential, nodes, min_value, best_arc = network.potential, network.arc_nodes, INF, start
    for k in range(start, stop):
        value = network.arc_costs[k] + potential[nodes[2 * k + 1]] - potential[nodes[2 * k]]
        if value < min_value:
            min_value, best_arc = value, k
    return min_value, best_arc


@jit_llvm_inline
def _link_nodes(network: Network, first: int, second: int) -> None:
    network.successor[first], network.predecessor[second] = second, first


@jit_function
def _allocate_rows(network: Network, direction: int, control: Int64s) -> tuple[float, int]:
    """Each row in turn fills columns: by least reduced cost, or in the `direction` 1 or −1.

    An allocation exhausts one node, which becomes the child of the other. If it exhausts both,
    the row gets an arc without flow to its next column, which keeps the tree strongly feasible.
    Returns the plan's cost and the top of the stack of exhausted nodes, linked through `depth`.
    """
    stride, flow, parent, depth = network.stride, network.flow, network.parent, network.depth
    open_count, exhausted, total = network.column_count, -1, 0.0
    for column in range(open_count):
        flow[column] = network.supply[column]
    column = 0 if direction > 0 else open_count - 1
    for row in range(network.row_count):
        if is_cancelled(control, row * stride):
            return INF, -1
        node, remaining = stride + row, network.supply[stride + row]
        while open_count:
            column = column if direction else _find_best_column(network, row)
            total += min(flow[column], remaining) * 2.0**-60 * network.cost[row * stride + column]
            if flow[column] > remaining:
                flow[column] -= remaining
                parent[node], flow[node] = column, remaining
                break
            remaining -= flow[column]
            parent[column], depth[column], exhausted = node, exhausted, column
            network.potential[column] += 0.0 if direction else INF
            column, open_count = column + direction, open_count - 1
        depth[node], exhausted = exhausted, node
    return total, exhausted


@jit_function
def build_initial_tree(network: Network, control: Int64s) -> int:
    """The cheapest of the greedy plan and two corner plans, which suit sorted points on a line.

    Returns the root, which is a column, or −1 if the job is cancelled.
    """
    flow, parent, depth = network.flow, network.parent, network.depth
    best_direction, min_value, exhausted = 0, INF, -1
    for k in range(4):
        direction = (1, -1, 0, best_direction)[k]
        if k < 3 or direction:
            total, exhausted = _allocate_rows(network, direction, control)
            if exhausted < 0:
                return -1
            if total < min_value:
                best_direction, min_value = direction, total
    # The last allocation exhausts both nodes. Its arc is reversed, to make its column the root.
    node, root = exhausted, depth[exhausted]
    flow[node], depth[node], parent[node] = flow[root], depth[root], root
    depth[root], parent[root] = 0, -1
    _link_nodes(network, root, root)
    while node >= 0:
        following, depth[node] = depth[node], depth[parent[node]] + 1
        _link_nodes(network, node, network.successor[parent[node]])
        _link_nodes(network, parent[node], node)
        node = following
    return root


@jit_function
def compute_potentials(network: Network, root: int) -> float:
    """From the tree, without the rounding errors of earlier pivots. Returns the maximum size."""
    potential, node, magnitude = network.potential, network.successor[root], 0.0
    potential[root] = 0
    while node != root:
        cost = network.cost[get_arc_index(network, node)]
        value = potential[network.parent[node]] + (cost if node >= network.stride else -cost)
        potential[node], magnitude = value, max(magnitude, abs(value))
        node = network.successor[node]
    return magnitude


@jit_llvm_inline
def _move_subtree(
    network: Network, node: int, new_parent: int, old_root: int, flow: int, shift: float
) -> None:
    """Root the subtree of `old_root` at `node`, and attach it to `new_parent` with `flow`.

    The path from `node` to `old_root` is reversed. Each node on it is followed, in the new
    preorder, by those of its old descendants that have not been visited yet.
    """
    depth, successor, potential = network.depth, network.successor, network.potential
    before, attachment = network.predecessor[old_root], new_parent
    first, child, last, after = node, -1, -1, -1
    while True:
        old_depth = depth[node]
        depth_change = depth[new_parent] + 1 - old_depth
        if last >= 0:
            _link_nodes(network, last, node)
        current = node
        while True:
            depth[current] += depth_change
            potential[current] += shift
            last, current = current, successor[current]
            if current == child:  # its subtree has been visited
                current = after
                _link_nodes(network, last, current)
            if depth[current] <= old_depth:
                break
        after, old_parent = current, network.parent[node]
        network.parent[node] = new_parent
        network.flow[node], flow = flow, network.flow[node]
        if node == old_root:
            break
        child, new_parent, node = node, node, old_parent
    _link_nodes(network, before, after)
    _link_nodes(network, last, successor[attachment])
    _link_nodes(network, attachment, first)


@jit_llvm_inline
def _perform_pivot(network: Network, row: int, column: int, reduced_cost: float) -> None:
    """Add the arc between the nodes `row` and `column`, and remove the last blocking arc."""
    flow, parent, depth, stride = network.flow, network.parent, network.depth, network.stride
    row_side, column_side, row_leaving, column_leaving = row, column, -1, -1
    row_limit = column_limit = 2**62
    while row_side != column_side:
        if depth[row_side] >= depth[column_side]:
            if row_side >= stride and flow[row_side] < row_limit:
                row_limit, row_leaving = flow[row_side], row_side
            row_side = parent[row_side]
        else:
            if column_side < stride and flow[column_side] <= column_limit:
                column_limit, column_leaving = flow[column_side], column_side
            column_side = parent[column_side]
    amount = min(row_limit, column_limit)
    for side in range(2 if amount else 0):
        node, change = column if side else row, amount
        while node != row_side:
            flow[node] -= change
            node, change = parent[node], -change
    if column_limit <= row_limit:
        row, column, row_leaving, reduced_cost = column, row, column_leaving, -reduced_cost
    _move_subtree(network, row, column, row_leaving, amount, reduced_cost)


@jit_function
def optimize_tree(network: Network, root: int, arc_count: int, control: Int64s) -> float:
    """Pivot until no reduced cost is negative beyond the rounding error of the potentials.

    A positive `arc_count` restricts pricing to the listed arcs. Returns the maximum size of a
    potential.
    """
    row_count, stride = network.row_count, network.stride
    node_count = row_count + network.column_count
    relative_tolerance = 2.0**-51 * (8 + math.sqrt(node_count))
    item_count = arc_count if arc_count else row_count
    block_size = int(_BLOCK_FACTOR * math.sqrt(item_count / (1 if arc_count else stride)) + 1)
    start, block_count, magnitude = 0, 0, 0.0
    for _ in range(_MAX_PIVOTS_PER_NODE):
        magnitude = compute_potentials(network, root)
        pivot_count = optimal_count = 0
        while optimal_count < item_count and pivot_count < node_count:
            stop = min(start + block_size, item_count)
            if arc_count:
                reduced_cost, index = _price_arcs(network, start, stop)
            else:
                reduced_cost, index = _price_rows(network, start, stop)
            optimal_count += stop - start
            start = stop if stop < item_count else 0
            if reduced_cost < -relative_tolerance * magnitude:
                if arc_count:
                    row, column = network.arc_nodes[2 * index], network.arc_nodes[2 * index + 1]
                else:
                    row, column = stride + index, _find_best_column(network, index)
                _perform_pivot(network, row, column, reduced_cost)
                pivot_count, optimal_count = pivot_count + 1, 0
                magnitude = max(magnitude, -reduced_cost)
            block_count += 1
            if block_count % 16 == 0 and is_cancelled(control, block_count * node_count):
                return 0.0
        if pivot_count == 0:
            break
    return magnitude
