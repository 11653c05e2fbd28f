"""Threads claim whole problems or, when there are too few of those, the chunks of each pass.

Chunks depend on the shape alone and are summed in order, so results do not depend on the number
of threads.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.codegen import mark_noinline
from sinkspec.backends.kernels.cpu.runtime.control_block import (
    FINISHED_CHUNK_COUNT,
    IS_SHUT_DOWN,
    PASS_PROBLEM,
    PASS_TASK,
    THREAD_COUNT,
    UNCLAIMED_CHUNK_COUNT,
    atomic_fetch_add,
    atomic_load,
    atomic_store,
)
from sinkspec.backends.kernels.cpu.runtime.interrupts import poll_cancellation
from sinkspec.backends.kernels.cpu.runtime.jit import (
    NON_LITERAL_FALSE,
    NON_LITERAL_TRUE,
    jit_function,
    jit_llvm_inline,
)
from sinkspec.backends.kernels.cpu.runtime.simd import splat
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.runtime.work_queue import spin_wait_for_next_job, yield_cpu
from sinkspec.backends.kernels.cpu.transport.numerics import add_compensated
from sinkspec.backends.kernels.cpu.transport.selection import get_matrix_shape
from sinkspec.backends.kernels.integers import ceil_divide, round_up
from sinkspec.spec.rules import Shape

# The last argument of a pass runner.
AS_LEADER, AS_FOLLOWER = NON_LITERAL_TRUE, NON_LITERAL_FALSE
# A follower reads the problem and the task from `control`, and ignores these arguments.
UNUSED = np.int64(0)


class ChunkSchedule(NamedTuple):
    batch_size: int
    is_transposed: bool
    """Whether the kernel's rows are the caller's columns."""
    row_count: int
    column_count: int
    chunk_row_count: int
    chunk_count: int
    item_count: int
    """An upper bound on the number of chunks in the batch."""


class PassContext(NamedTuple):
    control: Int64s
    chunk_count: int
    is_shared: bool
    """Whether all threads work on one problem, in the workspace of worker 0, which leads."""


def schedule_chunks(shape: Shape, itemsize: int, is_transposed: bool = False) -> ChunkSchedule:
    row_count, column_count = get_matrix_shape(shape, is_transposed)
    batch_size = math.prod(shape[:-2])
    target_count = max(
        min(row_count * column_count >> 16, row_count // 16, 32), row_count // 1024, 1
    )
    chunk_row_count = round_up(ceil_divide(row_count, target_count), VECTOR_BYTES // itemsize)
    return ChunkSchedule(
        batch_size=batch_size,
        is_transposed=is_transposed,
        row_count=row_count,
        column_count=column_count,
        chunk_row_count=chunk_row_count,
        chunk_count=ceil_divide(row_count, chunk_row_count),
        item_count=batch_size * target_count,
    )


@jit_llvm_inline
def build_pass_context(control: Int64s, schedule: ChunkSchedule) -> PassContext:
    thread_count = control[THREAD_COUNT]
    is_shared = 1 < thread_count <= schedule.chunk_count and schedule.batch_size < 4 * thread_count
    return PassContext(control, schedule.chunk_count, is_shared)


@jit_llvm_inline
def signal_shutdown(control: Int64s) -> None:
    """Tells the followers that no pass will follow."""
    atomic_store(control, IS_SHUT_DOWN, 1)


@jit_function
def sum_chunks(
    partials: VectorSpan, chunk_count: int, stride: int, length: int, totals: VectorSpan
) -> None:
    """Adds the chunks' results, which are `length` vectors long and `stride` apart."""
    for k in range(length):
        total = compensation = splat(totals, 0)
        for chunk in range(chunk_count):
            total, compensation = add_compensated(total, compensation, partials[chunk * stride + k])
        totals[k] = total


def define_pass_runner(run_chunk: Callable[[Any, int, int, int], None]) -> Any:
    """From `run_chunk(state, problem, task, chunk)`, where `state.passes` is a `PassContext`."""

    @jit_function
    def run_pass(state: Any, problem: int, task: int, is_leader: bool) -> None:
        """The leader runs one pass. A follower takes part in all that the leader announces."""
        mark_noinline()
        control, chunk_count, is_shared = state.passes
        chunk = -1
        if is_shared and is_leader:
            control[PASS_TASK], control[PASS_PROBLEM] = task, problem
            control[FINISHED_CHUNK_COUNT] = 0
            atomic_store(control, UNCLAIMED_CHUNK_COUNT, chunk_count)
        while True:
            if not is_shared:
                chunk += 1
                if chunk == chunk_count:
                    return
            elif atomic_load(control, UNCLAIMED_CHUNK_COUNT) > 0:
                chunk = chunk_count - atomic_fetch_add(control, UNCLAIMED_CHUNK_COUNT, -1)
                if chunk >= chunk_count:
                    continue
                task, problem = control[PASS_TASK], control[PASS_PROBLEM]
            elif is_leader and atomic_load(control, FINISHED_CHUNK_COUNT) == chunk_count:
                return
            elif not is_leader and atomic_load(control, IS_SHUT_DOWN) > 0:
                spin_wait_for_next_job(control)
                return
            else:
                poll_cancellation(control)
                yield_cpu()
                continue
            if chunk_count == 1 or not poll_cancellation(control):
                run_chunk(state, problem, task, chunk)
            if is_shared:
                atomic_fetch_add(control, FINISHED_CHUNK_COUNT, 1)

    return run_pass
