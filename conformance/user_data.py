"""Builds the user's own problem from `--shape` or `--data`, by the operation's signature."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases.case import OperationCall
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.selection import require_choice
from sinkspec.conformance.storage.array_files import LazyArray, index_array_file
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.system_memory import get_available_bytes
from sinkspec.conformance.user_arguments import Argument, list_arguments
from sinkspec.spec import rules
from sinkspec.spec.rules import Shape
from sinkspec.spec.signatures import SIGNATURES, ArraySpec, Signature

_DTYPES = ("float16", "float32", "float64")
# The float64 copies of the largest array that the reference and the workers hold at once.
_COPY_COUNT = 24
# The references of these form the difference of every pair of points.
_PAIRWISE_DIFFERENCE_OPS = ("euclidean_cost", "sqeuclidean_cost")
# For a port that accepts logits or a Gibbs kernel, which eps only scales.
_DEFAULT_EPS_FOR_SHAPE, _DEFAULT_EPS_FOR_DATA = 0.1, 1.0


class UserData(NamedTuple):
    """The values of `--shape`, `--data` and `--array`."""

    shape: str | None = None
    path: Path | None = None
    array_assignments: Sequence[str] = ()
    """Each is ARGUMENT=NAME."""

    @property
    def is_given(self) -> bool:
        return self.shape is not None or self.path is not None or bool(self.array_assignments)


def _match_file_arrays(
    op: str, path: Path, mapping: Mapping[str, str], convention: Convention | None
) -> dict[Argument, LazyArray]:
    """Matches a file's arrays to arguments: by `mapping`, by name, or by `np.savez`'s order."""
    arrays, signature = index_array_file(path), SIGNATURES[op]
    arguments = list_arguments(signature, convention)
    contents = ", ".join(f"{name!r} {array.shape}" for name, array in arrays.items()) or "no array"
    for key, name in mapping.items():
        if key not in arguments:
            raise CannotRunError(f"{op} has no array {key!r}; it has {', '.join(arguments)}")
        if name not in arrays:
            raise CannotRunError(f"{path} has no array {name!r}; it contains {contents}")
    named = [(key, key) for key in arguments if key in arrays and key not in mapping.values()]
    matched: dict[str, tuple[Argument, LazyArray]] = {}
    for key, name in [*mapping.items(), *named]:
        matched.setdefault(arguments[key].parameter, (arguments[key], arrays[name]))
    required = [
        next(key for key, argument in arguments.items() if argument.parameter == parameter)
        for parameter in signature.required_names
    ]
    positional_names = [f"arr_{index}" for index in range(len(required))]
    if not matched and (sorted(arrays) == positional_names or len(arrays) == len(required) == 1):
        return {
            arguments[k]: arrays[name] for k, name in zip(required, sorted(arrays), strict=True)
        }
    if missing := [key for key in required if arguments[key].parameter not in matched]:
        raise CannotRunError(
            f"{path} contains {contents}, and no array is named {' or '.join(missing)}; "
            f"save the arrays in one file under those names, or pass --array {missing[0]}=NAME"
        )
    return dict(matched.values())


def _generate_cosine_costs(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Random patches of the sample photographs against random synthetic prompts."""
    table = (
        1 - np.concatenate(samples.patch_features()) @ samples.draw_prompts(1024, 1, rng)[:, 0].T
    )
    rows = rng.integers(len(table), size=(*shape[:-1], 1))
    return table.astype(np.float32)[rows, rng.integers(1024, size=(*shape[:-2], 1, shape[-1]))]


