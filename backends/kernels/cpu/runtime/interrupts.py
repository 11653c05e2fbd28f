"""Runs Python's signal handlers during a kernel, and cancels the job if one raises.

Python runs its handlers on the main thread, and only on request. So that thread acquires the GIL
at intervals and requests it. An exception is stored in the job's `control` array until all threads
have left the job. No handler is installed or replaced.
"""

import ctypes
import os
import sys
import threading
import time
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import Int64s
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering, emit_call, mark_noinline
from sinkspec.backends.kernels.cpu.runtime.control_block import (
    EXCEPTION,
    IS_CANCELLED,
    NEXT_POLL_TIME,
    atomic_load,
    atomic_store,
)
from sinkspec.backends.kernels.cpu.runtime.jit import (
    jit_function,
    jit_llvm_inline,
    with_python_fallback,
)
from sinkspec.backends.kernels.cpu.runtime.vector_math import KEEP_SUBNORMALS, set_flush_mode

# Acquiring the GIL can take 5 ms when another thread holds it.
_POLL_INTERVAL_MILLISECONDS = 100
# A problem reads no clock until it has processed this many entries.
_UNPOLLED_ENTRY_COUNT = 2**20

# Cached code cannot contain an address, so it refers to this variable by a symbol.
_MAIN_THREAD_SYMBOL = "sinkspec_main_thread_id"
_main_thread_id = ctypes.c_ulong(threading.main_thread().ident or 0)
binding.add_symbol(_MAIN_THREAD_SYMBOL, ctypes.addressof(_main_thread_id))
_THREAD_ID_TYPE = ir.IntType(8 * ctypes.sizeof(_main_thread_id))


def _update_main_thread_id() -> None:
    _main_thread_id.value = threading.get_ident()


if sys.platform == "win32":
    _clock_address = ctypes.cast(ctypes.windll.kernel32.GetTickCount64, ctypes.c_void_p).value
    binding.add_symbol("GetTickCount64", _clock_address)
else:
    os.register_at_fork(after_in_child=_update_main_thread_id)


def raise_stored_exception(control: Int64s) -> None:
    """Raises the exception that a signal handler raised during the job."""
    prototype = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)
    prototype(("PyErr_Restore", ctypes.pythonapi))(*control[EXCEPTION : EXCEPTION + 3].tolist())


def emit_thread_id(builder: Any) -> Any:
    return emit_call(builder, "PyThread_get_thread_ident", _THREAD_ID_TYPE)


@intrinsic
def _is_main_thread(_: Any) -> Any:
    def emit_code(context: Any, builder: Any) -> Any:
        variable = builder.module.globals.get(_MAIN_THREAD_SYMBOL) or ir.GlobalVariable(
            builder.module, _THREAD_ID_TYPE, _MAIN_THREAD_SYMBOL
        )
        return builder.icmp_unsigned("==", emit_thread_id(builder), builder.load(variable))

    return define_lowering(types.boolean, (), emit_code)


@intrinsic
def _get_milliseconds(_: Any) -> Any:
    """The time of a monotonic clock."""

    def emit_code(context: Any, builder: Any) -> Any:
        int64 = ir.IntType(64)
        if sys.platform == "win32":
            return emit_call(builder, "GetTickCount64", int64)
        timespec = cgutils.alloca_once(builder, int64, 2)
        clock_id = cgutils.int32_t(time.CLOCK_MONOTONIC)
        emit_call(builder, "clock_gettime", cgutils.int32_t, clock_id, timespec)
        seconds, nanoseconds = (builder.load(cgutils.gep(builder, timespec, k)) for k in (0, 1))
        return builder.add(
            builder.mul(seconds, int64(1000)), builder.sdiv(nanoseconds, int64(10**6))
        )

    return define_lowering(types.int64, (), emit_code)


@intrinsic
def _run_signal_handlers(_: Any, control: Any) -> Any:
    """Returns whether a handler raised an exception, which is then stored in `control`."""

    def emit_code(context: Any, builder: Any, slots: Any) -> Any:
        python = context.get_python_api(builder)
        gil_state = python.gil_ensure()
        status = emit_call(builder, "PyErr_CheckSignals", cgutils.int32_t)
        has_raised = cgutils.is_not_null(builder, status)
        with builder.if_then(has_raised):
            pointers = [cgutils.gep(builder, slots, EXCEPTION + k) for k in range(3)]
            pointers = [builder.bitcast(pointer, python.pyobjptr) for pointer in pointers]
            emit_call(builder, "PyErr_Fetch", ir.VoidType(), *pointers)
        python.gil_release(gil_state)
        return has_raised

    return define_lowering(types.boolean, (control,), emit_code)


@jit_function
def poll_cancellation(control: Int64s) -> bool:
    """Whether the job is cancelled. The main thread first runs signal handlers, if that is due."""
    mark_noinline()
    if not atomic_load(control, IS_CANCELLED) and _is_main_thread():
        now, poll_time = _get_milliseconds(), control[NEXT_POLL_TIME]
        if now >= poll_time:
            control[NEXT_POLL_TIME] = now + _POLL_INTERVAL_MILLISECONDS
            if poll_time:
                flush_mode = set_flush_mode(KEEP_SUBNORMALS)  # a handler is the user's code
                atomic_store(control, IS_CANCELLED, np.int64(_run_signal_handlers(control)))
                set_flush_mode(flush_mode)
    return atomic_load(control, IS_CANCELLED) != 0


@with_python_fallback(lambda control, entry_count: False)
@jit_llvm_inline
def is_cancelled(control: Int64s, entry_count: int) -> bool:
    """For a loop that has processed `entry_count` entries of one problem so far."""
    return entry_count > _UNPOLLED_ENTRY_COUNT and poll_cancellation(control)
