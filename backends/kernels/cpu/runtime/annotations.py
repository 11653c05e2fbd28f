"""The annotations from which kernel signatures and workspace layouts are derived.

A kernel parameter is an `int`, a `float`, a `bool`, a span, or a named tuple of those. A span is a
pointer without a length. From Python it accepts a contiguous array, an address or `None`.
"""

from typing import Annotated, Any, Generic, NamedTuple, TypeVar, get_args

# A span of the kernel's float dtype. A field annotated as `Array` is one too.
Floats = Annotated[Any, "float"]
Doubles = Annotated[Any, "float64"]
Int64s = Annotated[Any, "int64"]
Int32s = Annotated[Any, "int32"]
Bools = Annotated[Any, "uint8"]
# A span whose elements are SIMD vectors of the kernel's float dtype.
VectorSpan = Annotated[Any, "vector"]
# A SIMD value inside a kernel: a vector, a vector4 or a mask.
Simd = Any

SCALAR_ANNOTATIONS = (int, float, bool)
RecordT = TypeVar("RecordT")


class Layout(NamedTuple, Generic[RecordT]):
    """Where the buffers of one thread's workspace are. `plan_workspace` computes it."""

    thread_stride: int
    """The number of floats from one thread's workspace to the next."""
    offsets: RecordT
    """The workspace record, with an offset in vectors for each span."""


def is_record_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)


def get_field_annotations(record_type: Any) -> list[Any]:
    return list(record_type.__annotations__.values())


def get_element_name(span_annotation: Any) -> str:
    """Returns "float", "vector" or the name of a dtype."""
    return "float" if span_annotation is Any else get_args(span_annotation)[1]
