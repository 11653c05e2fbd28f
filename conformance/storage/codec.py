"""Converts typed records to JSON values and back, following their type annotations.

A dataclass is a JSON object, and a tuple or `NamedTuple` is an array. The other supported
annotations are `str`, `bool`, `int`, `float`, enums, `Literal`, unions, `list`, `dict` with string
or enum keys, and `Annotated` with a `Constraint`. JSON has no NaN or infinity, so those are stored
as null, and a field that can hold one must be annotated `float | None`. Unknown keys are ignored.
"""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Mapping
from enum import Enum, EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

_MAX_QUOTED_LENGTH = 40
_SCALAR_DESCRIPTIONS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    NoneType: "null",
}


class DecodeError(ValueError):
    """A stored value has the wrong type. The message names the field, the type and the value."""


class Constraint(NamedTuple):
    """A condition on a decoded value, for use in `Annotated`."""

    description: str
    predicate: Callable[[Any], bool]


Count = Annotated[int, Constraint("a non-negative integer", lambda value: value >= 0)]


def declare_field(
    key: str | None = None, *, omit_if_none: bool = False, optional: bool = False, **options: Any
) -> Any:
    """A dataclass field with storage options. Other fields are required, under their own names.

    Args:
        key: The stored key, if it is not the field's name.
        omit_if_none: The default is None, which is stored by omitting the key.
        optional: A file may lack the key, and the field then has its default.
        **options: Passed to `dataclasses.field`.
    """
    if omit_if_none:
        options["default"] = None
    metadata = {"key": key, "omit_if_none": omit_if_none, "optional": optional or omit_if_none}
    return dataclasses.field(metadata=metadata, **options)


class _StoredField(NamedTuple):
    name: str
    key: str
    annotation: Any
    omit_if_none: bool
    optional: bool


@cache
def _get_annotations(record_type: Any) -> dict[str, Any]:
    return get_type_hints(record_type, include_extras=True)


@cache
def _get_stored_fields(record_type: Any) -> list[_StoredField]:
    return [
        _StoredField(
            field.name,
            field.metadata.get("key") or field.name,
            _get_annotations(record_type)[field.name],
            field.metadata.get("omit_if_none", False),
            field.metadata.get("optional", False),
        )
        for field in dataclasses.fields(record_type)
    ]


def encode_value(value: Any) -> Any:
    """Returns `value` as the dicts, lists and scalars that `json.loads` would return for it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        record_type: Any = type(value)
        return {
            field.key: encode_value(member)
            for field in _get_stored_fields(record_type)
            if (member := getattr(value, field.name)) is not None or not field.omit_if_none
        }
    if isinstance(value, Mapping):
        return {encode_value(key): encode_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [encode_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_named_tuple(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple)


def _get_choices(annotation: Any) -> list[Any]:
    """The values of an enum or a `Literal`, and none for any other annotation."""
    if isinstance(annotation, EnumType):
        return encode_value(list(annotation))
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def _get_item_annotations(annotation: Any) -> tuple[Any, ...] | None:
    """The annotations of a fixed-length tuple's items, and None for any other annotation."""
    if _is_named_tuple(annotation):
        return tuple(_get_annotations(annotation).values())
    arguments = get_args(annotation)
    return arguments if get_origin(annotation) is tuple and ... not in arguments else None


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return arguments[-1].description
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, arguments))
    if choices := _get_choices(annotation):
        return f"one of {', '.join(map(json.dumps, choices))}"
    if items := _get_item_annotations(annotation):
        return f"an array of {len(items)} items"
    if origin in (list, tuple):
        return "an array"
    return _SCALAR_DESCRIPTIONS.get(annotation, "an object")


def _has_type(value: Any, annotation: Any) -> bool:
    """Whether `value` has the JSON type of `annotation`. Its members are not examined."""
    if annotation is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _has_type(value, arguments[0])
    if origin in (Union, UnionType):
        return any(_has_type(value, alternative) for alternative in arguments)
    if choices := _get_choices(annotation):
        return value in choices
    if items := _get_item_annotations(annotation):
        return type(value) is list and len(value) == len(items)
    if origin in (list, tuple):
        return type(value) is list
    return type(value) is (annotation if annotation in _SCALAR_DESCRIPTIONS else dict)


def _build_type_error(value: Any, annotation: Any, location: str) -> DecodeError:
    actual = json.dumps(value, default=str)
    if len(actual) > _MAX_QUOTED_LENGTH:
        actual = f"{actual[:_MAX_QUOTED_LENGTH]}..."
    return DecodeError(f"{location} must be {_describe_type(annotation)}, not {actual}")


def decode_value(value: Any, annotation: Any, location: str = "") -> Any:
    """Returns a JSON value as an instance of `annotation`. `location` names it in errors.

    Raises:
        DecodeError: A key is missing, or a value has the wrong type.
    """
    if type(value) is annotation and annotation is not float:
        return value
    if not _has_type(value, annotation):
        raise _build_type_error(value, annotation, location)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        decoded = decode_value(value, arguments[0], location)
        if not all(constraint.predicate(decoded) for constraint in annotation.__metadata__):
            raise _build_type_error(value, annotation, location)
        return decoded
    if origin in (Union, UnionType):
        alternative = next(each for each in arguments if _has_type(value, each))
        return decode_value(value, alternative, location)
    if type(value) is list:
        annotations = _get_item_annotations(annotation) or arguments[:1] * len(value)
        items = [
            decode_value(item, annotations[index], f"{location}[{index}]")
            for index, item in enumerate(value)
        ]
        return annotation(*items) if _is_named_tuple(annotation) else origin(items)
    if type(value) is dict:
        return _decode_object(value, annotation, location)
    return annotation(value) if isinstance(annotation, EnumType) else value


def _decode_object(members: dict[str, Any], annotation: Any, location: str) -> Any:
    prefix = f"{location}." if location else ""
    if get_origin(annotation) is dict:
        key_type, member_type = get_args(annotation)
        return {
            decode_value(key, key_type, f"a key of {location}"): decode_value(
                member, member_type, prefix + key
            )
            for key, member in members.items()
        }
    values = {}
    for field in _get_stored_fields(annotation):
        if field.key in members:
            values[field.name] = decode_value(
                members[field.key], field.annotation, prefix + field.key
            )
        elif not field.optional:
            raise DecodeError(f"{prefix}{field.key} is missing")
    return annotation(**values)
