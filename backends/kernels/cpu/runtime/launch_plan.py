"""Everything about a kernel call that depends only on shapes, so that launchers can cache it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.kernels.cpu.runtime import thread_pool
from sinkspec.backends.kernels.cpu.runtime.annotations import Layout
from sinkspec.backends.kernels.cpu.runtime.thread_pool import choose_thread_count


class LaunchPlan(NamedTuple):
    kernel: Callable[..., Any]
    """Its parameters are `(worker, control, memory, layout, schedule, *arguments)`."""
    dtype: np.dtype[Any]
    layout: Layout[Any]
    schedule: Any
    """The kernel's record of how the batch is divided into its `item_count` work items."""
    nanoseconds: float
    """An estimate of the time on one thread."""


def launch_kernel(plan: LaunchPlan, *arguments: Any, thread_count: int = 0) -> None:
    """Allocates a workspace for each thread, and runs the kernel."""
    kernel, dtype, layout, schedule, nanoseconds = plan
    thread_count = thread_count or choose_thread_count(nanoseconds, schedule.item_count)
    memory = np.empty(thread_count * layout.thread_stride, dtype)
    thread_pool.run_kernel(kernel, thread_count, memory, layout, schedule, *arguments)
