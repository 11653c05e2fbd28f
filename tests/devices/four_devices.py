"""JAX on four host devices. Prints, as JSON, how far it is from NumPy on one."""

import json

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sinkspec
from sinkspec.backends import numpy as numpy_backend

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
EXPLICIT, AUTO = (
    jax.make_mesh((4,), ("d",), axis_types=(kind,)) for kind in (AxisType.Explicit, AxisType.Auto)
)


def compare_with_numpy(mesh, name, arrays, specs, **options):
    """The result and its gradients under a random cotangent, with the shape of a result's shard."""
    expected, pullback = getattr(numpy_backend, f"{name}_vjp")(*arrays, engine="native", **options)
    is_transport = name in ("sinkhorn", "align")
    expected = expected.plan if is_transport else expected
    cotangent = rng.normal(size=expected.shape)

    def compute_loss(*arrays):
        result = getattr(sinkspec, name)(*arrays, **options)
        result = result.plan if is_transport else result
        return (result * cotangent).sum(), result

    sharded = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        step = (
            jax.jit(jax.grad(compute_loss, range(len(arrays)), has_aux=True))
            .lower(*sharded)
            .compile()
        )
        gradients, result = step(*sharded)
    pairs = zip([result, *gradients], [expected, *pullback(cotangent)], strict=False)
    return {
        "error": np.max([abs(np.asarray(x) - y).max() / abs(y).max() for x, y in pairs]),
        "shard": result.addressable_shards[0].data.shape,
        "gathers": "all-gather" in step.as_text(),
    }


def describe_placement():
    first, second = (jax.device_put(np.ones(3), device) for device in jax.devices()[2:])
    try:
        error = repr(sinkspec.distance_ratio_loss(first, second))
    except ValueError as raised:
        error = str(raised)
    losses = [
        sinkspec.distance_ratio_loss(second, [1, 2, 3], engine=e) for e in ("native", "fused")
    ]
    return {"error": error, "devices": [loss.device.id for loss in losses]}


if __name__ == "__main__":
    # Shards are equal in JAX, so 13 rows are padded to 16 with weights of zero.
    cost, a = rng.random((16, 6)), np.r_[rng.random(13), 0, 0, 0]
    visual, text = rng.normal(size=(8, 5, 3)), rng.normal(size=(2, 3, 3))
    features, split, replicated = list(rng.normal(size=(3, 4, 8, 3))), P("d"), P()
    report = {
        "rows": compare_with_numpy(EXPLICIT, "sinkhorn", [cost, a], [split, split], eps=0.1),
        "sweeps": compare_with_numpy(
            AUTO, "sinkhorn", [cost, a], [split, split], eps=0.1, sweeps=3
        ),
        "batch": compare_with_numpy(
            EXPLICIT, "align", [visual, text], [split, replicated], sweeps=3
        ),
        "cost": compare_with_numpy(
            EXPLICIT, "euclidean_cost", features[:2], [replicated, P(None, "d")]
        ),
        "triplets": compare_with_numpy(
            EXPLICIT, "triplet_loss", features, [split] * 3, reduction="none"
        ),
        "loss": compare_with_numpy(
            EXPLICIT, "distance_ratio_loss", features[:2], [split, replicated]
        ),
        "placement": describe_placement(),
    }
    print("findings:", json.dumps(report))
