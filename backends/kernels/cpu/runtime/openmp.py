"""Runs a kernel on the OpenMP thread pool of the framework that called it.

Those threads spin for milliseconds after each of the framework's operations, on the cores that the
workers of `thread_pool` would need.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering
from sinkspec.backends.kernels.cpu.runtime.compat import FIRST_ARGUMENT_INDEX
from sinkspec.backends.kernels.cpu.runtime.control_block import (
    GOMP_PARALLEL_ADDRESS,
    JOINED_COUNT,
    THREAD_COUNT,
)
from sinkspec.backends.kernels.cpu.runtime.interrupts import emit_thread_id

# A kernel that is called with this worker index starts a parallel region, which calls it again.
OPENMP_DISPATCHER = -1
_WORKER, _CONTROL = FIRST_ARGUMENT_INDEX, FIRST_ARGUMENT_INDEX + 1


def _emit_parallel_region(kernel: Any, frame_type: Any) -> Any:
    """What each thread runs: the kernel, with the next worker index, if one is left.

    The frame holds the kernel's arguments, with the calling thread's id in place of the worker
    index. That thread is worker 0: it waits for the others inside the kernel, where it can run
    signal handlers.
    """
    region_type = ir.FunctionType(ir.VoidType(), [frame_type.as_pointer()])
    region = ir.Function(kernel.module, region_type, f"{kernel.name}.region")
    region.linkage, builder = "internal", ir.IRBuilder(region.append_basic_block())
    arguments = list(cgutils.unpack_tuple(builder, builder.load(region.args[0]), len(frame_type)))
    control, caller_id = arguments[_CONTROL], arguments[_WORKER]
    index_type = caller_id.type
    is_other = builder.icmp_unsigned(
        "!=", builder.zext(emit_thread_id(builder), index_type), caller_id
    )
    increment = builder.zext(is_other, index_type)
    joined_count = builder.atomic_rmw(
        "add", cgutils.gep(builder, control, JOINED_COUNT), increment, "monotonic"
    )
    worker = builder.select(is_other, builder.add(joined_count, increment), index_type(0))
    arguments[_WORKER] = worker
    thread_count = builder.load(cgutils.gep(builder, control, THREAD_COUNT))
    with builder.if_then(builder.icmp_signed("<", worker, thread_count)):
        builder.call(kernel, arguments)
    builder.ret_void()
    return region


@intrinsic
def dispatch_to_openmp(_: Any) -> Any:
    """Every kernel starts with this, and returns if it is true: OpenMP's threads have run it."""

    def emit_code(context: Any, builder: Any) -> Any:
        kernel, int32 = builder.function, cgutils.int32_t
        kernel.attributes.add("noinline")
        worker, control = kernel.args[_WORKER], kernel.args[_CONTROL]
        is_dispatcher = builder.icmp_signed("==", worker, worker.type(OPENMP_DISPATCHER))
        with builder.if_then(is_dispatcher):
            frame = cgutils.make_anonymous_struct(builder, kernel.args)
            thread_id = builder.zext(emit_thread_id(builder), worker.type)
            frame = builder.insert_value(frame, thread_id, _WORKER)
            region = _emit_parallel_region(kernel, frame.type)
            # 0 requests the whole pool: libgomp ends the threads that a smaller region leaves out.
            arguments = [region, cgutils.alloca_once_value(builder, frame), int32(0), int32(0)]
            signature = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
            address = builder.load(cgutils.gep(builder, control, GOMP_PARALLEL_ADDRESS))
            builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)
        return is_dispatcher

    return define_lowering(types.boolean, (), emit_code)
