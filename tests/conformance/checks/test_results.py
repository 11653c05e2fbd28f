"""Each strict check passes the reference's own result, and fails a perturbed one."""

import numpy as np
import pytest

from sinkspec.conformance.checks.check import get_failed_checks
from sinkspec.conformance.checks.results import check_derivative, check_values
from sinkspec.conformance.execution.protocol import EmittedWarning, ExecutionResult, RaisedError

WARNING = EmittedWarning("ConvergenceWarning", "")


def get_failed_names(checks):
    return {check.name for check in get_failed_checks(checks)}


def move_mass_around_cycle(plan):
    """Changes four entries, and neither marginal."""
    plan[:2, :2] += plan[:2, :2].min() / 2 * np.array([[1, -1], [-1, 1]])
    return plan


@pytest.mark.parametrize(
    ("label", "output_name", "perturb_output", "expected_check"),
    [
        ("uneven", "plan", move_mass_around_cycle, "optimality"),
        ("uneven", "plan", lambda plan: plan * (1 + 1e-8), "residual"),
        ("mass-1e-4", "plan", lambda plan: plan * (1 + 1e-8), "false converged"),
        ("square", "plan", np.transpose, "plan"),
        ("forbidden", "plan", lambda plan: plan + 1e-300, "support"),
        ("forbidden", "plan", lambda plan: plan - 1e-300, "negative"),
        ("uneven", "transport_cost", lambda value: value + 1e-6, "transport_cost"),
        ("uneven", "objective", lambda value: value + 1e-6, "objective"),
        ("uneven", "f", lambda f: f[::-1], "potentials"),
        ("uneven", "f", lambda f: f + 1e-6, "gauge"),
        ("uneven", "g", lambda g: g + 1e-6, "duality gap"),
        ("zero-weights", "f", lambda f: np.maximum(f, -1e9), "padding"),
        ("uneven", "residual", lambda residual: residual + 1e-10, "reported residual"),
        ("uneven", "converged", np.logical_not, "not converged"),
        ("infeasible", "converged", np.logical_not, "false converged"),
        ("nan-neighbour", "plan", np.nan_to_num, "invalid input"),
        ("nan-neighbour", "status", lambda status: np.minimum(status, 1), "status"),
        ("sweeps-5", "iterations", lambda count: count + 1, "iterations"),
        ("exact", "plan", lambda plan: 0.999 * plan + 1e-3 / 60, "optimality"),
        ("exact", "f", lambda f: f + 1e-6, "potentials"),
        ("distance_ratio_loss/gap-80", "loss", np.zeros_like, "loss"),
        ("euclidean_cost/coincident", "cost", lambda cost: np.maximum(cost, 1e-20), "cost"),
    ],
)
def test_perturbed_output_fails(
    build_input, build_correct_result, label, output_name, perturb_output, expected_check
):
    oracle = build_input(label).oracle
    result = build_correct_result(oracle)
    assert get_failed_names(check_values(result, oracle, "eager", strict=True)) == set()
    result.outputs[output_name] = np.asarray(perturb_output(result.outputs[output_name]))
    assert expected_check in get_failed_names(check_values(result, oracle, "eager", strict=True))


@pytest.mark.parametrize(
    ("label", "attribute", "value", "expected_check"),
    [
        ("uneven", "warnings", [WARNING], "warned"),
        ("infeasible", "warnings", [], "warnings"),
        ("infeasible", "warnings", [WARNING, WARNING], "warnings"),
        ("uneven", "dtypes", {"plan": "float32"}, "wrong dtype"),
        ("uneven", "misplaced_outputs", ["plan"], "wrong type"),
        ("masses-unequal", "error", None, "accepted"),
        ("masses-unequal", "error", RaisedError("IndexError", ""), "accepted"),
    ],
)
def test_contract_violation_fails(
    build_input, build_correct_result, label, attribute, value, expected_check
):
    oracle = build_input(label).oracle
    result = build_correct_result(oracle)
    setattr(result, attribute, value)
    assert get_failed_names(check_values(result, oracle, "eager", strict=True)) == {expected_check}


@pytest.mark.parametrize("derivative_mode", ["reverse", "forward", "second"])
@pytest.mark.parametrize(
    "label", ["array-eps", "align/weights", "triplet_loss/random", "euclidean_cost/far"]
)
def test_slightly_scaled_derivative_fails(build_input, label, derivative_mode):
    test_input = build_input(label)
    directions = test_input.directions
    expected = test_input.get_expected_derivative(derivative_mode, list(directions.cotangents))
    names = expected if derivative_mode == "forward" else test_input.call.differentiable_names
    correct = {name: expected[name] for name in names}

    def find_failures(outputs):
        result = ExecutionResult(outputs)
        return get_failed_names(
            check_derivative(result, directions, derivative_mode, expected, True)
        )

    assert find_failures(correct) == set()
    for name in correct:
        failures = find_failures(correct | {name: correct[name] * 1.0001})
        assert any(failure.endswith(name) for failure in failures)


def test_weight_gradients_may_shift_only_by_opposite_constants(build_input):
    test_input = build_input("uneven")
    expected = test_input.get_expected_derivative("reverse", ["objective"])

    def find_failures(b_shift):
        shifted = {"cost": expected["cost"], "a": expected["a"] + 1, "b": expected["b"] + b_shift}
        result = ExecutionResult(shifted)
        return get_failed_names(
            check_derivative(result, test_input.directions, "reverse", expected)
        )

    assert find_failures(-1) == set()
    assert find_failures(1) == {"gradient in a", "gradient in b"}
