"""The gradients of pairwise distances, computed from differences, which cannot cancel.

A work item is a range of one problem's features, so no two items write to the same memory.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.metric.types import (
    DistanceGradientInputs,
    DistanceOptions,
    PointSets,
)
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.codegen import mark_noinline
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan, launch_kernel
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.row_blocks import get_row_block
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    as_vector4s,
    count_lanes,
    get_lane_indices,
    reduce_unrolled_dot,
    select,
    splat,
)
from sinkspec.backends.kernels.cpu.runtime.simd_memory import (
    Rows,
    load_rows,
    load_scalars,
    load_vector,
    store_rows,
    store_vector,
)
from sinkspec.backends.kernels.cpu.runtime.thread_pool import choose_thread_count
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_small_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.integers import ceil_divide
from sinkspec.spec.rules import Shape

# The points of `g` are processed in blocks of this many. With the item's features, a block has at
# most `_MAX_BLOCK_VECTORS` vectors, so that it and its gradient stay in the cache.
_BLOCK_POINT_COUNT, _MAX_BLOCK_VECTORS = 256, 2048


class _Schedule(NamedTuple):
    row_count: int
    column_count: int
    feature_count: int
    vectors_per_item: int
    items_per_problem: int
    item_count: int
    max_item_count: int
    """With one vector of features in each item."""
    grain_size: int


class _Workspace(NamedTuple):
    weights: Floats
    """Four rows of `_BLOCK_POINT_COUNT`."""
    block: VectorSpan
    """For each vector of features and each point of `g`: its value, then its negated gradient."""


@jit_function
def _compute_weights(
    distances: Rows, bars: Rows, start: int, count: int, take_root: bool, weights: Rows
) -> None:
    """`get_difference_weights` for four rows; 0 for padding rows, which must not affect `g`."""
    lane_count = count_lanes(weights.start)
    mask = get_lane_indices(as_vector4s(weights.start)) < bars.valid_count * lane_count
    for j in range(0, count, lane_count):
        weight = load_rows(bars, start + j)
        if take_root:
            distance = load_rows(distances, start + j)
            weight /= select(distance <= 0, INF, distance)
        store_rows(weights, j, select(mask, weight if take_root else 2 * weight, 0))


@jit_function
def _accumulate_gradients(
    f: Rows,
    f_bar: Rows,
    feature: int,
    weights: Floats,
    block: VectorSpan,
    count: int,
    is_first_block: bool,
) -> None:
    """For the vector of features that starts at `feature`."""
    mark_noinline()  # among other loops, the sums would not stay in registers
    points, total = load_rows(f, feature), splat(as_vector4s(block), 0)
    weight_rows = Rows(weights, _BLOCK_POINT_COUNT, UNROLL)
    for j in range(count):
        weight, difference = load_scalars(weight_rows, j), points - block[2 * j]
        total += weight * difference
        block[2 * j + 1] = reduce_unrolled_dot(weight, difference, block[2 * j + 1])
    store_rows(f_bar, feature, total if is_first_block else total + load_rows(f_bar, feature))


@jit_kernel
def _pull_back_distances(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[_Workspace],
    schedule: _Schedule,
    take_root: bool,
    inputs: DistanceGradientInputs,
    gradients: PointSets,
) -> None:
    if dispatch_to_openmp():
        return
    weights, block = partition_workspace(memory, layout, worker)
    row_count = schedule.row_count
    column_count = schedule.column_count
    feature_count = schedule.feature_count
    lane_count, weight_rows = count_lanes(memory), Rows(weights, _BLOCK_POINT_COUNT, UNROLL)
    item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, NO_ITEM)
    while item >= 0:
        problem = item // schedule.items_per_problem
        start = item % schedule.items_per_problem * schedule.vectors_per_item * lane_count
        length = min(
            schedule.vectors_per_item, (feature_count - start + lane_count - 1) // lane_count
        )
        stop_row = (problem + 1) * row_count
        for column in range(0, max(column_count, 1), _BLOCK_POINT_COUNT):
            count = min(_BLOCK_POINT_COUNT, column_count - column)
            g_offset = (problem * column_count + column) * feature_count
            for j in range(count):
                point = inputs.g + g_offset + j * feature_count
                for k in range(length):
                    pair = block + 2 * (k * count + j)
                    pair[0], pair[1] = load_vector(point, start + k * lane_count, feature_count), 0
            for row in range(problem * row_count, stop_row, UNROLL):
                distances = get_row_block(inputs.distances, column_count, row, stop_row)
                bars = get_row_block(inputs.distances_bar, column_count, row, stop_row)
                _compute_weights(distances, bars, column, count, take_root, weight_rows)
                f = get_row_block(inputs.f, feature_count, row, stop_row)
                f_bar = get_row_block(gradients.f, feature_count, row, stop_row)
                for k in range(length):
                    feature, pairs = start + k * lane_count, block + 2 * k * count
                    _accumulate_gradients(f, f_bar, feature, weights, pairs, count, column == 0)
            for j in range(count):
                point_bar = gradients.g + g_offset + j * feature_count
                for k in range(length):
                    gradient = -block[2 * (k * count + j) + 1]
                    store_vector(point_bar, start + k * lane_count, feature_count, gradient)
        item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, item)


@lru_cache(maxsize=256)
def _plan_launch(
    f_shape: Shape, column_count: int, dtype: np.dtype[Any], thread_count: int
) -> LaunchPlan:
    """Work items are as large as the cache allows, while each of the threads still gets one."""
    (row_count, feature_count), batch_size = f_shape[-2:], math.prod(f_shape[:-2])
    vector_count = ceil_divide(feature_count * dtype.itemsize, VECTOR_BYTES)
    point_count = max(1, min(column_count, _BLOCK_POINT_COUNT))
    vectors_per_thread = batch_size * vector_count // thread_count
    vectors_per_item = max(
        1, min(_MAX_BLOCK_VECTORS // point_count, vector_count, vectors_per_thread)
    )
    items_per_problem = ceil_divide(vector_count, vectors_per_item)
    schedule = _Schedule(
        row_count=row_count,
        column_count=column_count,
        feature_count=feature_count,
        vectors_per_item=vectors_per_item,
        items_per_problem=items_per_problem,
        item_count=batch_size * items_per_problem,
        max_item_count=batch_size * vector_count,
        grain_size=1 + 4096 // (row_count * column_count * (feature_count + 4) + 1),
    )
    lengths = _Workspace(
        weights=UNROLL * _BLOCK_POINT_COUNT, block=2 * vectors_per_item * point_count
    )
    layout = plan_workspace(lengths, dtype.itemsize)
    nanoseconds = (
        batch_size
        * feature_count
        * (0.04 * row_count * column_count + 0.3 * (row_count + column_count))
    )
    return LaunchPlan(_pull_back_distances(dtype.itemsize), dtype, layout, schedule, nanoseconds)


def compute_gradients(
    gradients: PointSets, inputs: DistanceGradientInputs, options: DistanceOptions
) -> None:
    shape, dtype, column_count = inputs.f.shape, inputs.f.dtype, inputs.g.shape[-2]
    plan = _plan_launch(shape, column_count, dtype, 1)
    if (thread_count := choose_thread_count(plan.nanoseconds, plan.schedule.max_item_count)) > 1:
        plan = _plan_launch(shape, column_count, dtype, thread_count)
    arrays = tuple(map(np.ascontiguousarray, inputs))
    launch_kernel(plan, options.take_root, arrays, gradients, thread_count=thread_count)
