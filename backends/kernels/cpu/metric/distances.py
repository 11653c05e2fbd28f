"""Pairwise distances, computed from differences wherever a product would cancel.

A row of the result belongs to a point of `f`, and a column to a point of `g`. A *panel* holds two
vectors of `g`'s points for each feature.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.metric.types import DistanceOptions, PairwiseDistances, PointSets
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.codegen import mark_noinline
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function, jit_kernel
from sinkspec.backends.kernels.cpu.runtime.launch_plan import LaunchPlan, launch_kernel
from sinkspec.backends.kernels.cpu.runtime.openmp import dispatch_to_openmp
from sinkspec.backends.kernels.cpu.runtime.row_blocks import get_row_block, multiply_by_panel
from sinkspec.backends.kernels.cpu.runtime.simd import (
    UNROLL,
    any_lane,
    as_scalars,
    as_vector4s,
    count_lanes,
    horizontal_sum,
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
from sinkspec.backends.kernels.cpu.runtime.transpose import gather_lanes
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF, sqrt
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.runtime.work_queue import NO_ITEM, claim_small_item
from sinkspec.backends.kernels.cpu.runtime.workspace import partition_workspace, plan_workspace
from sinkspec.backends.kernels.integers import ceil_divide, round_up
from sinkspec.spec.rules import Shape

# From this many features on, a vector runs along them, and otherwise along a panel. With as many
# points on each side too, the squared distance is expanded into a matrix product.
_MIN_LONG_SIZE = 24
# A work item has at most this many points of each side.
_MAX_BLOCK_SIZE = 128


class _Schedule(NamedTuple):
    row_count: int
    column_count: int
    feature_count: int
    block_row_count: int
    row_block_count: int
    column_block_count: int
    item_count: int
    grain_size: int
    is_expanded: bool
    panel_slots: Int64s


class _Workspace(NamedTuple):
    panel: VectorSpan
    """The points' squared norms follow the last feature."""
    mean: VectorSpan
    centred_rows: VectorSpan
    """A block of `f` minus `mean`, with each point padded to whole vectors."""
    squared_norms: Floats


@jit_function
def _measure_to_point(
    rows: Rows, point: Floats, output: Rows, column: int, take_root: bool
) -> None:
    total, feature_count = splat(as_vector4s(point), 0), rows.stride
    for k in range(0, feature_count, count_lanes(point)):
        difference = load_rows(rows, k) - load_vector(point, k, feature_count)
        total += difference * difference
    total = horizontal_sum(total)
    store_scalars(output, column, sqrt(total) if take_root else total)


@jit_function
def _measure_to_panel(
    rows: Rows, panel: VectorSpan, output: Rows, column: int, take_root: bool
) -> None:
    for half in range(1 if column + count_lanes(panel) >= output.stride else 2):
        total = splat(as_vector4s(panel), 0)
        for k in range(rows.stride):
            difference = load_scalars(rows, k) - panel[2 * k + half]
            total += difference * difference
        store_rows(output, column + half * count_lanes(panel), sqrt(total) if take_root else total)


@jit_function
def _centre_rows(workspace: _Workspace, f: Floats, row_count: int, feature_count: int) -> None:
    """Fills `mean`, `centred_rows` and `squared_norms`."""
    mean, lane_count = workspace.mean, count_lanes(f)
    length = (feature_count + lane_count - 1) // lane_count
    for k in range(length):
        mean[k] = 0
    for row in range(row_count):
        for k in range(length):
            mean[k] += load_vector(f + row * feature_count, k * lane_count, feature_count) * (
                1 / row_count
            )
    for row in range(0, row_count, UNROLL):
        source = get_row_block(f, feature_count, row, row_count)
        target = get_row_block(
            as_scalars(workspace.centred_rows), length * lane_count, row, row_count
        )
        total = splat(as_vector4s(f), 0)
        for k in range(length):
            entries = load_rows(source, k * lane_count) - mean[k]
            store_rows(target, k * lane_count, entries)
            total += entries * entries
        store_scalars(workspace.squared_norms, row, horizontal_sum(total))


@jit_function
def _centre_panel(panel: VectorSpan, feature_count: int, mean: Floats) -> None:
    left_norms = right_norms = splat(panel, 0)
    for k in range(feature_count):
        panel[2 * k] = left = panel[2 * k] - mean[k]
        panel[2 * k + 1] = right = panel[2 * k + 1] - mean[k]
        left_norms, right_norms = left_norms + left * left, right_norms + right * right
    panel[2 * feature_count], panel[2 * feature_count + 1] = left_norms, right_norms


@jit_function
def _measure_by_product(
    rows: Rows,
    row_norms: Floats,
    panel: VectorSpan,
    feature_count: int,
    output: Rows,
    column: int,
    take_root: bool,
) -> bool:
    """‖f‖² + ‖g‖² − 2⟨f, g⟩. Returns whether any entry cancelled over two bits and is left NaN."""
    mark_noinline()  # among other loops, the sums would not stay in registers
    products = multiply_by_panel(rows, panel, feature_count)
    squared_norms, has_nan = load_scalars(row_norms, 0), False
    for half in range(2):
        norm_sum = squared_norms + panel[2 * feature_count + half]
        total = norm_sum - 2 * products[half]
        is_accurate = (total > 0.25 * norm_sum) & (total < INF)
        total, has_nan = select(is_accurate, total, math.nan), has_nan | any_lane(~is_accurate)
        store_rows(output, column + half * count_lanes(panel), sqrt(total) if take_root else total)
    return has_nan


