"""The transport kernels at the edges of their tiles, and where the selected kernel changes."""

import numpy as np
import pytest

import sinkspec
from sinkspec.backends import numpy as backend
from sinkspec.backends.algorithms.transport import schur_solver
from sinkspec.backends.algorithms.transport.implicit_vjp import PLAN_GRADIENTS
from sinkspec.backends.algorithms.transport.types import PlanGradientInputs, SolveOptions
from sinkspec.backends.kernels.cpu.transport.records import Results
from sinkspec.spec import bounds, transport
from sinkspec.spec.problem import build_problem

SHAPES = [
    (1, 1, 1), (9, 1, 7), (17, 3, 3), (7, 5, 9), (8, 49, 4), (3, 32, 32), (3, 33, 32),
    (5, 40, 32), (5, 33, 40), (4, 4096, 3), (4, 4097, 3), (1, 2, 40_000), (1, 40_000, 2),
    (2, 203, 5), (1, 13, 301), (1, 30, 3001), (1, 401, 399), (9, 130, 131),
]  # fmt: skip
# At eps 0.001, a column of these underflows, and fixed sweeps continue in the log domain.
UNDERFLOWING_SHAPES = [(9, 1, 7), (17, 3, 3), (7, 5, 9), (1, 13, 301), (2, 3, 5000)]
pytestmark = pytest.mark.usefixtures("guard_pages", "fallback_messages")


