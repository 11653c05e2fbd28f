"""Sizes and eps that change between calls, under `torch.compile` and `torch.export`."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import sinkspec
from sinkspec.backends.torch.layers import Sinkhorn

TOL = 1e-12


def get_losses_and_costs(x, y, engine):
    return (
        sinkspec.distance_ratio_loss(x, -x, reduction="mean", engine=engine)
        + sinkspec.triplet_loss(x, x.cos(), -x, engine=engine)
        + sinkspec.triplet_loss(x, x.cos(), -x, distance="cosine", engine=engine)
        + sinkspec.euclidean_cost(x, y[0], engine=engine).mean()
        + sinkspec.sqeuclidean_cost(x, y[0], engine=engine).mean()
    )


def get_transport_costs(x, y, engine):
    converged = sinkspec.align(x, y, x[..., 0], tol=TOL, engine=engine)
    swept = sinkspec.sinkhorn(x, eps=0.3, sweeps=2, engine=engine)
    return converged.transport_cost.sum() + swept.transport_cost.sum()


def make_features(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.rand(shape, dtype=torch.float64, generator=generator).requires_grad_()


def make_pair(step):
    return make_features(12 + step, 20 + step, 7 + step), make_features(2 + step, 4, 7 + step)


def assert_same_gradient(function, reference, x, *others):
    actual, expected = function(x, *others), reference(x, *others)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y, x) for y in (actual, expected)])


def compile_counting(function, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


@pytest.mark.parametrize("function", [get_losses_and_costs, get_transport_costs])
def test_changing_sizes_compile_once(function):
    compiled, counter = compile_counting(function, dynamic=True)
    assert_same_gradient(compiled, function, *make_pair(0), "auto")
    counter.clear()
    for step in (1, 3):
        assert_same_gradient(compiled, function, *make_pair(step), "auto")
    assert counter.frame_count == 0


@pytest.mark.parametrize("engine", ["auto", "native"])
@pytest.mark.parametrize("function", [get_losses_and_costs, get_transport_costs])
def test_export_with_dynamic_sizes(function, engine):
    class Head(torch.nn.Module):
        def forward(self, x, y):
            return function(x, y, engine)

    feature_count = Dim("width")
    shapes = (
        {0: Dim("batch"), 1: Dim("points"), 2: feature_count},
        {0: Dim("classes"), 2: feature_count},
    )
    program = torch.export.export(Head(), make_pair(0), dynamic_shapes=shapes)
    assert_same_gradient(program.module(), Head(), *make_pair(2))


@pytest.mark.parametrize(
    "options",
    [
        {"tol": TOL},
        {"tol": TOL, "engine": "native"},
        {"tol": TOL, "grad": "fixed_plan"},
        {"sweeps": 2},
        {"sweeps": 1, "engine": "native"},
    ],
    ids=["auto", "native", "fixed-plan", "sweeps", "native-sweeps"],
)
def test_eps_schedule_compiles_twice(options):
    def get_cost(cost, eps):
        return sinkspec.sinkhorn(cost, cost[..., 0], eps=eps, **options).transport_cost.sum()

    compiled, counter = compile_counting(get_cost)
    for step in range(4):
        if step == 2:
            counter.clear()
        assert_same_gradient(compiled, get_cost, make_features(3, 6, 5), 0.3 * 0.9**step)
    assert counter.frame_count == 0


def test_numpy_schedule_and_weights_compile_at_most_twice():
    def get_cost(cost, b, eps):
        return sinkspec.sinkhorn(cost, b=b, eps=eps, tol=TOL).objective.sum()

    compiled, counter = compile_counting(get_cost)
    for eps in np.linspace(0.3, 0.1, 6):
        assert_same_gradient(compiled, get_cost, make_features(6, 5), np.arange(1.0, 6), eps)
    assert counter.frame_count <= 2


def test_layer_eps_schedule_ending_at_zero():
    layer, cost = Sinkhorn(0.3, tol=TOL), make_features(3, 6, 5).detach()
    compiled, _ = compile_counting(layer)
    with torch._dynamo.config.patch(recompile_limit=3):
        for layer.eps in (0.3, 0.2, 0.15, 0.1, 0.05, 0.0):
            torch.testing.assert_close(compiled(cost).plan, layer(cost).plan)
