"""`eps=0` against independent solvers: masks, degeneracy, extreme weights and shapes."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import sinkspec
from sinkspec.backends.kernels.cpu.runtime.annotations import Doubles, Int64s
from sinkspec.backends.kernels.cpu.runtime.jit import jit_kernel
from sinkspec.backends.kernels.cpu.transport.linear_program import basic_solution
from sinkspec.backends.numpy import sinkhorn_vjp
from sinkspec.spec import transport

MAX_FLOAT = np.finfo(float).max
SOLVERS = pytest.mark.parametrize("solve", [sinkspec.sinkhorn, transport.sinkhorn])


def solve_by_assignment(cost, row_counts, column_counts):
    """The optimum for integer weights, with each point repeated as often as its weight."""
    repeated = cost.repeat(row_counts, 0).repeat(column_counts, 1)
    return repeated[linear_sum_assignment(repeated)].mean()


def assert_optimal(result, cost, a, b, expected):
    assert result.converged
    assert result.transport_cost == pytest.approx(expected, abs=1e-11)
    np.testing.assert_allclose(result.plan.sum(1), a, atol=1e-14)
    np.testing.assert_allclose(result.plan.sum(0), b, atol=1e-14)
    assert (result.f[:, None] + result.g <= cost + 1e-10).all()
    assert a @ result.f + b @ result.g == pytest.approx(expected, abs=1e-10)


@SOLVERS
@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("shape", [(12, 12), (12, 18), (150, 3)], ids=str)
@pytest.mark.parametrize(
    "values", [[1e15], [1e32], [MAX_FLOAT], [1e6, 1e15, 1e99, np.inf]], ids=str
)
def test_large_finite_masks_equal_forbidden_pairs(solve, shape, values):
    rng = np.random.default_rng(0)
    cost, is_masked = rng.random(shape) - 0.5, rng.random(shape) < 0.3
    is_masked[np.arange(shape[0]), np.arange(shape[0]) % shape[1]] = False
    counts = [np.lcm(*shape) // size for size in shape]
    expected = solve_by_assignment(np.where(is_masked, np.inf, cost), *counts)
    cost = np.where(is_masked, rng.choice(values, shape), cost)
    assert_optimal(solve(cost, eps=0), cost, *[np.full(size, 1 / size) for size in shape], expected)


@SOLVERS
@pytest.mark.parametrize("mask_value", [1e32, np.inf])
def test_rounding_errors_of_weights_do_not_cross_a_mask(solve, mask_value):
    cost = np.array([[1, mask_value], [2, mask_value], [mask_value, 3]])
    result = solve(cost, [0.1, 0.2, 0.7], [0.3, 0.7], eps=0)
    assert result.converged
    assert result.transport_cost == pytest.approx(2.6)


@SOLVERS
@pytest.mark.parametrize("mask_value", [1e15, MAX_FLOAT])
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:sinkspec.spec")
def test_unavoidable_mask_carries_the_minimum_mass(solve, mask_value):
    result = solve([[0, mask_value], [1, 0]], [0.75, 0.25], [0.5, 0.5], eps=0)
    np.testing.assert_allclose(result.plan, [[0.5, 0.25], [0, 0.25]], atol=1e-15)
    assert result.converged


@pytest.mark.filterwarnings("ignore::sinkspec.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(6))
def test_random_degenerate_problems_match_an_assignment_solver(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        shape = rng.permutation([rng.integers(1, 30), rng.integers(1, rng.choice([30, 200]))])
        cost = np.floor(rng.normal(size=shape) * rng.choice([1, 1000])) / 100
        cost[rng.random(shape) < rng.choice([0, 0.3, 0.9])] = np.inf
        total = 2 * max(shape)
        counts = [rng.multinomial(total, np.full(size, 1 / size)) for size in shape]
        a, b = (count / total for count in counts)
        result = sinkspec.sinkhorn(cost, a, b, eps=0)
        try:
            expected = solve_by_assignment(cost, *counts)
        except ValueError:
            assert result.status == sinkspec.Status.INFEASIBLE
        else:
            assert_optimal(result, cost, a, b, expected)


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("size", [1, 2, 7, 8, 9, 33, 100])
def test_assignment_problems_in_a_batch(size):
    rng = np.random.default_rng(size)
    points, weights = np.linspace(0, 1, size), np.full(size, 1 / size)
    random = rng.random((size, size))
    is_allowed = (rng.random((size, size)) < 0.1) | np.eye(size, dtype=bool)
    costs = [random, np.round(3 * random), np.where(is_allowed, random, np.inf), 0 * random]
    costs += [np.outer(points, points), abs(points[:, None] - points - 0.3)]
    results = sinkspec.sinkhorn(np.stack(costs), eps=0)
    for cost, *fields in zip(costs, *results, strict=True):
        expected = solve_by_assignment(cost, 1, 1)
        assert_optimal(sinkspec.SinkhornResult(*fields), cost, weights, weights, expected)


def test_plan_of_row_minima_in_jax_callback():
    jax = pytest.importorskip("jax")  # its threads flush subnormals to zero
    cost = jax.numpy.asarray([[1.0, 1.0, 2.0, 2.0], [2.0, 2.0, 1.0, 1.0]])
    assert jax.jit(lambda x: sinkspec.sinkhorn(x, eps=0).transport_cost)(cost) == 1


def test_tiny_weights_keep_their_mass():
    bins = np.arange(100.0)
    a, b = (np.exp(-0.5 * ((bins - mean) / 2) ** 2) for mean in (40, 50))
    result = sinkspec.sinkhorn((bins[:, None] - bins) ** 2, a / a.sum(), b / b.sum(), eps=0)
    assert result.converged
    assert result.transport_cost == pytest.approx(100, abs=1e-9)
    assert (result.plan.sum(1) > 0).all()


def test_gradients_with_a_large_mask_match_finite_differences():
    rng = np.random.default_rng(0)
    cost = np.where(rng.random((9, 7)) < 0.2, 1e32, rng.random((9, 7)))
    a, b = rng.dirichlet(np.full(9, 5)), rng.dirichlet(np.full(7, 5))
    result, pullback = sinkhorn_vjp(cost, a, b, eps=0)
    gradients, step = pullback(transport_cost=1.0), 1e-6 * (np.eye(9)[0] - np.eye(9)[5])
    np.testing.assert_allclose(gradients.cost, result.plan, atol=1e-12)
    expected = transport.sinkhorn(cost, a + step, b, eps=0).transport_cost - result.transport_cost
    assert gradients.a @ step == pytest.approx(expected, rel=1e-6)


@jit_kernel
def verify_diagonal(
    cost: Doubles, weights: Doubles, f: Doubles, g: Doubles, indices: Int64s, control: Int64s
):
    rows = basic_solution.Side(2, 2, weights, f, indices)
    columns = basic_solution.Side(2, 1, weights, g, indices)
    support = basic_solution.Support(indices, indices, weights)
    return basic_solution.verify_optimality(cost, rows, columns, support, 2, control)


@pytest.mark.parametrize(
    ("f", "g", "expected"),
    [([1, 1], [0, 0], True), ([0, 0], [0, 0], False), ([1, 4], [0, -3], False)],
    ids=["optimal", "duality gap", "infeasible potentials"],
)
def test_verification_is_not_weakened_by_a_mask(f, g, expected):
    arrays = [np.array(x, float) for x in ([[1, 1e32], [2, 1]], [0.5, 0.5], f, g)]
    assert verify_diagonal(8)(*arrays, np.arange(2), None) == expected
