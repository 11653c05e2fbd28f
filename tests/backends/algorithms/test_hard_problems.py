"""Structured problems, and derivatives that depend on entries of the plan far below `tol`."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import sinkspec
from sinkspec.backends.numpy import sinkhorn_vjp
from sinkspec.conformance.cases.random_problems import draw_problem
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.results import check_outputs
from sinkspec.spec import transport_gradients

pytestmark = pytest.mark.parametrize("engine", ["fused", "native"])
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def get_gaussian(points, mean, deviation):
    histogram = np.exp(-0.5 * ((points - mean) / deviation) ** 2)
    return histogram / histogram.sum()


def get_gradients(cotangents, *arrays, eps, engine):
    """Those of the backend, and those of the reference."""
    actual = sinkhorn_vjp(*arrays, eps=eps, engine=engine)[1](**cotangents)
    return actual, transport_gradients.sinkhorn_vjp(cotangents, *arrays, eps=eps)


@pytest.mark.parametrize("eps", [1e-2, 1e-4])
@pytest.mark.parametrize(("batch_size", "size"), [(1, 32), (8, 32), (1, 130)])
@pytest.mark.parametrize("field", ["plan", "transport_cost", "objective", "f"])
def test_weight_gradients_in_gaussian_tails(field, batch_size, size, eps, engine):
    points = np.linspace(0, 1, size)
    cost = np.tile(np.subtract.outer(points, points) ** 2, (batch_size, 1, 1)).astype("f4")
    a, b = (get_gaussian(points, *moments).astype("f4") for moments in ((0.2, 0.064), (0.6, 0.05)))
    assert 1e-37 < a.min() < 1e-34
    shape = {"plan": cost.shape, "f": cost.shape[:-1]}.get(field, batch_size)
    cotangent = np.random.default_rng(0).uniform(0.5, 1, shape)
    actual, expected = get_gradients({field: cotangent}, cost, a, b, eps=eps, engine=engine)
    for name in "ab":
        tolerance = 2e-3 * np.maximum(abs(expected[name]), np.median(abs(expected[name])))
        assert (abs(getattr(actual, name) - expected[name]) <= tolerance).all()
    assert abs(actual.cost - expected["cost"]).sum() <= 1e-2 * abs(expected["cost"]).sum() + 0.1


@pytest.mark.parametrize("batch_size", [1, 8])
def test_weight_gradients_through_sweeps_in_gaussian_tails(batch_size, engine):
    points = np.linspace(0, 1, 32)
    cost = np.tile(np.subtract.outer(points, points) ** 2, (batch_size, 1, 1)).astype("f4")
    a, b = (get_gaussian(points, *moments).astype("f4") for moments in ((0.2, 0.064), (0.6, 0.05)))
    cotangents, options = {"plan": np.sin(9 * cost)}, {"eps": 0.01, "sweeps": 20}
    expected = transport_gradients.sinkhorn_vjp(cotangents, cost, a, b, **options)["b"]
    actual = sinkhorn_vjp(cost, a, b, engine=engine, **options)[1](**cotangents).b
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    b = torch.tensor(b, requires_grad=True)
    plan = sinkspec.sinkhorn(torch.tensor(cost), a, b, engine=engine, **options).plan
    plan.backward(torch.tensor(cotangents["plan"]))
    np.testing.assert_allclose(b.grad, expected, atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-2), ("float64", 1e-4)])
@pytest.mark.parametrize("eps", [0.12, 0.08, 0.055])
@pytest.mark.parametrize("shape", [(9, 6, 6), (1, 40, 40), (1, 130, 130)], ids=str)
def test_plan_gradient_near_a_permutation(shape, eps, dtype, tolerance, engine):
    rng = np.random.default_rng(20)
    cost = (0.3 * rng.random(shape) + 1 - np.eye(shape[-1])).astype(dtype)
    cotangents = {"plan": rng.standard_normal(shape)}
    actual, expected = get_gradients(cotangents, cost, eps=eps, engine=engine)
    errors = abs(actual.cost - expected["cost"]).sum((1, 2))
    assert (errors <= tolerance * abs(expected["cost"]).sum((1, 2))).all()


@pytest.mark.parametrize("cluster_size", [3, 30])
def test_weight_gradient_between_nearly_balanced_clusters(cluster_size, engine):
    """The imbalance is below `tol`, and its sign decides which cluster is the expensive one."""
    cost = np.float32(1 - np.kron(np.eye(2), np.ones((cluster_size, cluster_size))))
    a, b = np.ones(len(cost), "f4"), np.repeat(np.float32([1 + 4e-5, 1 - 4e-5]), cluster_size)
    gradient = sinkhorn_vjp(cost, a, b, eps=0.01, engine=engine)[1](objective=1.0).b
    assert gradient[0] - gradient[-1] == pytest.approx(1 + 0.01 * np.log(4e-5), abs=1e-3)


@pytest.mark.parametrize("eps", [1e-2, 1e-4])
def test_gaussian_histograms_converge(eps, engine):
    bins = np.arange(100.0)
    a, b = get_gaussian(bins, 30, 10), get_gaussian(bins, 40, 10)
    result = sinkspec.sinkhorn(np.subtract.outer(bins, bins) ** 2, a, b, eps=eps, engine=engine)
    assert result.converged
    assert result.transport_cost == pytest.approx(99.31531, abs=0.01)


@both_dtypes
@pytest.mark.parametrize("eps", [1e-4, 1e-18])
def test_raw_pixel_costs_match_assignment(eps, dtype, engine):
    rng = np.random.default_rng(1)
    x, y = (rng.random((2, 50, 784)) < 0.5) * rng.integers(0, 256, (2, 50, 784))
    cost = cdist(x, y, "sqeuclidean").astype(dtype)
    result = sinkspec.sinkhorn(cost, eps=eps, engine=engine)
    assert result.converged
    assert result.transport_cost == pytest.approx(cost[linear_sum_assignment(cost)].mean(), 1e-4)


@pytest.mark.parametrize("max_iter", [3, 100, 210])
def test_last_iterate_is_finite_at_max_iter(max_iter, engine):
    cost = 1e7 * np.random.default_rng(0).random((50, 40), "f4")
    with pytest.warns(sinkspec.ConvergenceWarning):
        result = sinkspec.sinkhorn(cost, eps=1e-4, max_iter=max_iter, engine=engine)
    assert result.status == sinkspec.Status.NOT_CONVERGED
    assert all(np.isfinite(field).all() for field in result)


@pytest.mark.parametrize("index", [np.s_[1, 3], np.s_[1, :, 3]], ids=["row", "column"])
@pytest.mark.parametrize("shape", [(9, 6, 5), (2, 400, 5), (2, 5, 400), (2, 200, 200)], ids=str)
def test_isolated_point_is_detected_without_iterating(shape, index, engine):
    cost = np.random.default_rng(0).random(shape, "f4")
    cost[index] = np.inf
    with pytest.warns(sinkspec.ConvergenceWarning):
        result = sinkspec.sinkhorn(cost, eps=0.1, engine=engine)
    assert result.status[1] == sinkspec.Status.INFEASIBLE
    assert np.count_nonzero(result.status) == 1
    assert result.iterations[1] < 10


@pytest.mark.parametrize("options", [{"eps": 0.1}, {"eps": 0.1, "sweeps": 30}], ids=str)
def test_long_float32_weights_may_differ_by_their_summation_error(options, engine):
    rng = np.random.default_rng(0)
    terms = np.exp(3 * rng.standard_normal(200_000, "f4"))
    a, b, cost = (
        terms / np.cumsum(terms)[-1],
        np.full(4, 0.25, "f4"),
        rng.random((200_000, 4), "f4"),
    )
    assert a.sum(dtype=float) > 1 + 1e-4
    assert sinkspec.sinkhorn(cost, a, b, engine=engine, **options).converged
    for weights in ((1.002 * a, b), (a.astype(float), b.astype(float))):
        with pytest.raises(ValueError, match="equal total mass"):
            sinkspec.sinkhorn(cost, *weights, engine=engine, **options)


def test_sums_over_a_million_rows_do_not_drift(engine):
    cost = np.random.default_rng(0).random((1_000_000, 4), "f4")
    result = sinkspec.sinkhorn(cost, eps=0.1, engine=engine)
    assert result.iterations < 20
    assert abs(result.plan.sum(0, dtype=float) - 0.25).sum() <= 1e-4


@pytest.mark.parametrize("index", [1386, 1411, 2582, 2771, 3298])
def test_potential_precision_with_large_offsets(index, engine):
    oracle = Oracle(draw_problem(1, index))
    result = sinkspec.sinkhorn(**oracle.call.arrays, **oracle.call.options, engine=engine)
    assert result.converged
    outputs = {name: np.asarray(x, float) for name, x in result._asdict().items()}
    assert [str(check) for check in check_outputs(outputs, oracle) if check.is_failed] == []
