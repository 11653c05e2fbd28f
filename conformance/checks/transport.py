"""Checks the outputs of a transport operation. Correct marginals do not imply a correct plan."""

from collections.abc import Iterator

import numpy as np

from sinkspec.conformance.checks.check import (
    Check,
    check_rule,
    compute_absolute_error,
    find_worst_entry,
)
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec import bounds, newton, transport
from sinkspec.spec.arrays import add_outer, divide_or_zero, log_or_zero
from sinkspec.spec.operations import Arrays
from sinkspec.spec.problem import Problem
from sinkspec.spec.result import PADDING_POTENTIAL, Status

MATRIX_AXES = (-2, -1)
VALUE_NAMES = ("transport_cost", "objective")


def _compute_exponent(problem: Problem, f: np.ndarray, g: np.ndarray) -> np.ndarray:
    """(f + g − C) / eps on the allowed pairs, and 0 elsewhere."""
    slack = add_outer(f, g) - problem.finite_cost
    return np.where(problem.allowed_pairs, divide_or_zero(slack, problem.eps[..., None, None]), 0)


def compute_optimality_error(plan: np.ndarray, oracle: Oracle) -> np.ndarray:
    """The distance of log T + C / eps from a row term plus a column term, weighted by T."""
    problem, reference = oracle.problem, oracle.reference
    is_usable = problem.allowed_pairs & (plan > 1e-200) & (plan < 1e100)
    plan = np.where(is_usable, plan, 0)
    error = plan * (log_or_zero(plan) - _compute_exponent(problem, reference.f, reference.g))
    for _ in range(2):  # the second fit removes the bias of the first one's ridge
        fit = add_outer(*newton.match_marginals(plan, error.sum(-1), error.sum(-2)))
        error = error - plan * fit
    return divide_or_zero(abs(error).sum(MATRIX_AXES), problem.total_mass)


def _compute_plan_distance(left: np.ndarray, right: np.ndarray, problem: Problem) -> np.ndarray:
    return divide_or_zero(abs(left - right).sum(MATRIX_AXES), problem.total_mass)


def _check_problems(name: str, errors: np.ndarray, limits: np.ndarray, mask: np.ndarray) -> Check:
    return find_worst_entry(name, np.asarray(errors)[mask], np.asarray(limits)[mask])


def _check_plan(plan: np.ndarray, oracle: Oracle) -> Iterator[Check]:
    problem, reference, bound = oracle.problem, oracle.reference, oracle.transport_bounds
    solvable = oracle.solvable_mask
    yield from check_rule("not finite", np.isfinite(plan[solvable]), "the plan has NaN or inf")
    yield from check_rule("negative", ~(plan[solvable] < 0), "the plan has negative entries")
    outside_support = (abs(plan) > 0) & ~problem.allowed_pairs
    yield from check_rule(
        "support", ~outside_support[solvable], "the plan is not 0 on padding or forbidden pairs"
    )
    if not oracle.sweeps:
        residual = oracle.compute_residual(plan)
        yield _check_problems("residual", residual, bound.residual, solvable)
    distance = _compute_plan_distance(plan, reference.plan, problem)
    yield _check_problems("plan", distance, bound.plan, solvable & (problem.eps > 0))
    if (unregularised := solvable & (problem.eps == 0)).any():  # the optimum may not be unique
        cost_error = (plan * problem.finite_cost).sum(MATRIX_AXES) - reference.transport_cost
        yield _check_problems("optimality", abs(cost_error), bound.value, unregularised)
    else:
        error = compute_optimality_error(plan, oracle)
        yield _check_problems("optimality", error, bound.optimality, solvable)


