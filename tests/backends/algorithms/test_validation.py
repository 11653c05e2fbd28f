"""Each invalid argument raises an error that names it."""

import numpy as np
import pytest

import sinkspec
from sinkspec import Status

COST = np.random.default_rng(0).random((2, 3, 4))
FEATURES = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"cost": np.ones(3)}, ValueError, r"cost must have shape.*\(3,\)"),
        ({"cost": np.ones((3, 0))}, ValueError, r"M, N ≥ 1"),
        ({"cost": COST + 0j}, TypeError, "cost.*complex128"),
        ({"cost": None}, TypeError, "cost.*None"),
        ({"cost": [[1, None]]}, TypeError, "cost must be an array of real numbers"),
        ({"cost": [["1", "2"]]}, TypeError, "cost must be an array of real numbers"),
        ({"cost": [[1, 2], [3]]}, TypeError, "cost must be an array of real numbers"),
        ({"cost": np.ma.masked_greater(COST, 0.5)}, TypeError, "masked"),
        ({"a": np.ones(4)}, ValueError, r"a must have shape \(\.\.\., 3\).*\(4,\)"),
        ({"b": np.ones((5, 4))}, ValueError, r"b has batch shape \(5,\)"),
        ({"a": [[1, 1, 1], [2, -1, 2]]}, ValueError, r"negative, got -1 in a in problem \[1\]"),
        ({"a": np.ones(3), "b": np.ones(4)}, ValueError, "equal total mass, got 3 and 4"),
        ({"eps": -1}, ValueError, "eps.*-1"),
        ({"eps": np.nan}, ValueError, "eps.*nan"),
        ({"eps": "0.1"}, TypeError, "eps.*'0.1'"),
        ({"eps": None}, TypeError, "eps.*None"),
        ({"eps": [0.1, 0]}, ValueError, r"eps must be positive.*problem \[1\]"),
        ({"eps": 1e-300}, ValueError, "eps is out of range for float64"),
        ({"tol": -1}, ValueError, "tol"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"sweeps": 2.5}, TypeError, "sweeps.*2.5"),
        ({"sweeps": 2, "max_iter": 5}, ValueError, "takes no max_iter"),
        ({"init": np.ones(3)}, TypeError, "init must be a pair"),
        ({"init": (np.ones(4), np.ones(3))}, ValueError, "init f must have shape"),
        ({"grad": "envelope"}, ValueError, "grad must be one of.*'envelope'"),
        ({"engine": "cuda"}, ValueError, "engine must be one of.*'cuda'"),
    ],
)
def test_sinkhorn_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sinkspec.sinkhorn(**{"cost": COST, "eps": 0.1} | arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sinkspec.distance_ratio_loss(np.ones((2, 3)), np.ones((3, 2))), "first dimension"),
        (lambda: sinkspec.distance_ratio_loss(np.ones(3), 1.0), "element count"),
        (lambda: sinkspec.distance_ratio_loss([1], [1], reduction="avg"), "reduction.*'avg'"),
        (lambda: sinkspec.triplet_loss(FEATURES, FEATURES, FEATURES[0]), "negative must have"),
        (lambda: sinkspec.triplet_loss(*[FEATURES] * 3, distance="l1"), "distance.*'l1'"),
        (lambda: sinkspec.cosine_cost(FEATURES, FEATURES.mT), "same last dimension"),
        (lambda: sinkspec.align(FEATURES, FEATURES[0]), r"text must have shape \(C, N, D\)"),
    ],
)
def test_other_operations_reject_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("options", [{"engine": "fused"}, {"engine": "native"}, {"eps": 0}])
def test_warning_lists_causes_at_callers_line(options):
    cost, a = np.ones((5, 3, 3)), np.ones((5, 3))
    cost[1, 0, 0], cost[2, :2, 1:], a[3, 0], a[4] = np.nan, np.inf, np.inf, 0
    with pytest.warns(sinkspec.ConvergenceWarning, match="3 of 5.*feasible.*NaN.*weight") as caught:
        result = sinkspec.sinkhorn(cost, a, **{"eps": 0.1} | options)
    assert [warning.filename for warning in caught] == [__file__]
    assert result.status.tolist() == [
        0,
        Status.INVALID_COST,
        Status.INFEASIBLE,
        Status.NONFINITE_WEIGHT,
        0,
    ]
    assert np.isnan(result.plan[[1, 3]]).all()
    assert not result.plan[4].any()


@pytest.mark.parametrize("engine", ["fused", "native"])
@pytest.mark.parametrize("size", [8, 50])
@pytest.mark.parametrize("max_iter", [1, 3, 205])
def test_max_iter_and_reported_residual(engine, size, max_iter):
    rng = np.random.default_rng(0)
    cost, (a, b) = rng.random((size, size)), rng.dirichlet(np.ones(size), 2)
    with pytest.warns(sinkspec.ConvergenceWarning) as caught:
        result = sinkspec.sinkhorn(cost, a, b, eps=1e-4, tol=0, max_iter=max_iter, engine=engine)
    error = np.abs(result.plan.sum(1) - a).sum() + np.abs(result.plan.sum(0) - b).sum()
    assert 1 <= result.iterations <= max_iter
    assert result.residual == pytest.approx(error, abs=1e-12)
    expected = (
        f"residual of up to {result.residual:.3g}, above tol=0 (max_iter={max_iter}; increase"
    )
    assert expected in str(caught[0].message)
