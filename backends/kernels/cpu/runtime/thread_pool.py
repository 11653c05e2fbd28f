"""Runs a kernel on several threads.

Numba's own pools are either not thread-safe or not fork-safe. Here the calling thread always works,
and worker threads only claim items from `work_queue`. A worker that starts late, or never, delays
nothing, so concurrent calls cannot deadlock.
"""

import array
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime import interrupts
from sinkspec.backends.kernels.cpu.runtime.annotations import Floats, Int64s, Layout
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering
from sinkspec.backends.kernels.cpu.runtime.control_block import (
    CONTROL_SLOT_COUNT,
    GOMP_PARALLEL_ADDRESS,
    IS_CANCELLED,
    JOB_COUNTER_ADDRESS,
    JOB_ID,
    THREAD_COUNT,
)
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel
from sinkspec.backends.kernels.cpu.runtime.openmp import OPENMP_DISPATCHER
from sinkspec.backends.threads import get_thread_limit, thread_state

# A thread with less work than this does not amortise its start.
_MIN_NANOSECONDS_PER_THREAD = 60_000

# Copying and indexing an `array.array` take a third of the time that NumPy needs.
_ZERO_CONTROL = array.array("q", [0] * CONTROL_SLOT_COUNT)
_job_counter = array.array("q", [0])
_job_counter_address, _ = _job_counter.buffer_info()
_job_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
_worker_threads: list[threading.Thread] = []


def _reset_pool() -> None:
    global _job_queue
    _job_queue = queue.SimpleQueue()
    _worker_threads.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool)


def choose_thread_count(nanoseconds: float, item_count: int) -> int:
    """For a job of `item_count` work items, which one thread would run in about `nanoseconds`."""
    if nanoseconds < 2 * _MIN_NANOSECONDS_PER_THREAD or item_count < 2:
        return 1
    return min(int(nanoseconds / _MIN_NANOSECONDS_PER_THREAD), item_count, get_thread_limit())


def run_kernel(kernel: Callable[..., Any], thread_count: int, *arguments: Any) -> None:
    """Calls `kernel(worker, control, *arguments)` on `thread_count` threads; this one is worker 0.

    If a signal handler raises an exception, the outputs are undefined, and the exception is raised
    here once no thread holds a work item.
    """
    control = _ZERO_CONTROL[:]
    if thread_count == 1:
        kernel(0, control, *arguments)
    elif gomp_parallel := thread_state.gomp_parallel:
        control[GOMP_PARALLEL_ADDRESS], control[THREAD_COUNT] = gomp_parallel, thread_count
        kernel(OPENMP_DISPATCHER, control, *arguments)
    else:
        _run_on_worker_threads(kernel, thread_count, control, arguments)
    if control[IS_CANCELLED]:
        interrupts.raise_stored_exception(control)


def _run_worker_loop(job_queue: queue.SimpleQueue[Any]) -> None:
    while True:
        kernel, worker, control, addresses, _references = job_queue.get()
        kernel(worker, control, *addresses)


@intrinsic
def _cast_to_address(_: Any, span: Any) -> Any:
    return define_lowering(types.int64, (span,), lambda c, b, p: b.ptrtoint(p, cgutils.intp_t))


@jit_kernel
def _get_address(span: Floats) -> int:
    return _cast_to_address(span)


def _replace_arrays(record: tuple[Any, ...], convert: Callable[[Any], int]) -> tuple[Any, ...]:
    """Converts the arrays in nested records. A `Layout` has none."""
    return tuple(
        [
            convert(x)
            if (value_type := type(x)) is np.ndarray
            else _replace_arrays(x, convert)
            if value_type is not Layout and isinstance(x, tuple)
            else x
            for x in record
        ]
    )


def _run_on_worker_threads(
    kernel: Callable[..., Any], thread_count: int, control: Int64s, arguments: tuple[Any, ...]
) -> None:
    control[JOB_COUNTER_ADDRESS], control[JOB_ID] = _job_counter_address, _job_counter[0] + 1
    control[THREAD_COUNT] = thread_count
    # A worker cannot drop a reference until it acquires the GIL again, which may be long after the
    # call. So it receives addresses, and its references are cleared once the work is done.
    references, addresses = [arguments], _replace_arrays(arguments, _get_address(4))
    try:
        for worker in range(1, thread_count):
            if len(_worker_threads) < worker:
                thread = threading.Thread(
                    target=_run_worker_loop, name="sinkspec", args=(_job_queue,), daemon=True
                )
                thread.start()
                _worker_threads.append(thread)
            _job_queue.put((kernel, worker, control, addresses, references))
        kernel(0, control, *arguments)
    except BaseException:
        # The other threads may have started, and only worker 0 can stop them and wait for them.
        control[IS_CANCELLED] = 1
        kernel(0, control, *arguments)
        raise
    references.clear()
