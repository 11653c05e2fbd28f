"""The Numba types of annotations, and operations on named tuples that Numba lacks."""

from typing import Any, get_args, get_origin

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import (
    SCALAR_ANNOTATIONS,
    Layout,
    get_element_name,
    get_field_annotations,
    is_record_type,
)
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering
from sinkspec.backends.kernels.cpu.runtime.vector_types import Span, count_dtype_lanes

_SCALAR_TYPES = {int: types.int64, float: types.float64, bool: types.boolean}


def to_numba_type(annotation: Any, float_type: Any) -> Any:
    """With `float_type=None`, each span is an integer offset, as in a `Layout`."""
    if annotation in SCALAR_ANNOTATIONS:
        return _SCALAR_TYPES[annotation]
    if get_origin(annotation) is Layout:
        offsets_type = to_numba_type(get_args(annotation)[0], None)
        return types.BaseTuple.from_types([types.int64, offsets_type], Layout)
    if is_record_type(annotation):
        field_types = [to_numba_type(x, float_type) for x in get_field_annotations(annotation)]
        return types.BaseTuple.from_types(field_types, annotation)
    if float_type is None:
        return types.int64
    element_name = get_element_name(annotation)
    if element_name == "vector":
        return Span(float_type, count_dtype_lanes(float_type))
    return Span(float_type if element_name == "float" else getattr(types, element_name))


def define_field_replacer(*names: str) -> Any:
    """Returns `(record, values) -> record`: `_replace` of the fields `names`, in compiled code."""

    def replace_in_python(record: Any, values: tuple[Any, ...]) -> Any:
        return record._replace(**dict(zip(names, values, strict=True)))

    @intrinsic
    def replace_fields(_: Any, record: Any, values: Any) -> Any:
        def emit_code(context: Any, builder: Any, result: Any, new_values: Any) -> Any:
            for name, value in zip(names, cgutils.unpack_tuple(builder, new_values), strict=True):
                result = builder.insert_value(result, value, record.fields.index(name))
            return result

        field_types = [record[record.fields.index(name)] for name in names]
        return define_lowering(record, (record, types.Tuple(field_types)), emit_code)

    return replace_in_python if numba.config.DISABLE_JIT else replace_fields
