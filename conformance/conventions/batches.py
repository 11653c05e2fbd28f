"""Reshapes the batch of a call, for a port that accepts only some batch shapes."""

import math

import numpy as np

from sinkspec.conformance.cases import OperationCall


def get_batch_shape(call: OperationCall) -> tuple[int, ...]:
    return call.signature.resolve_sizes(call.array_shapes).batch_shape


def broadcast_batch(call: OperationCall) -> OperationCall:
    signature = call.signature
    sizes = signature.resolve_sizes(call.array_shapes)
    return call.replace_arrays(
        **{
            name: np.broadcast_to(array, sizes.get_shape(signature.get_array(name)))
            for name, array in call.arrays.items()
        }
    )


def flatten_batch(call: OperationCall) -> OperationCall:
    """`call` with exactly one batch axis."""
    batch_shape, flattened = get_batch_shape(call), {}
    is_loss = "reduction" in call.signature.options  # its arrays pair up without broadcasting
    for name, array in (call if is_loss else broadcast_batch(call)).arrays.items():
        core_rank = len(call.signature.get_array(name).core_dimensions)
        core_shape = array.shape[array.ndim - core_rank :]
        flattened[name] = array.reshape(math.prod(batch_shape), *core_shape)
    return call.replace_arrays(**flattened)


def _select_pair(call: OperationCall, image_index: int, class_index: int) -> OperationCall:
    arrays, signature = call.arrays, call.signature
    selected = {"visual": arrays["visual"][[image_index]], "text": arrays["text"][[class_index]]}
    for name in arrays.keys() - selected.keys():
        shape = signature.get_aligned_shape(signature.get_array(name), arrays[name].shape)
        weights = np.broadcast_to(arrays[name].reshape(shape), (*get_batch_shape(call), shape[-1]))
        selected[name] = weights[None, None, image_index, class_index]
    return call.replace_arrays(**selected)


def split_batch(call: OperationCall, max_count: int) -> list[OperationCall]:
    """Single problems, evenly spaced through the batch from its first."""
    batch_shape = get_batch_shape(call)
    count = math.prod(batch_shape)
    indices = np.linspace(0, count - 1, min(count, max_count)).astype(int)
    if call.signature.batch_dimensions:  # `align` keeps its two batch axes, with size 1
        pairs = zip(*np.unravel_index(indices, batch_shape), strict=True)
        return [_select_pair(call, image, label) for image, label in pairs]
    arrays = flatten_batch(call).arrays
    return [call.replace_arrays(**{k: x[index] for k, x in arrays.items()}) for index in indices]


def select_first_problem(call: OperationCall) -> OperationCall | None:
    """None for an empty batch."""
    return next(iter(split_batch(call, 1)), None)


def resize_batch(call: OperationCall, size: int) -> OperationCall:
    """`call` with one batch axis of this size, whose problems are repeated if necessary."""
    arrays = flatten_batch(call).arrays
    return call.replace_arrays(**{k: x[np.arange(size) % len(x)] for k, x in arrays.items()})
