"""Distributes a job's work items among its threads, through an atomic counter.

A kernel may access its arrays only while it holds an item: a worker thread can start after the
call has returned and the arrays have been freed.
"""

import os
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering, emit_call
from sinkspec.backends.kernels.cpu.runtime.control_block import (
    CLAIMED_COUNT,
    FINISHED_COUNT,
    IS_CANCELLED,
    JOB_COUNTER_ADDRESS,
    JOB_ID,
    atomic_fetch_add,
    atomic_load,
)
from sinkspec.backends.kernels.cpu.runtime.interrupts import poll_cancellation
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function

NO_ITEM = -1
# Waking a thread can take as long as a batch of problems. So after a job, a worker thread yields
# this many times before it sleeps, unless a later job starts.
_SPIN_COUNT = 200


@intrinsic
def _get_job_counter(_: Any, control: Any) -> Any:
    """Null unless the job runs on the threads of `thread_pool`."""

    def emit_code(context: Any, builder: Any, slots: Any) -> Any:
        address = builder.load(cgutils.gep(builder, slots, JOB_COUNTER_ADDRESS))
        return builder.inttoptr(address, slots.type)

    return define_lowering(control, (control,), emit_code)


@intrinsic
def yield_cpu(_: Any) -> Any:
    """Lets another thread run on this core, in case it is the one that is being waited for."""

    def emit_code(context: Any, builder: Any) -> None:
        if os.name == "posix":
            emit_call(builder, "sched_yield", cgutils.int32_t)

    return define_lowering(types.none, (), emit_code)


@jit_function
def spin_wait_for_next_job(control: Int64s) -> None:
    job_counter = _get_job_counter(control)
    for _ in range(_SPIN_COUNT if job_counter else 0):
        if atomic_load(job_counter, 0) > control[JOB_ID]:
            return
        yield_cpu()


@jit_function
def claim_item(control: Int64s, worker: int, item_count: int, previous: int) -> int:
    """Marks the `previous` item as finished, and returns the next one or `NO_ITEM`.

    Worker 0 receives `NO_ITEM` only once every item is finished.
    """
    if previous >= 0:
        atomic_fetch_add(control, FINISHED_COUNT, 1)
    elif worker == 0 and control[JOB_COUNTER_ADDRESS]:  # only now has this thread released the GIL
        atomic_fetch_add(_get_job_counter(control), 0, 1)
    should_poll = 0 <= previous < item_count - 1
    if poll_cancellation(control) if should_poll else atomic_load(control, IS_CANCELLED) != 0:
        unclaimed_count = item_count - atomic_fetch_add(control, CLAIMED_COUNT, item_count)
        atomic_fetch_add(control, FINISHED_COUNT, max(unclaimed_count, 0))
    item = atomic_fetch_add(control, CLAIMED_COUNT, 1)
    if item < item_count:
        return item
    while worker == 0 and atomic_load(control, FINISHED_COUNT) < item_count:
        poll_cancellation(control)
        yield_cpu()
    if worker:
        spin_wait_for_next_job(control)
    return NO_ITEM


@jit_function
def claim_small_item(
    control: Int64s, worker: int, item_count: int, grain_size: int, previous: int
) -> int:
    """`claim_item` with one atomic operation for every `grain_size` consecutive items."""
    if previous >= 0 and (previous + 1) % grain_size and previous + 1 < item_count:
        return previous + 1
    grain_count = (item_count + grain_size - 1) // grain_size
    return max(
        grain_size * claim_item(control, worker, grain_count, previous // grain_size), NO_ITEM
    )
