"""Each variant of the sweeps equals the literal loop, with the derivatives of its autodiff."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from sinkspec.spec.operations import OPERATIONS
from sinkspec.spec.variants import CONSTANT_FORMS, CONSTANT_UPDATES, AddedConstant, SweepVariant

EPS, SWEEPS = 0.3, 3
SINKHORN = OPERATIONS["sinkhorn"]
rng = np.random.default_rng(0)
ARRAYS = {"cost": rng.random((5, 4)), "a": rng.dirichlet([3] * 5), "b": rng.dirichlet([3] * 4)}
PADDED = ARRAYS | {"a": np.array([0.1, 0, 0.2, 0.3, 0.4]), "b": np.array([0, 0.5, 0.2, 0.3])}
COTANGENT, TANGENT = rng.normal(size=(2, 5, 4))


def run_literal_loop(variant, cost, a, b):
    kernel, weights, constant = torch.exp(-cost / EPS), [a, b], variant.added_constant
    first, second = (1, 0) if variant.column_first else (0, 1)
    scalings = [torch.ones_like(a), torch.ones_like(b)]
    if variant.starts_from_weights:
        scalings[second] = weights[second]
    elif not variant.starts_padding_at_one:
        scalings[second] = (weights[second] > 0).double()
    for side in [first, second] * SWEEPS + [first] * variant.half_sweep:
        unit = len(weights[side]) if constant and constant.targets == "ones" else 1
        numerator = unit * weights[side]
        denominator = (kernel.T if side else kernel) @ scalings[1 - side]
        if constant and constant.updates != ("columns", "rows")[side]:
            if constant.form == "weights":
                numerator = numerator + constant.value
            else:
                denominator = denominator + constant.value / (
                    scalings[side] if constant.form == "matrix" else 1
                )
        scalings[side] = numerator / denominator
    return scalings[0][:, None] * kernel * scalings[1] / unit


CONSTANTS = [
    AddedConstant(0.01, form, updates, targets)
    for form, updates, targets in product(CONSTANT_FORMS, CONSTANT_UPDATES, ["weights", "ones"])
]
VARIANTS = [
    *[(ARRAYS, SweepVariant(added_constant=constant)) for constant in CONSTANTS],
    *[
        (arrays, SweepVariant(column_first, constant, *flags))
        for column_first, *flags in product([False, True], repeat=4)
        for arrays, constant in [(PADDED, None), (ARRAYS, AddedConstant(0.01, "matrix"))]
        if arrays is PADDED or not flags[1]
    ],
]


@pytest.mark.parametrize(("arrays", "variant"), VARIANTS)
def test_variant_equals_literal_loop(arrays, variant):
    arguments = arrays | {"eps": EPS, "sweeps": SWEEPS, "variant": variant}
    cost, a, b = (torch.tensor(array, requires_grad=True) for array in arrays.values())
    plan = run_literal_loop(variant, cost, a, b * a.sum() / b.sum())
    gradients = torch.autograd.grad(plan, (cost, a, b), torch.tensor(COTANGENT), create_graph=True)
    (second,) = torch.autograd.grad(gradients[0], cost, torch.tensor(TANGENT))

    def assert_equal(actual, expected):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-9, atol=1e-13)

    assert_equal(SINKHORN.compute_outputs(arguments)["plan"], plan)
    actual = SINKHORN.compute_vjp(arguments, {"plan": COTANGENT})
    for (name, array), gradient in zip(arrays.items(), gradients, strict=True):
        assert_equal(actual[name][array > 0], gradient[array > 0])
    actual = SINKHORN.compute_hvp(arguments, {"plan": COTANGENT}, {"cost": TANGENT})
    assert_equal(actual["cost"], second)


def test_each_problem_stops_at_its_sweep_count():
    variant, counts = SweepVariant(added_constant=AddedConstant(0.01)), np.array([1, 4])
    arguments = ARRAYS | {"eps": EPS, "variant": variant}
    batch = arguments | {"cost": np.stack([ARRAYS["cost"]] * 2), "sweeps": 4}
    batch["variant"] = replace(variant, sweep_counts=counts)
    plans = SINKHORN.compute_outputs(batch)["plan"]
    gradients = SINKHORN.compute_vjp(batch, {"plan": COTANGENT})["cost"]
    for plan, gradient, count in zip(plans, gradients, counts, strict=True):
        single = arguments | {"sweeps": count}
        np.testing.assert_allclose(plan, SINKHORN.compute_outputs(single)["plan"])
        np.testing.assert_allclose(
            gradient, SINKHORN.compute_vjp(single, {"plan": COTANGENT})["cost"]
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0.0,), "value must be above 0"), ((0.5,), "at most 0.01"), ((1e-8, "log"), "form must be")],
)
def test_invalid_constant_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        AddedConstant(*arguments)
