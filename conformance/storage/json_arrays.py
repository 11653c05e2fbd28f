"""Arrays as strict JSON, for the test vectors of programs that cannot read `.npy` files."""

import json
import math
import re
from typing import Any

import numpy as np

_DTYPES = ("float16", "float32", "float64", "int32", "int64", "bool")
_NON_FINITE_PATTERN = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_MAX_RANK = 32
_MAX_QUOTED_LENGTH = 40


def format_json_array(array: np.ndarray) -> str:
    """Each number is written as a float64, so that it is exact when parsed in either precision."""
    data = [
        # JSON has no such numbers, so their JavaScript names are written as strings.
        value if math.isfinite(value) else json.dumps(value)
        for value in array.ravel().tolist()
    ]
    content = {"dtype": array.dtype.name, "shape": array.shape, "data": data}
    return json.dumps(content, allow_nan=False) + "\n"


def parse_json_array(text: str) -> np.ndarray:
    """Accepts what `format_json_array` writes, with or without `dtype`, or plain nested arrays.

    Raises:
        ValueError: The message says what is wrong, and where.
    """
    try:
        # As an integer, -0 would lose its sign.
        content = json.loads(text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        return _parse_nested_arrays(content, "array")
    if missing := [key for key in ("shape", "data") if key not in content]:
        raise ValueError(f"the object has no key {missing[0]!r}")
    shape, array = _parse_shape(content["shape"]), _parse_nested_arrays(content["data"], "data")
    if array.shape not in (shape, (math.prod(shape),)):
        raise ValueError(
            f"shape {list(shape)} needs {math.prod(shape)} values, "
            f"but data has shape {list(array.shape)}"
        )
    dtype = content.get("dtype", "float64")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {_quote_value(dtype)}")
    with np.errstate(all="ignore"):
        typed = array.astype(dtype)
    if typed.dtype.kind != "f" and (typed != array).any():
        raise ValueError(f"dtype is {dtype}, but data contains {array[typed != array][0]}")
    return typed.reshape(shape)


def _quote_value(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."


def _parse_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not list or not all(
        type(size) is float and size.is_integer() and size >= 0 for size in shape
    ):
        raise ValueError(f"shape must be an array of sizes, not {_quote_value(shape)}")
    return tuple(map(int, shape))


def _parse_nested_arrays(content: Any, name: str) -> np.ndarray:
    """Descends one level at a time. The first array of a level determines its length."""
    shape: list[int] = []
    items = [content]

    def format_location(flat_index: int) -> str:
        return name + "".join(f"[{index}]" for index in np.unravel_index(flat_index, shape))

    while items and type(items[0]) is list:
        if len(shape) == _MAX_RANK:
            raise ValueError(f"{name} is nested more than {_MAX_RANK} levels deep")
        size = len(items[0])
        for index, item in enumerate(items):
            if type(item) is not list or len(item) != size:
                raise ValueError(
                    f"{format_location(index)} must be an array of length {size}, "
                    f"like {format_location(0)}, not {_quote_value(item)}"
                )
        shape.append(size)
        items = [member for item in items for member in item]
    for index, item in enumerate(items):
        is_non_finite = type(item) is str and _NON_FINITE_PATTERN.fullmatch(item)
        # Many encoders write null for a number that is not finite.
        if not (isinstance(item, float | bool | None) or is_non_finite):
            raise ValueError(f"{format_location(index)} must be a number, not {_quote_value(item)}")
    return np.array([math.nan if item is None else float(item) for item in items]).reshape(shape)