def build_random_problem(shape, dtype):
    rng = np.random.default_rng(shape)
    a, b = (rng.random((shape[0], size)) + 0.1 for size in shape[1:])
    a[:, 2::3] = b[:, 2::3] = 0
    return [x.astype(dtype) for x in (rng.random(shape), *(w / w.sum(1)[:, None] for w in (a, b)))]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("engine", ["fused", "native"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_plans_match_the_reference(shape, engine, dtype):
    cost, a, b = build_random_problem(shape, dtype)
    for weights in ((a, b), (None, None)):
        problem = build_problem(cost, *weights, eps=0.05)
        plan = sinkspec.sinkhorn(cost, *weights, eps=0.05, engine=engine).plan
        assert (
            bounds.get_plan_error_ratio(plan, problem, transport.solve_problem(problem), dtype) <= 1
        )


@pytest.mark.parametrize("eps", [0.1, 0.001])
@pytest.mark.parametrize("shape", [*SHAPES[:9], (2, 203, 5), (1, 13, 301)], ids=str)
def test_fixed_sweeps_match_the_reference(shape, eps, fallback_messages):
    cost, a, b = build_random_problem(shape, "float64")
    actual = sinkspec.sinkhorn(cost, a, b, eps=eps, sweeps=4, engine="fused")
    expected = transport.sinkhorn(cost, a, b, eps=eps, sweeps=4)
    for field in ("plan", "transport_cost", "objective", "f", "g", "residual"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-11)
    if eps == 0.001 and shape in UNDERFLOWING_SHAPES:
        fallback_messages.clear()


@pytest.mark.parametrize("shape", [(1, 32, 24), (2, 203, 5), (1, 7, 5001)], ids=str)
def test_small_eps_converges_from_every_kernel(shape, fallback_messages):
    cost, a, b = build_random_problem(shape, "float32")
    cost[..., 1::4, ::5] = np.inf
    problem = build_problem(cost, 3 * a, 3 * b, eps=2e-4)
    result = sinkspec.sinkhorn(cost, 3 * a, 3 * b, eps=2e-4)
    assert (
        bounds.get_plan_error_ratio(
            result.plan, problem, transport.solve_problem(problem), "float32"
        )
        <= 1
    )
    assert (sinkspec.sinkhorn(cost, 3 * a, 3 * b, eps=2e-4, init=result).iterations < 20).all()
    fallback_messages.clear()


@pytest.mark.parametrize(
    "options",
    [
        {"eps": 0.1, "tol": 1e-13},
        {"eps": 0.1, "sweeps": 1},
        {"eps": 0.02, "sweeps": 40},
        {"eps": 0.001, "sweeps": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [*SHAPES[:9], (2, 3, 5000), (1, 5000, 3), *SHAPES[-2:]], ids=str)
def test_fused_transport_gradients(shape, options, fallback_messages, assert_engines_agree):
    cost, a, b = build_random_problem(shape, "float64")

    def pull_back_results(result, pullback):
        return pullback(plan=np.sin(9 * cost), transport_cost=cost[:, 0, 0], objective=2.0)

    assert_engines_agree(
        backend.sinkhorn_vjp, cost, 3 * a, 3 * b, get_outputs=pull_back_results, **options
    )
    assert_engines_agree(
        backend.sinkhorn_vjp, cost, None, 3 * b, get_outputs=pull_back_results, **options
    )
    if options["eps"] == 0.001 and shape in UNDERFLOWING_SHAPES:
        fallback_messages.clear()


def test_eps_gradient_of_sweeps_includes_underflowed_pairs(fallback_messages):
    cost, b = np.float32([[0.001, 0], [0, 0.12]]), np.float32([0.1, 0.9])
    _, pullback = backend.sinkhorn_vjp(cost, None, b, eps=np.array(1e-3, "f"), sweeps=55)
    low, high = (
        transport.sinkhorn(cost, None, b, eps=1e-3 + step, sweeps=55).plan[1, 1]
        for step in (-1e-9, 1e-9)
    )
    assert pullback(plan=[[0, 0], [0, 1]]).eps == pytest.approx((high - low) / 2e-9, rel=5e-4)
    fallback_messages.clear()


@pytest.mark.parametrize("engine", ["fused", "native"])
@pytest.mark.parametrize("eps", [0.1, 0.002, 0.0002])
def test_conjugate_gradients_match_a_factorisation(eps, engine, monkeypatch, fallback_messages):
    cost, a, b = build_random_problem((2, 150, 140), "float64")
    result, pullback = backend.sinkhorn_vjp(cost, a, b, eps=eps, tol=1e-13, engine=engine)
    iterative = pullback(transport_cost=[1.0, 0.0]).cost
    monkeypatch.setattr(schur_solver, "_MIN_ITERATIVE_SIZE", 1000)
    bar = np.array([1.0, 0.0])[:, None, None]
    options = SolveOptions(eps, 1e-13, max_iter=0, sweeps=None, mass_tol=0, fixed_plan=False)
    inputs = PlanGradientInputs(
        result.plan, None, bar, None, cost, a, b, result.f, result.g, result.residual
    )
    factorised = backend.OPS.call_eagerly(PLAN_GRADIENTS.run_native, inputs, options).cost
    np.testing.assert_allclose(iterative, factorised, atol=1e-12)
    if eps < 0.1:  # these exceed the kernel's maximum number of steps
        fallback_messages.clear()


@pytest.mark.parametrize("engine", ["fused", "native"])
@pytest.mark.parametrize("size", [4, 40])
def test_transport_cost_of_row_masked_with_max_float(engine, size):
    cost = np.zeros((size, size), np.float32)
    cost[0] = np.finfo(np.float32).max
    result = sinkspec.sinkhorn(cost, eps=1, engine=engine)
    assert result.transport_cost == pytest.approx(cost[0, 0] / size, rel=1e-5)


def test_result_record_has_the_fields_of_the_public_result():
    assert Results._fields == sinkspec.SinkhornResult._fields  # the kernels read it by position


@pytest.mark.parametrize("shape", [(600, 7), (2, 513, 40)], ids=str)
def test_transposed_cost_matches_contiguous_copy(shape):
    cost = np.random.default_rng(0).random(shape, np.float32).mT
    actual, expected = (sinkspec.sinkhorn(x, eps=0.1, sweeps=3) for x in (cost, cost.copy()))
    np.testing.assert_array_equal(actual.plan, expected.plan)
