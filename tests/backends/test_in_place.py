"""A result may be modified in place unless the backward pass needs it, which then raises."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import sinkspec
from sinkspec.backends import numpy as numpy_backend

X, Y, WEIGHTS = np.random.default_rng(0).random((3, 2, 4, 4))
SOLVE = {"eps": 0.3, "tol": 1e-12}
VALUES, SOLUTION = ("transport_cost", "objective"), ("plan", "f", "g")
# The operation, its other arrays and options, and whether the backward pass needs the result.
ARRAY_CALLS = {
    "loss": ("distance_ratio_loss", [Y], {}, False),
    "each-loss": ("distance_ratio_loss", [Y], {"reduction": "none"}, False),
    "triplet": ("triplet_loss", [Y, -Y], {}, False),
    "each-triplet": ("triplet_loss", [Y, -Y], {"distance": "cosine", "reduction": "none"}, False),
    "cosine": ("cosine_cost", [Y], {}, False),
    "sqeuclidean": ("sqeuclidean_cost", [Y], {}, False),
    "euclidean": ("euclidean_cost", [Y], {}, True),
}
TRANSPORT_CALLS = {
    "sinkhorn": ("sinkhorn", [], SOLVE),
    "sweeps": ("sinkhorn", [], {"eps": 0.3, "sweeps": 2}),
    "fixed-plan": ("sinkhorn", [], SOLVE | {"grad": "fixed_plan"}),
    "exact": ("sinkhorn", [], {"eps": 0}),
    "align": ("align", [Y], SOLVE),
}
ENGINES = pytest.mark.parametrize("engine", ["fused", "native"])


def run_backward(function, x):
    return torch.autograd.grad(function(x.requires_grad_()), x)[0]


def compile_function(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def run_forward(function, x):
    return torch.func.jvp(function, (x,), (torch.tensor(WEIGHTS),))[1]


DIFFERENTIATORS = {
    "eager": run_backward,
    "grad": lambda function, x: torch.func.grad(function)(x),
    "vmap": lambda function, x: torch.func.vmap(torch.func.grad(function))(x[None]),
    "jvp": run_forward,
    "compiled": lambda function, x: run_backward(compile_function(function), x),
}


def check_torch(call_function, is_needed, differentiate):
    """`call_function` returns the outputs to scale, and a loss term that is computed first."""

    def get_loss(x, scale):
        outputs, term = call_function(x)
        return term + sum(scale(y, 0.25).sum() for y in outputs)

    reference = run_forward if differentiate is run_forward else run_backward
    expected = reference(partial(get_loss, scale=lambda y, k: y * k), torch.tensor(X))
    try:
        actual = differentiate(partial(get_loss, scale=lambda y, k: y.mul_(k)), torch.tensor(X))
    except RuntimeError as error:
        if not (is_needed and "modified by an inplace operation" in str(error)):
            raise
    else:
        torch.testing.assert_close(actual.reshape(expected.shape), expected)


@ENGINES
@pytest.mark.parametrize("mode", DIFFERENTIATORS)
@pytest.mark.parametrize("case", ARRAY_CALLS)
def test_torch_losses_and_costs(case, mode, engine):
    name, others, options, is_needed = ARRAY_CALLS[case]
    function, others = getattr(sinkspec, name), [torch.tensor(y) for y in others]
    check_torch(
        lambda x: ([function(x, *others, **options, engine=engine)], 0),
        is_needed,
        DIFFERENTIATORS[mode],
    )


@ENGINES
@pytest.mark.parametrize("fields", [VALUES, SOLUTION], ids=["values", "solution"])
@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, "eager") for case in TRANSPORT_CALLS]
    + [("sinkhorn", mode) for mode in list(DIFFERENTIATORS)[1:]],
)
def test_torch_transport(case, mode, fields, engine):
    name, others, options = TRANSPORT_CALLS[case]
    function, others = getattr(sinkspec, name), [torch.tensor(y) for y in others]

    def call_function(x):
        result = function(x, *others, **options, engine=engine)
        result.iterations.add_(1)
        return [getattr(result, field) for field in fields], result.transport_cost.sum()

    check_torch(call_function, fields == SOLUTION, DIFFERENTIATORS[mode])


@ENGINES
@pytest.mark.parametrize("case", ARRAY_CALLS)
def test_numpy_losses_and_costs(case, engine):
    name, others, options, is_needed = ARRAY_CALLS[case]
    result, pullback = getattr(numpy_backend, f"{name}_vjp")(X, *others, **options, engine=engine)
    expected = pullback()
    with pytest.raises(ValueError, match="read-only") if is_needed else nullcontext():
        result /= 4
    np.testing.assert_allclose(pullback(), expected)


@ENGINES
@pytest.mark.parametrize("case", TRANSPORT_CALLS)
def test_numpy_transport(case, engine):
    name, others, options = TRANSPORT_CALLS[case]
    result, pullback = getattr(numpy_backend, f"{name}_vjp")(X, *others, **options, engine=engine)
    expected = pullback(transport_cost=1.0, objective=1.0, f=1.0)[0]
    for field, array in result._asdict().items():
        is_needed = field in (*SOLUTION, "residual")
        with pytest.raises(ValueError, match="read-only") if is_needed else nullcontext():
            array[...] = 0
    actual = pullback(transport_cost=1.0, objective=1.0, f=1.0)[0]
    np.testing.assert_array_equal(actual, expected)
