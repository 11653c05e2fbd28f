"""The workspace and the schedule of a *group*: as many problems as a vector has lanes.

The columns of a problem are padded to whole *tiles*, of four columns or one vector4 each.
"""

import math
from typing import NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.simd import UNROLL
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.transport.selection import get_matrix_shape
from sinkspec.backends.kernels.integers import ceil_divide, round_up
from sinkspec.spec.rules import Shape


class LaneGroup(NamedTuple):
    """Each element of a span holds one number of every problem in the group."""

    row_count: int
    column_count: int
    tile_count: int
    history_length: int
    cost: VectorSpan
    gibbs_kernel: VectorSpan
    a: VectorSpan
    inverse_a: VectorSpan
    u: VectorSpan
    row_min: VectorSpan
    """Of `cost − absorbed_g`."""
    b: VectorSpan
    v: VectorSpan
    absorbed_g: VectorSpan
    column_sums: VectorSpan
    scratch: VectorSpan
    """Long enough for a column, and for Newton's linear system."""
    v_history: VectorSpan
    """`v` from before each of `history_length` sweeps."""


class GroupSchedule(NamedTuple):
    batch_size: int
    problems_per_item: int
    item_count: int
    is_transposed: bool
    """Whether the kernel's rows are the caller's columns."""
    matrix_slots: Int64s
    """The index in `LaneGroup.cost` of each entry of the caller's matrix."""
    identity_slots: Int64s
    """0, 1, 2, …"""


def get_group_lengths(shape: Shape, is_transposed: bool, history_length: int = 0) -> LaneGroup:
    """The argument of `plan_workspace`."""
    row_count, column_count = get_matrix_shape(shape, is_transposed)
    padded_count = round_up(column_count, UNROLL)
    return LaneGroup(
        row_count=row_count,
        column_count=column_count,
        tile_count=padded_count // UNROLL,
        history_length=history_length,
        cost=row_count * padded_count,
        gibbs_kernel=row_count * padded_count,
        a=row_count,
        inverse_a=row_count,
        u=row_count,
        row_min=row_count,
        b=padded_count,
        v=padded_count,
        absorbed_g=padded_count,
        column_sums=padded_count,
        scratch=max(row_count, get_system_length(padded_count)),
        v_history=history_length * padded_count,
    )


def get_system_length(padded_count: int) -> int:
    """Newton's linear system has a matrix of edge weights, a right-hand side and a ridge."""
    return padded_count * (padded_count + 2)


def schedule_groups(shape: Shape, itemsize: int, is_transposed: bool) -> GroupSchedule:
    row_count, column_count = get_matrix_shape(shape, is_transposed)
    batch_size, padded_count = math.prod(shape[:-2]), round_up(column_count, UNROLL)
    problems_per_item = VECTOR_BYTES // itemsize * (1 + 1024 // (row_count * column_count))
    slots = np.arange(row_count * padded_count, dtype=np.int64).reshape(row_count, padded_count)
    slots = slots[:, :column_count]
    return GroupSchedule(
        batch_size=batch_size,
        problems_per_item=problems_per_item,
        item_count=ceil_divide(batch_size, problems_per_item),
        is_transposed=is_transposed,
        matrix_slots=(slots.T if is_transposed else slots).ravel(),
        identity_slots=np.arange(max(row_count, column_count), dtype=np.int64),
    )
