"""The reference against mpmath, closed forms and solvers that share nothing with it."""

import mpmath
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sinkspec.spec import costs, loss
from sinkspec.spec.alignment import align
from sinkspec.spec.result import PADDING_POTENTIAL, Status
from sinkspec.spec.transport import sinkhorn


def draw_problem(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    a, b = (rng.dirichlet(np.full(size, 3.0)) for size in (rows, columns))
    return rng.random((rows, columns)), a, b


def run_mpmath_sweeps(cost, a, b, eps, sweeps):
    with mpmath.workdps(40):
        kernel = np.vectorize(lambda c: mpmath.exp(-mpmath.mpf(c) / eps))(cost)
        v = np.ones(len(b))
        for _ in range(sweeps):
            u = a / (kernel @ v)
            v = b / (kernel.T @ u)
        return (u[:, None] * kernel * v).astype(float)


@pytest.mark.parametrize(("shape", "eps"), [((4, 3), 1.0), ((3, 5), 0.05), ((4, 3), 0.01)])
def test_optimum_matches_mpmath(shape, eps):
    cost, a, b = draw_problem(*shape)
    expected = run_mpmath_sweeps(cost, a, b, eps, 1500)
    assert abs(sinkhorn(cost, a, b, eps=eps).plan - expected).sum() < 1e-13


@pytest.mark.parametrize(("eps", "sweeps"), [(0.1, 1), (0.1, 4), (1e-4, 3)])
def test_sweeps_match_mpmath(eps, sweeps):
    cost, a, b = draw_problem(4, 3)
    plan = sinkhorn(cost, a, b, eps=eps, sweeps=sweeps).plan
    assert abs(plan - run_mpmath_sweeps(cost, a, b, eps, sweeps)).sum() < 1e-15 / eps


@pytest.mark.parametrize("eps", [10, 0.1, 1e-4])
def test_two_by_two_closed_form(eps):
    # The cross ratio T₀₀·T₁₁ / (T₀₁·T₁₀) is that of the kernel: a quadratic in T₀₀.
    cost, (p, q) = np.array([[0.3, 0.7], [0.1, 0.5003]]), (0.3, 0.6)
    ratio = np.exp((cost[0, 1] + cost[1, 0] - cost[0, 0] - cost[1, 1]) / eps)
    roots = np.roots([1 - ratio, 1 - p - q + ratio * (p + q), -ratio * p * q])
    (corner,) = roots[(roots > 0) & (roots < p)]
    plan = sinkhorn(cost, [p, 1 - p], [q, 1 - q], eps=eps).plan
    assert plan[0, 0] == pytest.approx(corner, abs=1e-11)


@pytest.mark.parametrize(("separable", "eps"), [(True, 1e-2), (False, 1e13)])
def test_plan_equals_outer_product_of_weights(separable, eps):
    cost, a, b = draw_problem(6, 9)
    cost = cost[:, :1] + cost[:1] if separable else cost
    np.testing.assert_allclose(sinkhorn(cost, a, b, eps=eps).plan, np.outer(a, b), rtol=1e-11)


@pytest.mark.parametrize("shape", [(32, 24), (5, 120), (150, 150)])
def test_small_eps_meets_the_optimality_conditions(shape):
    cost, a, b = draw_problem(*shape)
    result = sinkhorn(cost, 3 * a, 3 * b, eps=1e-4)
    gibbs = np.exp((result.f[:, None] + result.g - cost) / 1e-4)
    assert result.converged
    assert abs(gibbs.sum(1) - 3 * a).sum() + abs(gibbs.sum(0) - 3 * b).sum() < 1e-10
    assert abs(gibbs - result.plan).sum() < 1e-10
    assert a @ result.f == pytest.approx(b @ result.g)
    assert result.objective == pytest.approx(6 * a @ result.f)
    exact = sinkhorn(cost, 3 * a, 3 * b, eps=0).transport_cost
    assert 0 <= result.transport_cost - exact + 1e-13 < 3e-4 * np.log(cost.size)


def test_small_weight_converges_at_small_eps():
    cost, a, _ = draw_problem(11, 2)
    assert sinkhorn(cost, a, [5e-6, 1 - 5e-6], eps=1e-4).converged


def test_zero_eps_solves_the_assignment_problem():
    cost = draw_problem(12, 12)[0]
    expected = cost[linear_sum_assignment(cost)].mean()
    assert sinkhorn(cost, eps=0).transport_cost == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("options", [{"eps": 0.1}, {"eps": 0}, {"eps": 0.1, "sweeps": 2}])
def test_padding_leaves_result_unchanged(options):
    cost, a, b = draw_problem(4, 3)
    padded = np.pad(cost, (0, 1), constant_values=np.nan), np.pad(a, (0, 1)), np.pad(b, (0, 1))
    result, unpadded = sinkhorn(*padded, **options), sinkhorn(cost, a, b, **options)
    np.testing.assert_allclose(result.plan, np.pad(unpadded.plan, (0, 1)), atol=1e-14)
    assert result.objective == pytest.approx(unpadded.objective)
    assert result.f[-1] == result.g[-1] == PADDING_POTENTIAL


def test_each_problem_has_its_own_status():
    diagonal, uniform = [[0, np.inf], [np.inf, 0]], [0.5, 0.5]
    problems = {
        Status.CONVERGED: (diagonal, uniform, 1),
        Status.INFEASIBLE: (diagonal, [0.4, 0.6], 1),
        Status.INVALID_COST: ([[0, np.nan], [0, 0]], uniform, 1),
        Status.NONFINITE_WEIGHT: (diagonal, [np.inf, 0], 1),
        Status.NEGATIVE_WEIGHT: (diagonal, [1.5, -0.5], 1),
        Status.UNEQUAL_MASS: (diagonal, [1, 1], 1),
        Status.INVALID_EPS: (diagonal, uniform, 0),
    }
    cost, a, eps = zip(*problems.values(), strict=True)
    result = sinkhorn(cost, a, uniform, eps=eps)
    assert result.status.tolist() == list(problems)
    assert np.isnan(result.objective).tolist() == [s >= Status.INVALID_COST for s in problems]


@pytest.mark.parametrize("difference", [-700, -80, -12, 0, 1e-9, 21, 100, 800])
def test_loss_matches_the_literal_formula_in_mpmath(difference):
    def compute_literal_loss(x):
        return -mpmath.log(mpmath.exp(-x) / (mpmath.exp(-x) + 1))

    with mpmath.workdps(400):
        expected = [
            float(compute_literal_loss(mpmath.mpf(difference))),
            float(mpmath.diff(compute_literal_loss, difference)),
        ]
    gradients = loss.distance_ratio_loss_vjp(np.ones(()), [difference], [0])
    actual = [loss.distance_ratio_loss([difference], [0]), gradients["x"][0]]
    np.testing.assert_allclose(actual, expected, rtol=1e-15)


def test_reductions():
    x = np.zeros((2, 3))
    losses = [loss.distance_ratio_loss(x, x, reduction=r) for r in ("batchmean", "mean", "sum")]
    np.testing.assert_allclose(losses, np.log(2) * np.array([3, 1, 6]))
    assert loss.distance_ratio_loss(x[:, 0], x[:, :1], reduction="none").shape == (2,)
    assert loss.distance_ratio_loss(x[:0], x[:0]) == 0


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "sqeuclidean"])
def test_costs_match_scipy(metric):
    f, g = np.random.default_rng(0).normal(size=(2, 5, 7))
    np.testing.assert_allclose(getattr(costs, f"{metric}_cost")(f, g), cdist(f, g, metric))
    difference = np.diag(cdist(f, g, metric)) - np.diag(cdist(f, g**2, metric))
    actual = loss.triplet_loss(f, g, g**2, distance=metric)
    assert actual == pytest.approx(np.log1p(np.exp(difference)).mean())


def test_align_pairs_every_image_with_every_class():
    rng = np.random.default_rng(0)
    visual, text = rng.normal(size=(3, 5, 8)), rng.normal(size=(3, 2, 8))
    a = rng.dirichlet(np.ones(5), 3)
    expected = sinkhorn(costs.cosine_cost(visual[2], text[1]), a[2], eps=0.1).plan
    np.testing.assert_allclose(align(visual, text, a=a).plan[2, 1], expected)
