"""Correct ports pass, and ports with a known defect fail with that defect as the likely cause."""

from collections import Counter

import pytest

from sinkspec.conformance.port_inputs import PortOptions
from sinkspec.conformance.ports import Port, run_port_check
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import ConformanceStatus, Outcome

LOSS = "distance_ratio_loss"


def check_source(source, framework, op, level="core", dtypes=(), patterns=(), **options):
    port = Port(source, op, framework, PortOptions(**options))
    return run_port_check(port, CaseSelection(level, dtypes=dtypes, patterns=patterns))


@pytest.mark.parametrize(
    ("framework", "name", "op", "options"),
    [
        ("numpy", "solve_by_scaling", "sinkhorn", {}),
        ("numpy", "solve_in_log_domain", "sinkhorn", {}),
        ("numpy", "solve_by_bfgs", "sinkhorn", {"tol": 1e-6}),
        ("numpy", "run_five_sweeps", "sinkhorn", {"sweeps": 5}),
        ("numpy", "compute_loss", LOSS, {}),
        ("numpy", "compute_euclidean_cost", "euclidean_cost", {}),
        ("torch", "solve_unrolled", "sinkhorn", {}),
        ("torch", "compute_loss", LOSS, {}),
        ("jax", "solve_with_scan", "sinkhorn", {}),
        ("tensorflow", "solve_by_normalising", "sinkhorn", {}),
    ],
)
def test_correct_port_passes_in_both_dtypes(get_port_source, framework, name, op, options):
    tests = check_source(get_port_source(framework, name), framework, op, **options).tests
    assert [test for test in tests if test.outcome is not Outcome.PASS] == []
    assert {test.dtype for test in tests} == {"float32", "float64"}
    assert any(test.derivative_mode == "reverse" for test in tests) == (framework != "numpy")


FULL, FLOAT32, FLOAT64 = {"level": "full"}, {"dtypes": ["float32"]}, {"dtypes": ["float64"]}
DEFECTIVE_PORTS = [
    ("numpy", "transpose_plan", "sinkhorn", {}, "the plan is transposed"),
    ("numpy", "double_eps", "sinkhorn", {}, "eps is 2× the one given"),
    ("numpy", "negate_cost", "sinkhorn", FLOAT64, "the cost's sign is flipped"),
    ("numpy", "normalise_cost", "sinkhorn", {}, "the cost is divided by its maximum"),
    ("numpy", "ignore_weights", "sinkhorn", {}, "the weights are ignored"),
    ("numpy", "clamp_kernel", "sinkhorn", {}, "is clamped from below, at about 1e-16"),
    ("numpy", "add_to_denominators", "sinkhorn", {}, "the constant 1e-06 is added to the"),
    ("numpy", "run_five_sweeps", "sinkhorn", {}, "the port stops early"),
    ("numpy", "report_false_convergence", "sinkhorn", {}, "reports converged when it has not"),
    ("numpy", "solve_in_float32", "sinkhorn", {}, "computes in lower precision"),
    ("numpy", "add_kl_term", "sinkhorn", {}, "the value includes the KL term"),
    ("numpy", "add_entropy_term", "sinkhorn", {}, "the value includes the entropy term"),
    ("numpy", "update_from_old_u", "sinkhorn", {"sweeps": 5}, "the v update uses the old u"),
    ("numpy", "update_columns_first", "sinkhorn", {"sweeps": 5}, "updates v before u"),
    ("numpy", "run_five_sweeps", "sinkhorn", {"sweeps": 6}, "runs 5 sweeps, not 6"),
    ("numpy", "stop_on_mean_residual", "sinkhorn", FLOAT32, "depends on the other problems"),
    (
        "numpy",
        "solve_by_scaling",
        "sinkhorn",
        FULL | {"patterns": ["cost-*"]},
        "overflows or underflows",
    ),
    ("numpy", "compute_literal_loss", LOSS, FULL, "as in the literal formula"),
    ("numpy", "compute_mean_loss", LOSS, {}, "divided by the element count"),
    ("numpy", "swap_loss_arguments", LOSS, {}, "similar and dissimilar samples are swapped"),
    ("numpy", "compute_squared_triplet_loss", "triplet_loss", {}, "the distance is sqeuclidean"),
    ("numpy", "compute_dot_product_cost", "cosine_cost", {}, "the features are not normalised"),
    (
        "numpy",
        "expand_squared_distance",
        "sqeuclidean_cost",
        FULL,
        "cancels for points that are close",
    ),
    ("numpy", "align_unnormalised", "align", FLOAT64, "the features are not normalised"),
    ("torch", "detach_plan", "sinkhorn", FLOAT32, "the plan is detached"),
    ("torch", "detach_plan_in_value", "sinkhorn", FLOAT32, "the plan is detached inside the value"),
    ("torch", "round_to_bfloat16", "sinkhorn", FLOAT32, "computes in lower precision"),
    ("torch", "ignore_cotangent", LOSS, {}, "the backward pass ignores its cotangent"),
    (
        "torch",
        "compute_thresholded_softplus",
        LOSS,
        FULL | {"patterns": ["gap*"]},
        "linear above a threshold",
    ),
    ("jax", "halve_gradient", "sinkhorn", FLOAT32, "the gradient is half the true one"),
    ("jax", "normalise_rows", "sinkhorn", FLOAT32, "each row of the plan is scaled to sum to 1"),
    (
        "jax",
        "compute_relu_abs_loss",
        LOSS,
        FULL | {"patterns": ["equal"]},
        "max and abs are not differentiable",
    ),
    (
        "jax",
        "compute_unguarded_norm",
        "euclidean_cost",
        FULL | {"patterns": ["coincident"]},
        "the root of 0",
    ),
    ("tensorflow", "detach_negatives", LOSS, FLOAT32, "no gradient reaches y"),
    ("tensorflow", "compute_similarity", "cosine_cost", FLOAT32, "the cost is the similarity"),
]


@pytest.mark.parametrize(
    ("framework", "name", "op", "options", "expected_cause"),
    DEFECTIVE_PORTS,
    ids=[f"{framework}-{name}" for framework, name, *_ in DEFECTIVE_PORTS],
)
def test_defective_port_fails_with_cause(
    get_port_source, framework, name, op, options, expected_cause
):
    results = check_source(get_port_source(framework, name), framework, op, **options)
    causes = Counter(cause for test in results.tests for cause in test.causes)
    assert results.implementations[0].status is ConformanceStatus.DOES_NOT_CONFORM
    most_common = [cause for cause, count in causes.items() if count == max(causes.values())]
    assert any(expected_cause in cause for cause in most_common), causes
