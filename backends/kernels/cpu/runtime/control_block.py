"""The int64 array `control`, through which the threads of one kernel call (a *job*) communicate.

Slots that different threads write often are a cache line apart.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering

CONTROL_SLOT_COUNT = 48
# Work items.
CLAIMED_COUNT, FINISHED_COUNT = 0, 8
# The address of the process's counter of started jobs, and its value once this job has started.
JOB_COUNTER_ADDRESS, JOB_ID = 9, 10
# `THREAD_COUNT` is 0 for a single thread. The other two are for OpenMP.
GOMP_PARALLEL_ADDRESS, THREAD_COUNT, JOINED_COUNT = 11, 12, 13
# The chunks of a pass over one large problem.
PASS_TASK = 16
PASS_PROBLEM = 17
IS_SHUT_DOWN = 18
UNCLAIMED_CHUNK_COUNT = 24
FINISHED_CHUNK_COUNT = 32
# An exception from a signal handler occupies three slots: its type, value and traceback.
IS_CANCELLED, NEXT_POLL_TIME, EXCEPTION = 40, 41, 42


@intrinsic
def atomic_fetch_add(_: Any, counters: Any, slot: Any, amount: Any) -> Any:
    def emit_code(context: Any, builder: Any, pointer: Any, index: Any, value: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(pointer, [index]), value, "acq_rel")

    return define_lowering(types.int64, (counters, slot, amount), emit_code)


@intrinsic
def atomic_load(_: Any, counters: Any, slot: Any) -> Any:
    def emit_code(context: Any, builder: Any, pointer: Any, index: Any) -> Any:
        return builder.load_atomic(builder.gep(pointer, [index]), "acquire", 8)

    return define_lowering(types.int64, (counters, slot), emit_code)


@intrinsic
def atomic_store(_: Any, counters: Any, slot: Any, new_value: Any) -> Any:
    def emit_code(context: Any, builder: Any, pointer: Any, index: Any, value: Any) -> None:
        builder.store_atomic(value, builder.gep(pointer, [index]), "release", 8)

    return define_lowering(types.none, (counters, slot, new_value), emit_code)