def _generate_array(spec: ArraySpec, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    if spec.dtype_kind != "float":
        return rng.integers(2 if spec.dtype_kind == "bool" else 8, size=shape).astype(
            spec.dtype_kind
        )
    if spec.name == "cost":
        return _generate_cosine_costs(shape, rng)
    values = rng.standard_normal(shape, np.float32)
    return values if spec.core_dimensions else abs(values)  # scalar elements are distances


def _parse_shapes(op: str, text: str) -> dict[str, LazyArray]:
    """`text` is one shape for all required arrays, like "3200x49x4", or a comma-separated list."""
    signature, size = SIGNATURES[op], r"[1-9][0-9]{0,17}"
    parts, required = text.lower().replace("×", "x").split(","), signature.required_names
    if not all(re.fullmatch(rf"{size}(x{size}){{0,7}}", part.strip()) for part in parts):
        raise CannotRunError(f"--shape must be positive sizes like 3200x49x4, got {text!r}")
    if len(parts) not in (1, len(required)):
        raise CannotRunError(
            f"{op} needs shapes for {', '.join(required)}, got {text!r}; "
            "join the sizes of one shape with x, as in 3200x49x4"
        )
    shapes = [tuple(map(int, part.split("x"))) for part in parts] * (len(required) // len(parts))
    rng = np.random.default_rng(0)
    return {
        name: LazyArray(shape, partial(_generate_array, signature.get_array(name), shape, rng))
        for name, shape in zip(required, shapes, strict=True)
    }


def _has_eps(op: str) -> bool:
    return any(spec.name == "eps" for spec in SIGNATURES[op].arrays)


def validate_overrides(op: str, eps: float | None, dtype: str | None) -> None:
    """Validates `--op`, `--eps` and `--dtype`, none of which depends on the data."""
    require_choice("op", op, list(SIGNATURES))
    if dtype is not None:
        require_choice("dtype", dtype, _DTYPES)
    if eps is not None and not _has_eps(op):
        raise CannotRunError(f"{op} accepts no --eps")
    if eps is not None and not 0 <= eps < math.inf:
        raise CannotRunError(f"--eps must be finite and not negative, got {eps}")


def _check_shapes_and_memory(signature: Signature, shapes: Mapping[str, Shape]) -> None:
    sizes = signature.resolve_sizes(shapes)
    required_shapes = {name: shapes[name] for name in signature.required_names}
    if (batch_shape := signature.resolve_sizes(required_shapes).batch_shape) != sizes.batch_shape:
        raise ValueError(
            f"the weights have batch shape {sizes.batch_shape}, which exceeds the batch shape "
            f"{batch_shape} of {', '.join(required_shapes)}"
        )
    output_size = max(math.prod(sizes.get_shape(spec)) for spec in signature.outputs)
    if signature.name in _PAIRWISE_DIFFERENCE_OPS:
        output_size *= max(1, sizes.dimensions["D"] // 4)
    required_bytes = 8 * _COPY_COUNT * max(output_size, *map(math.prod, shapes.values()))
    if required_bytes > (available_bytes := get_available_bytes() or math.inf):
        raise ValueError(
            "the problem is too large for this machine's memory: verifying it needs about "
            f"{required_bytes / 1e9:,.1f} GB, and {available_bytes / 1e9:,.1f} GB are free"
        )


def _load_call(
    op: str, lazy_arrays: Mapping[str, LazyArray], options: dict[str, Any], dtype: str | None
) -> OperationCall:
    """Rejects a problem that is malformed or too large before loading any of it."""
    signature, shapes = SIGNATURES[op], {name: array.shape for name, array in lazy_arrays.items()}
    if empty := [name for name, shape in shapes.items() if not shape or 0 in shape]:
        raise CannotRunError(f"{empty[0]} has shape {shapes[empty[0]]}, which is empty")
    try:
        _check_shapes_and_memory(signature, shapes)
        arrays = {name: array.load() for name, array in lazy_arrays.items()}
        float_dtypes = {
            name: array.dtype.name
            for name, array in arrays.items()
            if signature.get_array(name).dtype_kind == "float"
        }
        working_dtype = rules.get_working_dtype(float_dtypes)
    except StorageError:
        raise
    except (ValueError, TypeError) as error:
        raise CannotRunError(str(error)) from None
    dtype = dtype or ("float16" if set(float_dtypes.values()) == {"float16"} else working_dtype)
    for name in float_dtypes:
        with np.errstate(over="ignore"):
            converted = arrays[name].astype(dtype, order="K")
        if (np.isinf(converted) != np.isinf(arrays[name])).any():
            raise CannotRunError(f"{name} has values too large for {dtype}")
        arrays[name] = converted
    return OperationCall(op, arrays, options, dtype)


def _adapt_point_sets(arrays: dict[str, LazyArray], is_generated: bool) -> dict[str, LazyArray]:
    """`align` pairs every first set with every second one, and needs both batch axes."""

    def add_batch_axis(array: LazyArray) -> LazyArray:
        return LazyArray((1, *array.shape), lambda: array.load()[None])

    first, second = (
        add_batch_axis(array) if len(array.shape) == 2 else array
        for array in (arrays["visual"], arrays["text"])
    )
    if is_generated and first.shape[0] == second.shape[0]:  # B pairs, rather than B × B
        load_all = second.load
        second = LazyArray((1, *second.shape[1:]), lambda: load_all()[:1])
    return arrays | {"visual": first, "text": second}


def _get_default_eps(convention: Convention, data: UserData) -> float | None:
    if convention.eps is None and convention.find_role(("logits", "gibbs_kernel")):
        return _DEFAULT_EPS_FOR_DATA if data.path else _DEFAULT_EPS_FOR_SHAPE
    return convention.eps


def load_user_call(
    op: str,
    data: UserData,
    eps: float | None = None,
    dtype: str | None = None,
    convention: Convention | None = None,
) -> OperationCall:
    """The call of `op` on the user's arrays, in `dtype` or by default in their own.

    It has the required arrays, any weights in the file, and the option `eps` if `op` accepts it.
    With a `convention`, the file holds the port's own arguments, such as scores, and the
    convention's eps and dtype are the defaults.

    Raises:
        CannotRunError: The arguments do not describe one valid problem, or it is too large.
        StorageError: The file is unreadable or corrupt.
    """
    assignments = list(data.array_assignments)
    if (data.shape is None) == (data.path is None):
        raise CannotRunError("pass either --shape or --data")
    if assignments and (data.path is None or not all("=" in each for each in assignments)):
        raise CannotRunError(f"--array must be ARGUMENT=NAME and needs --data, got {assignments}")
    if convention:
        eps = _get_default_eps(convention, data) if eps is None else eps
        dtype = dtype or convention.domain.dtype
    validate_overrides(op, eps, dtype)
    if eps is None and _has_eps(op):
        raise CannotRunError(f"{op} needs --eps")
    options = {} if eps is None else {"eps": eps}
    if data.path is None:
        generated = _parse_shapes(op, data.shape or "")
        arguments = {Argument(name, name): array for name, array in generated.items()}
    else:
        mapping = dict(each.split("=", 1) for each in assignments)
        arguments = _match_file_arrays(op, data.path, mapping, convention)
    lazy_arrays = {argument.parameter: array for argument, array in arguments.items()}
    if convention and convention.has_point_sets:
        lazy_arrays = _adapt_point_sets(lazy_arrays, is_generated=data.path is None)
    call = _load_call(op, lazy_arrays, options, dtype)
    arrays = {
        argument.parameter: argument.convert_array(call.arrays[argument.parameter], eps or 1.0)
        for argument in arguments
    }
    return replace(call, arrays=arrays)
