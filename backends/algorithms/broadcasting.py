"""Broadcasts the batch axes of an operation's arrays."""

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Record
from sinkspec.spec.signatures import Signature


def broadcast_batches(xp: Ops, signature: Signature, inputs: Record) -> Record:
    """`inputs`, which has the arrays of `signature`, with one batch shape."""
    core_shapes, batch_shapes = {}, []
    for spec, x in zip(signature.arrays, inputs, strict=True):
        if x is not None:
            shape = xp.get_dynamic_shape(x)
            batch_rank = len(shape) - len(spec.core_dimensions)
            batch_shapes.append(shape[:batch_rank])
            core_shapes[spec.name] = shape[batch_rank:]
    if len(batch_shapes) == 1 or not any(map(len, batch_shapes)):
        return inputs
    batch_shape = xp.broadcast_shapes(batch_shapes)
    return type(inputs)(
        *[
            x if x is None else xp.broadcast_to(x, (*batch_shape, *core_shapes[spec.name]))
            for spec, x in zip(signature.arrays, inputs, strict=True)
        ]
    )