def _check_potentials(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    problem, reference, bound = oracle.problem, oracle.reference, oracle.transport_bounds
    solvable = oracle.solvable_mask
    f, g = np.where(problem.a > 0, outputs["f"], 0), np.where(problem.b > 0, outputs["g"], 0)
    if (unregularised := solvable & (problem.eps == 0)).any():
        violation = (add_outer(f, g) - problem.cost).max(MATRIX_AXES, initial=0)
        violation = violation * problem.total_mass
        yield _check_problems("potentials", violation, bound.value, unregularised)
    else:
        # The bound is linear in an exponent's rounding error, so it covers only a small one.
        rounding = bounds.get_exponent_rounding(problem, reference, oracle.call.dtype)
        exponent = _compute_exponent(problem, f, g) - np.where(rounding > 1, rounding, 0)
        implied_plan = np.exp(exponent) * problem.allowed_pairs
        distance = _compute_plan_distance(
            implied_plan, outputs.get("plan", reference.plan), problem
        )
        limit = bound.optimality if "plan" in outputs else bound.plan
        yield _check_problems("potentials", distance, limit, solvable)
    if not oracle.sweeps and not oracle.converges_with_constant:
        dual = (problem.a * f).sum(-1) + (problem.b * g).sum(-1)
        yield _check_problems("duality gap", abs(dual - reference.objective), bound.value, solvable)


def check_solution(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    """Checks whichever floating-point outputs are present, on the solvable problems."""
    if "plan" in outputs:
        yield from _check_plan(outputs["plan"], oracle)
    for name in VALUE_NAMES:
        if name in outputs:
            error = abs(outputs[name] - oracle.expected[name])
            yield _check_problems(name, error, oracle.transport_bounds.value, oracle.solvable_mask)
    if "f" in outputs and "g" in outputs:
        yield from _check_potentials(outputs, oracle)


def check_convergence_flag(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    """`converged` may be true only for a valid problem whose residual is within `tol`."""
    if "converged" not in outputs:
        return
    has_converged = oracle.reference.status < Status.INVALID_COST
    if (plan := outputs.get("plan")) is not None:
        limit = oracle.tol + bounds.get_summation_bound(sum(plan.shape[-2:]), oracle.call.dtype)
        has_converged = has_converged & (oracle.compute_residual(plan) <= limit)
    yield from check_rule(
        "false converged",
        has_converged | ~outputs["converged"].astype(bool),
        f"converged is true, but the residual is above tol={oracle.tol:g}",
    )


def check_backend_contract(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    """What a backend guarantees beyond a correct solution. A port is not held to this."""
    yield from _check_status(outputs, oracle)
    yield from _check_stopping(outputs, oracle)
    yield from _check_potential_conventions(outputs, oracle)


def _check_status(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    status, expected = outputs["status"], oracle.reference.status
    invalid = expected >= Status.INVALID_COST
    float_outputs = [output for output in outputs.values() if output.dtype.kind == "f"]
    yield from check_rule(
        "invalid input",
        all(np.isnan(output[invalid]).all() for output in float_outputs),
        "an invalid problem's outputs are not all NaN",
    )
    is_expected = status == expected
    yield from check_rule("status", is_expected[invalid], "an invalid problem's status is wrong")
    is_possible = np.isin(status, [Status.CONVERGED, Status.NOT_CONVERGED]) | is_expected
    yield from check_rule(
        "status", is_possible | bool(oracle.sweeps), "a valid problem has an error status"
    )
    is_consistent = outputs["converged"] == (status == Status.CONVERGED)
    yield from check_rule("status", is_consistent, "status and converged disagree")


def _check_stopping(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    call, solvable = oracle.call, oracle.solvable_mask
    plan, converged, iterations = outputs["plan"], outputs["converged"], outputs["iterations"]
    rounding = bounds.get_summation_bound(sum(plan.shape[-2:]), call.dtype)
    measured, reported = transport.compute_residual(plan, oracle.problem), outputs["residual"]
    errors = compute_absolute_error(reported, measured) / np.maximum(1, measured)
    valid = oracle.reference.status < Status.INVALID_COST
    yield find_worst_entry("reported residual", errors[valid], rounding)
    if oracle.sweeps:
        is_decisive = ~(abs(reported - oracle.tol) <= rounding)
        is_consistent = converged == (reported <= oracle.tol)
        yield from check_rule(
            "converged", is_consistent[is_decisive], "converged does not equal residual ≤ tol"
        )
        yield from check_rule(
            "iterations",
            iterations[solvable] == oracle.sweeps,
            f"iterations does not equal sweeps={oracle.sweeps}",
        )
    else:
        yield from check_rule(
            "not converged", converged[solvable], "a solvable problem did not converge"
        )
        limit = call.traits.max_iterations or call.options.get("max_iter", np.inf)
        yield from check_rule("iterations", iterations <= limit, f"iterations exceeds {limit}")


def _check_potential_conventions(outputs: Arrays, oracle: Oracle) -> Iterator[Check]:
    problem, solvable = oracle.problem, oracle.solvable_mask
    plan, f, g = outputs["plan"], outputs["f"], outputs["g"]
    padding_potentials = np.concatenate(
        [f[solvable][problem.a[solvable] == 0], g[solvable][problem.b[solvable] == 0]]
    )
    yield from check_rule(
        "padding",
        np.isclose(padding_potentials, PADDING_POTENTIAL),
        "a zero weight's potential is not PADDING_POTENTIAL",
    )
    imbalance = abs((plan.sum(-1) * f).sum(-1) - (plan.sum(-2) * g).sum(-1))
    yield _check_problems("gauge", imbalance, oracle.transport_bounds.value, solvable)