@jit_kernel
def _measure_blocks(
    worker: int,
    control: Int64s,
    memory: Floats,
    layout: Layout[_Workspace],
    schedule: _Schedule,
    take_root: bool,
    f: Floats,
    g: Floats,
    distances: Floats,
) -> None:
    if dispatch_to_openmp():
        return
    workspace = partition_workspace(memory, layout, worker)
    panel, lane_count, is_expanded = workspace.panel, count_lanes(f), schedule.is_expanded
    row_count = schedule.row_count
    column_count = schedule.column_count
    feature_count = schedule.feature_count
    padded_count = (feature_count + lane_count - 1) // lane_count * lane_count
    block_count = schedule.row_block_count * schedule.column_block_count
    item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, NO_ITEM)
    while item >= 0:
        problem, block = item // block_count, item % block_count
        first_row = block // schedule.column_block_count * schedule.block_row_count
        first_column = block % schedule.column_block_count * _MAX_BLOCK_SIZE
        valid_count = min(schedule.block_row_count, row_count - first_row)
        stop_column = min(column_count, first_column + _MAX_BLOCK_SIZE)
        f_block = f + (problem * row_count + first_row) * feature_count
        g_points = g + problem * column_count * feature_count
        output_block = distances + (problem * row_count + first_row) * column_count
        if is_expanded:
            _centre_rows(workspace, f_block, valid_count, feature_count)
        for column in range(first_column, stop_column, 2 * lane_count):
            for half in range(2 if is_expanded or feature_count < _MIN_LONG_SIZE else 0):
                start = min(column + half * lane_count, column_count - 1)
                if column + half * lane_count < column_count or is_expanded:
                    points = Rows(
                        g_points + start * feature_count, feature_count, column_count - start
                    )
                    gather_lanes(points, feature_count, panel + half, schedule.panel_slots)
            if is_expanded:
                _centre_panel(panel, feature_count, as_scalars(workspace.mean))
            for row in range(0, valid_count, UNROLL):
                rows = get_row_block(f_block, feature_count, row, valid_count)
                output = get_row_block(output_block, column_count, row, valid_count)
                if feature_count < _MIN_LONG_SIZE:
                    _measure_to_panel(rows, panel, output, column, take_root)
                    continue
                centred = get_row_block(
                    as_scalars(workspace.centred_rows), padded_count, row, valid_count
                )
                norms = workspace.squared_norms + row
                if not is_expanded or _measure_by_product(
                    centred, norms, panel, feature_count, output, column, take_root
                ):
                    for j in range(column, min(stop_column, column + 2 * lane_count)):
                        if not is_expanded or any_lane(~(load_scalars(output, j) >= 0)):
                            _measure_to_point(
                                rows, g_points + j * feature_count, output, j, take_root
                            )
        item = claim_small_item(control, worker, schedule.item_count, schedule.grain_size, item)


@lru_cache(maxsize=256)
def _plan_launch(shape: Shape, feature_count: int, dtype: np.dtype[Any]) -> LaunchPlan:
    """`shape` is that of the distances."""
    (row_count, column_count), batch_size = shape[-2:], math.prod(shape[:-2])
    row_block_count = ceil_divide(row_count, _MAX_BLOCK_SIZE)
    column_block_count = ceil_divide(column_count, _MAX_BLOCK_SIZE)
    block_row_count = round_up(ceil_divide(row_count, row_block_count), UNROLL)
    is_expanded = min(row_count, column_count, feature_count) >= _MIN_LONG_SIZE
    panel_length = feature_count if is_expanded or feature_count < _MIN_LONG_SIZE else 0
    point_length = ceil_divide(feature_count * dtype.itemsize, VECTOR_BYTES) if is_expanded else 0
    lengths = _Workspace(
        panel=2 * (panel_length + 1),
        mean=point_length,
        centred_rows=block_row_count * point_length,
        squared_norms=block_row_count,
    )
    schedule = _Schedule(
        row_count=row_count,
        column_count=column_count,
        feature_count=feature_count,
        block_row_count=block_row_count,
        row_block_count=row_block_count,
        column_block_count=column_block_count,
        item_count=batch_size * row_block_count * column_block_count,
        grain_size=1 + 4096 // (row_count * column_count * (feature_count + 4)),
        is_expanded=is_expanded,
        panel_slots=np.arange(0, 2 * panel_length, 2, dtype=np.int64),
    )
    input_size = batch_size * (row_count + column_count) * feature_count
    nanoseconds = math.prod(shape) * (0.3 + 0.03 * feature_count) + 0.15 * input_size
    layout = plan_workspace(lengths, dtype.itemsize)
    return LaunchPlan(_measure_blocks(dtype.itemsize), dtype, layout, schedule, nanoseconds)


def compute_distances(
    outputs: PairwiseDistances, points: PointSets, options: DistanceOptions
) -> None:
    distances = outputs.distances
    f = np.ascontiguousarray(points.f)
    g = np.ascontiguousarray(points.g)
    if distances.size:
        plan = _plan_launch(distances.shape, f.shape[-1], f.dtype)
        launch_kernel(plan, options.take_root, f, g, distances)
