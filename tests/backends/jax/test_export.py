"""`jax.export` with symbolic sizes, for every operation and its gradient."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import export

import sinkspec
from sinkspec.backends import numpy as numpy_backend

SIZES = {"b": 3, "c": 2, "m": 5, "n": 7, "d": 4}
SOLVE = {"eps": 0.3, "tol": 1e-6}
CALLS = {
    "loss": ("distance_ratio_loss", ["b, m", "b, m"], {}),
    "each-loss": ("distance_ratio_loss", ["b", "b, 1"], {"reduction": "none"}),
    "triplet": ("triplet_loss", ["b, m, d"] * 3, {"reduction": "mean"}),
    "cosine-triplet": ("triplet_loss", ["b, d"] * 3, {"distance": "cosine"}),
    "cosine": ("cosine_cost", ["b, m, d", "n, d"], {}),
    "euclidean": ("euclidean_cost", ["b, m, d", "n, d"], {}),
    "sqeuclidean": ("sqeuclidean_cost", ["m, 4", "b, n, 4"], {}),
    "sinkhorn": ("sinkhorn", ["b, m, n", "m"], SOLVE),
    "align-sweeps": ("align", ["b, 5, d", "c, 3, d"], {"eps": 0.3, "sweeps": 2}),
}


def make_signature(shapes):
    scope = export.SymbolicScope()
    return [jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), "float32") for s in shapes]


@pytest.mark.parametrize("case", CALLS)
def test_values_and_gradients(case):
    name, shapes, options = CALLS[case]
    is_transport = "eps" in options

    def get_total(*arrays):
        result = getattr(sinkspec, name)(*arrays, **options)
        return (result.transport_cost if is_transport else result).sum()

    function = jax.jit(jax.value_and_grad(get_total, range(len(shapes))))
    exported = export.deserialize(export.export(function)(*make_signature(shapes)).serialize())
    rng = np.random.default_rng(0)
    arrays = [
        0.5 + rng.random([SIZES.get(size) or int(size) for size in shape.split(", ")], np.float32)
        for shape in shapes
    ]
    total, gradients = exported.call(*arrays)
    result, pullback = getattr(numpy_backend, f"{name}_vjp")(*arrays, **options)
    expected = pullback(transport_cost=1.0) if is_transport else pullback()
    expected_total = (result.transport_cost if is_transport else result).sum()
    assert total == pytest.approx(expected_total, rel=1e-4)
    for actual, expected_gradient in zip(gradients, expected, strict=False):
        np.testing.assert_allclose(actual, expected_gradient, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (sinkspec.distance_ratio_loss, ["b, m, 1", "b, 1, m"]),
        (sinkspec.distance_ratio_loss, ["b", "1"]),
        (sinkspec.triplet_loss, ["b, d", "b, d", "1, d"]),
        (partial(sinkspec.sinkhorn, eps=1), ["m, n", "n"]),
    ],
)
def test_mismatched_symbolic_shapes_are_rejected(function, shapes):
    with pytest.raises(ValueError, match="shape"):
        export.export(jax.jit(function))(*make_signature(shapes))
