"""The closed-form derivatives against central differences of the reference."""

import numpy as np
import pytest

from sinkspec.spec import rules
from sinkspec.spec.operations import OPERATIONS

rng = np.random.default_rng(0)
STEP = 1e-6


def draw_normal_arrays(**shapes):
    return {name: rng.normal(size=shape) for name, shape in shapes.items()}


def draw_weights(*shape):
    return rng.dirichlet(np.full(shape[-1], 3.0), shape[:-1])


BATCH = {"cost": rng.random((2, 5, 4)), "a": 2 * draw_weights(2, 5), "b": 2 * draw_weights(4)}
BATCH["eps"] = np.array([0.1, 0.3])
PADDED = {
    "cost": rng.random((4, 4)),
    "a": np.append(draw_weights(3), 0),
    "b": np.append(0, draw_weights(3)),
}
PADDED["cost"][0, 1] = PADDED["cost"][3] = np.inf
FEATURES = draw_normal_arrays(visual=(2, 5, 6), text=(3, 4, 6)) | {
    "a": draw_weights(2, 5),
    "b": draw_weights(3, 4),
}
TRIPLET = draw_normal_arrays(anchor=(4, 3), positive=(4, 3), negative=(4, 3))
CALLS = [
    *[
        ("distance_ratio_loss", draw_normal_arrays(x=(3, 2), y=(3, 1, 2)), {"reduction": reduction})
        for reduction in rules.REDUCTIONS
    ],
    *[("triplet_loss", TRIPLET, {"distance": name}) for name in rules.DISTANCES],
    *[
        (f"{name}_cost", draw_normal_arrays(f=(2, 1, 4, 3), g=(3, 5, 3)), {})
        for name in rules.DISTANCES
    ],
    *[
        (op, arrays, {"eps": 0.2} | options)
        for options in ({}, {"sweeps": 1}, {"sweeps": 3})
        for op, arrays in [
            ("sinkhorn", BATCH),
            ("sinkhorn", PADDED),
            ("sinkhorn", {"cost": rng.random((3, 5)), "a": 3 * draw_weights(3)}),
            ("sinkhorn", {"cost": rng.random((3, 5)), "b": 3 * draw_weights(5)}),
            ("align", FEATURES | {"eps": np.array(0.2)}),
        ]
    ],
    ("sinkhorn", {name: BATCH[name] for name in ("cost", "a", "b")}, {"eps": 0}),
]


def compute_inner_product(left, right):
    return sum((left[name] * right[name]).sum() for name in left)


@pytest.mark.parametrize(("op", "arrays", "options"), CALLS)
def test_closed_forms_match_central_differences(op, arrays, options):
    operation, arguments = OPERATIONS[op], options | arrays
    draw = np.random.default_rng(1).normal
    fields = ("plan", "transport_cost", "objective") if options.get("eps") == 0 else None
    values = operation.compute_outputs(arguments)
    cotangents = {
        name: draw(size=values[name].shape)
        for name in fields or operation.signature.differentiable_outputs
    }
    tangents = {name: draw(size=x.shape) * (x != 0) / 4 for name, x in arrays.items()}

    def assert_is_derivative(actual, function, names):
        above, below = (
            function(options | {k: np.asarray(x + step * tangents[k]) for k, x in arrays.items()})
            for step in (STEP, -STEP)
        )
        for name in names:
            expected = (above[name] - below[name]) / (2 * STEP)
            np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)

    forward = operation.compute_jvp(arguments, tangents)
    assert_is_derivative(forward, operation.compute_outputs, cotangents)
    reverse = operation.compute_vjp(arguments, cotangents)
    assert compute_inner_product(tangents, reverse) == pytest.approx(
        compute_inner_product(cotangents, forward), rel=1e-10
    )
    if not fields:
        second = operation.compute_hvp(arguments, cotangents, tangents)
        assert_is_derivative(second, lambda at: operation.compute_vjp(at, cotangents), arrays)


def test_objective_gradient_equals_plan():
    sinkhorn = OPERATIONS["sinkhorn"]
    gradient = sinkhorn.compute_vjp(BATCH, {"objective": np.ones(2)})["cost"]
    np.testing.assert_allclose(gradient, sinkhorn.compute_outputs(BATCH)["plan"], atol=1e-13)


def test_fixed_plan_has_no_derivative():
    sinkhorn, arguments = OPERATIONS["sinkhorn"], BATCH | {"grad": "fixed_plan"}
    plan = sinkhorn.compute_outputs(BATCH)["plan"]
    gradients = sinkhorn.compute_vjp(arguments, {"plan": plan, "transport_cost": np.ones(2)})
    np.testing.assert_array_equal(gradients["cost"], plan)
    assert not gradients["a"].any()
    tangents = sinkhorn.compute_jvp(arguments, {"cost": plan})
    assert not tangents["plan"].any()
    np.testing.assert_allclose(tangents["transport_cost"], (plan**2).sum((1, 2)))
