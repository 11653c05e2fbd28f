"""Runs an operation on arrays whose sharding is part of their type, as with `jax.make_mesh`.

XLA partitions the native engine over the devices, and turns its sums along a split axis into
collectives. It needs only the sharding of the outputs, which follows from the signature.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from sinkspec.backends.algorithms.primitive import Arrays
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import ArraySpec, Batching, Signature

# The name of a core dimension, or the negative index of a batch axis.
AxisLabel = str | int


def find_explicit_mesh(arrays: Arrays) -> Any:
    """The mesh in the arrays' types, if it has explicit axes. It may have a single device."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays if x is not None)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _label_axes(signature: Signature, spec: ArraySpec, rank: int) -> list[AxisLabel]:
    batch_names = signature.batch_dimensions
    core_labels: list[AxisLabel] = [
        batch_names.index(name) - len(batch_names) if name in batch_names else name
        for name in spec.core_dimensions
    ]
    return [*range(len(core_labels) - rank, 0), *core_labels]


def _assign_mesh_axes(signature: Signature, arrays: Arrays) -> dict[AxisLabel, Any]:
    """The mesh axes of each axis of the outputs. The first input that uses one determines it."""
    output_dimensions = {name for spec in signature.outputs for name in spec.core_dimensions}
    given = [(spec, x) for spec, x in zip(signature.arrays, arrays, strict=True) if x is not None]
    assigned: dict[AxisLabel, Any] = {}
    used_mesh_axes: set[Any] = set()
    # Paired arrays may differ in rank, and the output has the shape of the first.
    for spec, x in given[:1] if signature.batching is Batching.PAIRED else given:
        labels = _label_axes(signature, spec, x.ndim)
        for label, split in zip(labels, jax.typeof(x).sharding.spec, strict=True):
            if isinstance(label, int) or label in output_dimensions:
                mesh_axes = set(split) if isinstance(split, tuple) else {split}
                if (
                    assigned.get(label) is None
                    and split is not None
                    and not mesh_axes & used_mesh_axes
                ):
                    assigned[label] = split
                    used_mesh_axes |= mesh_axes
                assigned.setdefault(label, None)
    return assigned


def run_sharded(
    function: Callable[..., Any], signature: Signature, arrays: Arrays, options: Mapping[str, Any]
) -> Any:
    """`function(*arrays)`, under `jit`."""
    mesh = find_explicit_mesh(arrays)
    if mesh is None:
        return function(*arrays)
    assigned = _assign_mesh_axes(signature, arrays)
    batch_labels: list[AxisLabel] = [*sorted(label for label in assigned if isinstance(label, int))]

    def get_sharding(spec: ArraySpec) -> NamedSharding:
        labels = [] if signature.is_reduced(options) else [*batch_labels, *spec.core_dimensions]
        return NamedSharding(mesh, PartitionSpec(*[assigned[label] for label in labels]))

    shardings = [get_sharding(spec) for spec in signature.outputs]
    out_sharding = SinkhornResult(*shardings) if signature.is_transport else shardings[0]
    with jax.sharding.use_abstract_mesh(mesh):
        partitioned = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=out_sharding
        )
        return partitioned(*arrays)
