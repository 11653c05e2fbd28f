"""Distributes the rows of feature arrays among threads, in ranges that are multiples of four."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.primitive import Record
from sinkspec.backends.kernels.cpu.runtime import thread_pool
from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s
from sinkspec.backends.kernels.cpu.runtime.jit import jit_function
from sinkspec.backends.kernels.cpu.runtime.simd import UNROLL
from sinkspec.backends.kernels.cpu.runtime.thread_pool import choose_thread_count
from sinkspec.backends.kernels.cpu.runtime.work_queue import claim_item

_NANOSECONDS_PER_ENTRY = 0.15


@jit_function
def claim_rows(
    control: Int64s, worker: int, row_count: int, feature_count: int, previous: int
) -> tuple[int, int, int]:
    """`claim_item`, followed by the start and the stop of the item's rows."""
    rows_per_item = UNROLL * (1 + 4096 // max(feature_count, 1))
    item = claim_item(control, worker, (row_count + rows_per_item - 1) // rows_per_item, previous)
    return item, item * rows_per_item, min(row_count, (item + 1) * rows_per_item)


def launch_row_kernel(kernel: Callable[[int], Any], inputs: Record, *arguments: Any) -> None:
    """Runs `kernel(worker, control, row_count, feature_count, inputs, *arguments)`.

    The first field of `inputs` has the shape of the features. Any other may be `None`.
    """
    features = inputs[0]
    row_count = math.prod(features.shape[:-1])
    arrays = tuple([x if x is None else np.ascontiguousarray(x) for x in inputs])
    nanoseconds = features.size * (len(inputs) + 1) * _NANOSECONDS_PER_ENTRY
    thread_count = choose_thread_count(nanoseconds, row_count // UNROLL)
    thread_pool.run_kernel(
        kernel(features.itemsize), thread_count, row_count, features.shape[-1], arrays, *arguments
    )
