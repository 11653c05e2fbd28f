"""Symmetries of the transport problem, on random problems and both engines."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sinkspec
from sinkspec.spec import transport

TOL = 1e-12
pytestmark = pytest.mark.parametrize("engine", ["fused", "native"])
seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)


@st.composite
def draw_problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    rows, columns = draw(st.integers(1, 60)), draw(st.integers(1, 60))
    a, b = rng.dirichlet(np.ones(rows)), rng.dirichlet(np.ones(columns))
    return rng.random((rows, columns)), a, b, 10 ** draw(st.floats(-2.5, 1)), rng


def solve_problem(engine, cost, a, b, eps, **options):
    return sinkspec.sinkhorn(cost, a, b, eps=eps, tol=TOL, engine=engine, **options)


def assert_same_plan(actual, expected):
    assert np.abs(actual - expected).sum() <= 1e3 * TOL * expected.sum()


@seeded
@given(draw_problems())
def test_permutation(engine, problem):
    cost, a, b, eps, rng = problem
    rows, columns = rng.permutation(len(a)), rng.permutation(len(b))
    changed = solve_problem(engine, cost[rows][:, columns], a[rows], b[columns], eps)
    assert_same_plan(changed.plan, solve_problem(engine, cost, a, b, eps).plan[rows][:, columns])


@seeded
@given(draw_problems())
def test_transposition(engine, problem):
    cost, a, b, eps, _ = problem
    result, transposed = (
        solve_problem(engine, cost, a, b, eps),
        solve_problem(engine, cost.T, b, a, eps),
    )
    assert_same_plan(transposed.plan.T, result.plan)
    np.testing.assert_allclose(transposed.g, result.f, atol=1e-6)


@seeded
@given(draw_problems())
def test_row_and_column_offsets(engine, problem):
    cost, a, b, eps, rng = problem
    rows, columns = 30 * rng.standard_normal(len(a)), 30 * rng.standard_normal(len(b))
    result = solve_problem(engine, cost, a, b, eps)
    changed = solve_problem(engine, cost + rows[:, None] + columns, a, b, eps)
    assert_same_plan(changed.plan, result.plan)
    assert changed.objective == pytest.approx(result.objective + a @ rows + b @ columns, abs=1e-8)


@seeded
@given(draw_problems(), st.floats(-6, 6))
def test_joint_scaling_of_cost_and_eps(engine, problem, exponent):
    cost, a, b, eps, _ = problem
    result, scale = solve_problem(engine, cost, a, b, eps), 10**exponent
    scaled = solve_problem(engine, scale * cost, a, b, scale * eps)
    assert_same_plan(scaled.plan, result.plan)
    assert scaled.objective / scale == pytest.approx(result.objective, abs=1e-8)


@seeded
@given(draw_problems(), st.floats(-6, 6))
def test_mass_scaling(engine, problem, exponent):
    cost, a, b, eps, _ = problem
    mass = 10**exponent
    scaled = solve_problem(engine, cost, mass * a, mass * b, eps)
    assert_same_plan(scaled.plan, mass * solve_problem(engine, cost, a, b, eps).plan)
    assert_same_plan(np.exp((scaled.f[:, None] + scaled.g - cost) / eps), scaled.plan)


@seeded
@given(draw_problems(), st.sampled_from([0, -1e9, 1e9, np.inf, np.nan]), st.sampled_from([None, 3]))
def test_padding(engine, problem, padding_value, sweeps):
    cost, a, b, eps, _ = problem
    wide = np.pad(cost, ((2, 1), (0, 3)), constant_values=padding_value)
    padded = solve_problem(engine, wide, np.pad(a, (2, 1)), np.pad(b, (0, 3)), eps, sweeps=sweeps)
    result = solve_problem(engine, cost, a, b, eps, sweeps=sweeps)
    assert_same_plan(padded.plan[2:-1, :-3], result.plan)
    assert np.count_nonzero(padded.plan) == np.count_nonzero(padded.plan[2:-1, :-3])
    assert padded.objective == pytest.approx(result.objective, abs=1e-8)


@seeded
@given(draw_problems())
def test_independence_from_neighbours(engine, problem):
    cost, a, b, eps, rng = problem
    copies = np.stack([cost] * 9)
    mixed = rng.random(copies.shape) * 10.0 ** rng.integers(-2, 2, (9, 1, 1))
    mixed[4], mixed[5, 0, 0] = cost, np.nan
    expected = solve_problem(engine, copies, a, b, eps)
    with pytest.warns(sinkspec.ConvergenceWarning, match="1 of 9"):
        actual = solve_problem(engine, mixed, a, b, eps)
    np.testing.assert_array_equal(actual.plan[4], expected.plan[4])
    assert actual.iterations[4] == expected.iterations[4]


@seeded
@given(draw_problems())
def test_cost_converges_to_linear_program(engine, problem):
    cost, a, b, _, _ = problem
    exact = transport.sinkhorn(cost, a, b, eps=0).transport_cost
    assert sinkspec.sinkhorn(cost, a, b, eps=0).transport_cost == pytest.approx(exact, abs=1e-9)
    eps = np.array([1e-1, 1e-2, 1e-3, 1e-4])
    cost_error = sinkspec.sinkhorn(cost, a, b, eps=eps, engine=engine).transport_cost - exact
    assert (np.diff(cost_error) <= 1e-8).all()
    assert (cost_error >= -1e-8).all()
    assert (cost_error <= eps * np.log(min(cost.shape)) + 1e-8).all()


@seeded
@given(draw_problems())
def test_warm_start_from_solution_takes_one_iteration(engine, problem):
    cost, a, b, eps, _ = problem
    result = solve_problem(engine, cost, a, b, eps)
    restarted = sinkspec.sinkhorn(cost, a, b, eps=eps, init=result, engine=engine)
    assert restarted.iterations == 1
    assert_same_plan(restarted.plan, result.plan)
