"""Misplaced outputs, simultaneous faults, detached scalings, and faults in edge cases."""

import numpy as np
import pytest
import torch

from sinkspec.conformance.diagnosis import count_causes

LOG_PLAN = "the port returns the logarithm of the plan"
IGNORED_WEIGHTS, STOPS_EARLY = "the weights are ignored", "the port stops early"


def make_uniform(weights):
    return 0 * weights + 1 / weights.shape[-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["uneven", "batch", "square", "zero-weights"])
def test_log_plan_is_named(check_function, loops, name, dtype):
    test = check_function(lambda *problem: np.log(loops.scaling(*problem)), name, dtype)
    assert test.causes == [LOG_PLAN]


@pytest.mark.parametrize("name", ["uneven", "batch"])
@pytest.mark.parametrize(
    ("select_outputs", "expected"),
    [
        (lambda plan, value: (value, plan), "a value before the plan; the plan must be first"),
        (lambda plan, value: value, "a value, and no plan"),
        (lambda plan, value: value.mean(), "a value, and no plan"),
        (
            lambda plan, value: (plan[..., 0], plan[..., 0, :]),
            "a potential or a scaling, and no plan",
        ),
    ],
)
def test_misplaced_output_is_named(check_function, loops, name, select_outputs, expected):
    def solve(cost, a, b, eps):
        plan = loops.scaling(cost, a, b, eps)
        return select_outputs(plan, (plan * cost).sum((-2, -1)))

    assert check_function(solve, name).causes == [f"the port returns {expected}"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("solve", "expected"),
    [
        (
            lambda loop, c, a, b, eps: loop(c, make_uniform(a), make_uniform(b), eps, 3),
            [IGNORED_WEIGHTS, STOPS_EARLY],
        ),
        (
            lambda loop, c, a, b, eps: loop(c, make_uniform(a), b, eps, 3),
            ["the weights a are ignored", STOPS_EARLY],
        ),
        (
            lambda loop, c, a, b, eps: loop(c, a, b, eps / 2, 5),
            ["eps is 0.5× the one given", STOPS_EARLY],
        ),
        (
            lambda loop, c, a, b, eps: loop(c, a, b, 1.02 * eps, 1),
            [STOPS_EARLY, "eps is 1.02× the one given"],
        ),
        (
            lambda loop, c, a, b, eps: loop(-c, make_uniform(a), make_uniform(b), eps),
            ["the cost's sign is flipped", IGNORED_WEIGHTS],
        ),
        (lambda loop, c, a, b, eps: np.log(loop(c, a, b, eps, 3)), [LOG_PLAN, STOPS_EARLY]),
        (
            lambda loop, c, a, b, eps: loop(c, a, b, 2 * eps).T,
            ["the plan is transposed", "eps is 2× the one given"],
        ),
        (
            lambda loop, c, a, b, eps: len(a) * loop(c, make_uniform(a), make_uniform(b), eps),
            ["each row of the plan is scaled to sum to 1", IGNORED_WEIGHTS],
        ),
        (
            lambda loop, c, a, b, eps: (plan := loop(c, a, b, eps, 3), 1 - (plan * c).sum()),
            ["the value is the similarity, 1 − transport_cost", STOPS_EARLY],
        ),
    ],
)
def test_two_faults_are_named_with_greater_first(check_function, loops, solve, expected, dtype):
    test = check_function(lambda *problem: solve(loops.scaling, *problem), "uneven", dtype)
    assert test.causes == expected


def test_wrong_order_and_count_are_both_named(check_function, loops):
    test = check_function(
        lambda c, a, b, eps: loops.scaling(c.T, b, a, eps, 20).T, "sharp", sweeps=3
    )
    assert set(test.causes) == {"the port updates v before u", "the port runs 20 sweeps, not 3"}


