"""Sizes a kernel's scratch memory and partitions it into buffers, from one description.

A workspace is a named tuple, possibly nested, of spans and scalars. The launcher fills one in with
the length of each span, and `plan_workspace` turns it into a `Layout`. In the kernel,
`partition_workspace` turns that into the same named tuple with pointers. Scalars pass unchanged.
Every buffer is aligned and padded to whole vectors.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import (
    SCALAR_ANNOTATIONS,
    Layout,
    RecordT,
    get_element_name,
    get_field_annotations,
    is_record_type,
)
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering
from sinkspec.backends.kernels.cpu.runtime.jit import with_python_fallback
from sinkspec.backends.kernels.cpu.runtime.record_types import to_numba_type
from sinkspec.backends.kernels.cpu.runtime.vector_types import CACHE_LINE_BYTES, VECTOR_BYTES, Span
from sinkspec.backends.kernels.integers import ceil_divide


def _get_element_bytes(annotation: Any, itemsize: int) -> int:
    name = get_element_name(annotation)
    return {"vector": VECTOR_BYTES, "float": itemsize}.get(name) or np.dtype(name).itemsize


def plan_workspace(lengths: RecordT, itemsize: int) -> Layout[RecordT]:
    """`lengths` has the number of elements of each span. `itemsize` is a float's size in bytes."""
    vector_count = 0

    def assign_offset(annotation: Any, value: Any) -> Any:
        nonlocal vector_count
        if annotation in SCALAR_ANNOTATIONS:
            return value
        if is_record_type(annotation):
            return annotation(*map(assign_offset, get_field_annotations(annotation), value))
        offset = vector_count
        vector_count += ceil_divide(value * _get_element_bytes(annotation, itemsize), VECTOR_BYTES)
        return offset

    offsets = assign_offset(type(lengths), lengths)
    # One extra cache line is for alignment, and one prevents false sharing between threads.
    return Layout((vector_count * VECTOR_BYTES + 2 * CACHE_LINE_BYTES) // itemsize, offsets)


def _partition_in_numpy(memory: np.ndarray, layout: Layout[Any], thread_index: int) -> Any:
    own_bytes = memory[thread_index * layout.thread_stride :].view(np.uint8)

    def build_view(annotation: Any, value: Any) -> Any:
        if annotation in SCALAR_ANNOTATIONS:
            return value
        if is_record_type(annotation):
            return annotation(*map(build_view, get_field_annotations(annotation), value))
        name = get_element_name(annotation)
        dtype = memory.dtype if name in ("float", "vector") else name
        return own_bytes[value * VECTOR_BYTES :].view(dtype)

    return build_view(type(layout.offsets), layout.offsets)


@with_python_fallback(_partition_in_numpy)
@intrinsic
def partition_workspace(_: Any, memory: Any, layout: Any, thread_index: Any) -> Any:
    """One thread's workspace record. `memory` has `layout.thread_stride` floats for each."""
    workspace_type = to_numba_type(layout[1].instance_class, memory.dtype)

    def emit_code(context: Any, builder: Any, pointer: Any, layout_value: Any, index: Any) -> Any:
        thread_stride, offsets = cgutils.unpack_tuple(builder, layout_value)
        start = builder.gep(pointer, [builder.mul(index, thread_stride)])
        misalignment = builder.neg(builder.ptrtoint(start, cgutils.intp_t))
        padding = builder.and_(misalignment, cgutils.intp_t(CACHE_LINE_BYTES - 1))
        start = builder.gep(builder.bitcast(start, cgutils.voidptr_t), [padding])

        def emit_field(field_type: Any, value: Any) -> Any:
            if isinstance(field_type, types.BaseTuple):
                fields = map(emit_field, field_type, cgutils.unpack_tuple(builder, value))
                return context.make_tuple(builder, field_type, list(fields))
            if not isinstance(field_type, Span):
                return value
            address = builder.gep(start, [builder.mul(value, value.type(VECTOR_BYTES))])
            return builder.bitcast(address, context.get_value_type(field_type))

        return emit_field(workspace_type, offsets)

    return define_lowering(workspace_type, (memory, layout, types.int64), emit_code)
