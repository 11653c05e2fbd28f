"""Halves a failing input along its dimensions for as long as it fails in the same way."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice

import numpy as np

from sinkspec.conformance.cases import OperationCall
from sinkspec.spec.arrays import divide_or_zero


def _get_dimension_names(call: OperationCall, name: str) -> tuple[str, ...]:
    """Core dimensions have the signature's names. Batch axes are named by their index."""
    core_dimensions = call.signature.get_array(name).core_dimensions
    batch_rank = call.arrays[name].ndim - len(core_dimensions)
    return (*map(str, range(batch_rank)), *core_dimensions)


def _halve_dimensions(
    call: OperationCall, dimensions: Collection[str], keep_upper_half: bool
) -> OperationCall:
    signature, arrays = call.signature, {}
    for name, array in call.arrays.items():
        spec, index = signature.get_array(name), []
        for dimension, size in zip(_get_dimension_names(call, name), array.shape, strict=True):
            # With one row or one column, every feasible plan would be correct.
            is_core = dimension in set(spec.core_dimensions) - set(signature.batch_dimensions)
            new_size = min(size, max((size + 1) // 2, 2 if is_core else 1))
            half = slice(size - new_size, None) if keep_upper_half else slice(new_size)
            index.append(half if dimension in dimensions else slice(None))
        arrays[name] = array[tuple(index)]
        if spec.role == "weights":  # each problem keeps its total mass
            *batch_index, _ = index
            factor = divide_or_zero(array[tuple(batch_index)].sum(-1), arrays[name].sum(-1))
            arrays[name] = arrays[name] * factor[..., np.newaxis]
    return call.replace_arrays(**arrays)


def _generate_smaller_calls(call: OperationCall) -> Iterator[OperationCall]:
    """First halves all the core dimensions of the output at once, and then each dimension alone."""
    names = sorted({each for name in call.arrays for each in _get_dimension_names(call, name)})
    for dimensions in (call.signature.outputs[0].core_dimensions, *[(name,) for name in names]):
        for keep_upper_half in (False, True):
            smaller = _halve_dimensions(call, dimensions, keep_upper_half)
            if smaller.element_count < call.element_count:
                yield smaller


def shrink_call(
    call: OperationCall, reproduces_failure: Callable[[OperationCall], bool], max_attempts: int
) -> OperationCall:
    remaining_attempts = max_attempts
    while True:
        for smaller in islice(_generate_smaller_calls(call), remaining_attempts):
            remaining_attempts -= 1
            if reproduces_failure(smaller):
                call = smaller
                break
        else:
            return call