def test_two_faults_of_loss_are_named(check_function):
    def compute_loss(anchor, positive, negative):
        x, y = (np.linalg.norm(anchor - other, axis=-1) for other in (positive, negative))
        return np.maximum(x - y + 0.2, 0).sum()

    assert check_function(compute_loss, "triplet_loss/random").causes == [
        "the sum is not divided by the batch size",
        "the loss is a hinge loss, with margin 0.2",
    ]


def test_greater_fault_precedes_more_frequent_one():
    causes = [[IGNORED_WEIGHTS, STOPS_EARLY]] * 2 + [[STOPS_EARLY], []]
    assert count_causes(causes) == [(IGNORED_WEIGHTS, 2), (STOPS_EARLY, 3)]


@pytest.mark.parametrize("sweeps", [None, 4])
@pytest.mark.parametrize("returns_value", [False, True])
@pytest.mark.parametrize(
    ("detached_names", "tracked_sweeps", "expected"),
    [
        ("uv", 0, "the scalings u and v are detached"),
        ("v", 0, "the scaling v is detached"),
        ("u", 0, "the scaling u is detached"),
        ("", 1, "the scalings are detached before the last sweep"),
        ("", 2, "the scalings are detached before the last 2 sweeps"),
    ],
)
def test_detached_scalings_are_named(
    check_function, detached_names, tracked_sweeps, expected, returns_value, sweeps
):
    def solve(cost, a, b, eps):
        kernel, v = torch.exp(-cost / eps), torch.ones_like(b)
        for remaining_count in range(sweeps or 100, 0, -1):
            v = v.detach() if remaining_count == tracked_sweeps else v
            u = a / (kernel @ v)
            u = u.detach() if "u" in detached_names else u
            v = b / (kernel.T @ u)
            v = v.detach() if "v" in detached_names else v
        plan = u[:, None] * kernel * v
        return {"transport_cost": (plan * cost).sum()} if returns_value else plan

    test = check_function(solve, "uneven", modes=["reverse"], sweeps=sweeps)
    (cause,) = test.causes
    assert (test.derivative_mode, cause.split(",")[0]) == ("reverse", expected)


@pytest.mark.parametrize(("name", "dtype"), [("gap+100", "float32"), ("gap+800", "float64")])
def test_overflowing_triplet_loss_fails(check_function, name, dtype):
    def make_loss(softplus):
        def compute_loss(anchor, positive, negative):
            x, y = (np.linalg.norm(anchor - other, axis=-1) for other in (positive, negative))
            return softplus(x - y).mean()

        return compute_loss

    name = f"triplet_loss/{name}"
    test = check_function(make_loss(lambda gap: np.log1p(np.exp(gap))), name, dtype)
    assert test.causes == ["exp overflows or underflows, as in the literal formula"]
    assert check_function(make_loss(lambda gap: np.logaddexp(0, gap)), name, dtype) is None


@pytest.mark.parametrize("name", ["one-row-batch", "one-column-batch", "batch-of-one"])
def test_squeezed_plan_fails(check_function, loops, name):
    assert check_function(loops.scaling, name) is None
    test = check_function(lambda *problem: loops.scaling(*problem).squeeze(), name)
    assert test.causes == ["an axis of size 1 is dropped, as by squeeze() without an axis"]


@pytest.mark.parametrize("name", ["one-row", "one-column", "batch-of-one"])
def test_squeezed_cost_fails(check_function, name):
    def compute_cost(f, g):
        return ((f[:, :, None] - g[:, None]) ** 2).sum(-1, keepdims=True).squeeze()

    assert check_function(compute_cost, "sqeuclidean_cost/batch") is None
    (cause,) = check_function(compute_cost, f"sqeuclidean_cost/{name}").causes
    assert "squeeze()" in cause


def test_broadcast_after_squeeze_is_named(check_function, loops):
    def solve(cost, a, b, eps):
        return loops.scaling(cost, a, b, eps) * np.ones_like(a).squeeze()[..., None]

    (cause,) = check_function(solve, "one-row-batch").causes
    assert "is broadcast against another" in cause
