"""An added constant is named with its value, and passes only if that very one is declared."""

from functools import partial

import numpy as np
import pytest
from scipy.special import entr, logsumexp

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.diagnosis.added_constant import fit_added_constant
from sinkspec.spec.variants import AddedConstant

UPDATES = {"both": (1, 1), "rows": (1, 0), "columns": (0, 1)}


@pytest.mark.parametrize("sweeps", [None, 5])
@pytest.mark.parametrize("updates", UPDATES)
@pytest.mark.parametrize(
    ("form", "value"), [("scaling", 1e-6), ("scaling", 1e-8), ("matrix", 1e-8), ("matrix", 5e-6)]
)
def test_constant_in_denominator_is_named(check_function, loops, form, value, updates, sweeps):
    constants = np.multiply(value, UPDATES[updates])
    port = partial(getattr(loops, form), sweeps=sweeps or 100, constants=constants)
    test = check_function(port, "uneven", sweeps=sweeps)
    assert test.causes == [AddedConstant(value, form, updates).describe_deviation()]


def test_constant_is_named_after_long_drift_of_scalings(check_function, loops):
    test = check_function(partial(loops.scaling, sweeps=2000, constants=(1e-6, 1e-6)), "batch")
    assert test.causes == [
        "the constant 1e-06 is added to the denominators of both updates, as in u = a / (K v + c)"
    ]


def solve_with_guarded_log_weights(cost, a, b, eps):
    g = 0 * b
    for _ in range(100):
        f = np.log(a + 1e-8) - logsumexp(g - cost / eps, 1)
        g = np.log(b + 1e-8) - logsumexp(f - cost.T / eps, 1)
    return np.exp(f[:, None] + g - cost / eps)


def test_constant_in_log_weights_is_named(check_function):
    assert check_function(solve_with_guarded_log_weights, "uneven").causes == [
        "the constant 1e-08 is added to the weights of both updates, as in log(a + c)"
    ]


def test_constant_is_named_with_early_stop(check_function, loops):
    test = check_function(partial(loops.scaling, sweeps=4, constants=(1e-8, 1e-8)), "uneven")
    assert test.causes == ["the port stops early", AddedConstant(1e-8).describe_deviation()]


def test_constant_is_named_after_kernel_is_normalised(check_function, loops):
    def solve(cost, a, b, eps):
        shifted = cost + eps * logsumexp(-cost / eps)
        return loops.matrix(shifted, a, b, eps, sweeps=3, constants=(1e-6, 1e-6))

    (cause,) = check_function(solve, "uneven", sweeps=3).causes
    assert cause.startswith("the constant 1e-06 is added to the denominators")


def test_constant_is_named_from_value_alone(check_function, loops):
    def solve(cost, a, b, eps):
        return {"transport_cost": (cost * loops.scaling(cost, a, b, eps, 100, (1e-8, 1e-8))).sum()}

    assert check_function(solve, "uneven").causes == [AddedConstant(1e-8).describe_deviation()]


def test_constants_outside_updates_are_named(check_function, loops):
    def guard_kernel(cost, a, b, eps):
        return loops.scaling(-eps * np.log(np.exp(-cost / eps) + 1e-8), a, b, eps)

    def guard_eps(cost, a, b, eps):
        return loops.scaling(cost, a, b, eps + 1e-6)

    def guard_entropy(cost, a, b, eps):
        plan = loops.scaling(cost, a, b, eps)
        return {"plan": plan, "objective": (plan * (cost + eps * np.log(plan + 1e-6))).sum()}

    for port, expected in [
        (guard_kernel, "the constant 1e-08 is added to the kernel exp(−C/eps)"),
        (guard_eps, "the constant 1e-06 is added to eps"),
        (guard_entropy, "the constant 1e-06 is added inside the logarithm of the entropy term"),
    ]:
        assert check_function(port, "wide").causes == [expected]


def compute_norms(x):
    return np.linalg.norm(x, axis=-1, keepdims=True)


def compute_triplet_loss(distance, anchor, positive, negative):
    return np.logaddexp(0, distance(anchor - positive) - distance(anchor - negative)).mean()


@pytest.mark.parametrize(
    ("name", "port", "expected"),
    [
        (
            "distance_ratio_loss/pairs",
            lambda x, y: -np.log(np.exp(-x) / (np.exp(-x) + np.exp(-y) + 1e-8)).mean(),
            "1e-08 is added to the denominator",
        ),
        (
            "distance_ratio_loss/pairs",
            lambda x, y: -np.log(1 / (1 + np.exp(x - y)) + 1e-6).mean(),
            "1e-06 is added inside the logarithm",
        ),
        (
            "triplet_loss/random",
            partial(compute_triplet_loss, lambda x: compute_norms(x + 1e-6)),
            "1e-06 is added to each coordinate of the differences",
        ),
        (
            "triplet_loss/random",
            partial(compute_triplet_loss, lambda x: np.sqrt(compute_norms(x) ** 2 + 1e-8)),
            "1e-08 is added under the square root",
        ),
        (
            "cosine_cost/points",
            lambda f, g: 1 - f / (compute_norms(f) + 1e-8) @ (g / (compute_norms(g) + 1e-8)).T,
            "1e-08 is added to each norm",
        ),
        (
            "cosine_cost/points",
            lambda f, g: 1 - f @ g.T / (compute_norms(f) * compute_norms(g).T + 2e-6),
            "2e-06 is added to the product of the norms",
        ),
    ],
)
def test_constant_in_loss_or_cost_is_named(check_function, name, port, expected):
    assert check_function(port, name).causes == [f"the constant {expected}"]


def test_constant_in_feature_norms_of_align_is_named(check_function, loops):
    def align(visual, text, eps):
        visual, text = (x / (compute_norms(x) + 1e-6) for x in (visual, text))
        cost = 1 - visual[:, None] @ text.mT
        return loops.scaling(cost, *(np.full(n, 1 / n) for n in cost.shape[2:]), eps)

    causes = check_function(align, "align/unnormalised").causes
    assert causes == ["the constant 1e-06 is added to each norm"]


def test_lower_precision_is_not_taken_for_constant(check_function, loops):
    def round_weights(cost, a, b, eps):
        return loops.scaling(cost, a.astype("float32"), b.astype("float32"), eps)

    def round_value(cost, a, b, eps):
        plan = loops.scaling(cost, a, b, eps)
        return {"objective": np.float32((plan * cost - eps * entr(plan)).sum())}

    def round_log_weights(cost, a, b, eps):
        return loops.scaling(
            cost, *(np.exp(np.log(x, dtype="f4"), dtype="f8") for x in (a, b)), eps
        )

    for port, name in [
        (round_weights, "wide"),
        (round_value, "wide"),
        (round_log_weights, "square"),
    ]:
        (cause,) = check_function(port, name).causes
        assert "lower precision" in cause


def observe_plans(port, sweeps=None):
    for shape in [(10, 7), (6, 9)]:
        cost = np.random.default_rng(0).random(shape)
        options = {"eps": 0.2, "sweeps": sweeps}
        yield OperationCall("sinkhorn", {"cost": cost}, options, "float64"), port(cost, *shape)


@pytest.mark.parametrize("sweeps", [None, 20])
def test_fit_tells_targets_apart(loops, sweeps):
    def normalise_to_ones(cost, m, n):
        return loops.matrix(cost, np.ones(m), np.ones(n), 0.2, sweeps or 100, (1e-6, 1e-6)) / n

    def normalise_to_weights(cost, m, n):
        return loops.matrix(cost, np.ones(m) / m, np.ones(n) / n, 0.2, sweeps or 100, (1e-6, 1e-6))

    for port, targets in [(normalise_to_ones, "ones"), (normalise_to_weights, "weights")]:
        constant = fit_added_constant(observe_plans(port, sweeps))
        assert (constant.value, constant.form, constant.targets) == (1e-6, "matrix", targets)


@pytest.mark.parametrize("sweep_count", [2, 100])
def test_fit_finds_nothing_without_constant(loops, sweep_count):
    def solve(cost, m, n):
        return loops.scaling(cost, np.ones(m) / m, np.ones(n) / n, 0.2, sweep_count)

    assert fit_added_constant(observe_plans(solve)) is None


@pytest.mark.parametrize("sweeps", [None, 5])
@pytest.mark.parametrize("form", ["scaling", "matrix"])
def test_only_declared_constant_passes(check_function, loops, form, sweeps):
    def check_port(constant=1e-6, sweep_count=sweeps or 200, eps_factor=1, modes=()):
        def solve(cost, a, b, eps):
            return getattr(loops, form)(cost, a, b, eps_factor * eps, sweep_count, [constant] * 2)

        traits = {"added_constant": AddedConstant(1e-6, form)}
        return check_function(solve, "batch", modes=modes, traits=traits, sweeps=sweeps)

    assert check_port(modes=["reverse", "second"]) is None
    assert check_port(constant=0).causes == ["the port does not add the declared constant"]
    assert check_port(constant=2e-6).causes == [AddedConstant(2e-6, form).describe_deviation()]
    assert check_port(eps_factor=2).causes == ["eps is 2× the one given"]
    expected = "the port runs 3 sweeps, not 5" if sweeps else "the port stops early"
    assert check_port(sweep_count=3).causes == [expected]


def test_converging_port_may_stop_each_problem_anywhere(check_function, loops):
    def solve_columns_first(cost, a, b, eps):
        problems = zip(cost.mT, b, a, (150, 200, 300, 400), strict=True)
        return np.stack([loops.scaling(*x, eps, k, (1e-6, 1e-6)).T for *x, k in problems])

    traits = {"added_constant": AddedConstant(1e-6)}
    assert check_function(solve_columns_first, "batch", traits=traits) is None
