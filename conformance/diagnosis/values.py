"""Hypotheses about a wrong `transport_cost` or `objective`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from scipy.special import entr

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.port_variants import find_nearest_sweeps
from sinkspec.conformance.checks.transport import MATRIX_AXES
from sinkspec.conformance.diagnosis.added_constant import get_possible_targets
from sinkspec.conformance.diagnosis.hypotheses import (
    compute_relative_error,
    detect_added_constants,
    detect_constant_factor,
    detect_lower_precision,
    find_matching_models,
)
from sinkspec.spec import bounds, transport
from sinkspec.spec.problem import Problem
from sinkspec.spec.variants import CONSTANT_FORMS, MAX_ADDED_CONSTANT, AddedConstant

_MAX_MODELLED_SIZE, _MAX_MODELLED_SWEEPS = 5000, 300


def compute_value(problem: Problem, plan: np.ndarray, name: str) -> np.ndarray:
    cost = (plan * problem.finite_cost).sum(MATRIX_AXES)
    return cost if name == "transport_cost" else cost - problem.eps * entr(plan).sum(MATRIX_AXES)


def find_wrong_formulas(
    problem: Problem, plan: np.ndarray, name: str, actual: np.ndarray
) -> Iterator[str]:
    """Assumes that the value `name` was computed from `plan`."""
    cost, objective = (
        compute_value(problem, plan, each) for each in ("transport_cost", "objective")
    )
    expected = compute_value(problem, plan, name)
    kl_objective = objective + problem.eps * (entr(problem.a).sum(-1) + entr(problem.b).sum(-1))
    models = {
        "the value includes the KL term": kl_objective,
        "the value includes the entropy term": objective,
        "the value leaves out the entropy term": cost,
        "the entropy term has the wrong sign": 2 * cost - objective,
        "the entropy term is −Σ T·(log T − 1)": objective - problem.eps * problem.total_mass,
        "the value is the similarity, 1 − transport_cost": 1 - cost,
        "the value is a mean over the entries, not a sum": cost / np.prod(problem.cost.shape[-2:]),
        "the value is summed over the batch": np.asarray(expected.sum()),
        "the value is averaged over the batch": np.asarray(expected.sum() / expected.size),
    }
    if compute_relative_error(actual, expected) > 1e-3:
        yield from find_matching_models(actual, expected, models)


def find_causes(oracle: Oracle, name: str, actual: np.ndarray, has_plan: bool) -> Iterator[str]:
    """With `has_plan`, the port returned a correct plan too."""
    problem, plan, expected = oracle.problem, oracle.reference.plan, oracle.expected[name]
    dtype = oracle.call.dtype
    if np.isnan(actual).any():
        yield "the value is NaN, as from 0·inf or log 0"
    yield from find_wrong_formulas(problem, plan, name, actual)
    yield from detect_constant_factor("the value", actual, expected)

    def compute_guarded_objective(constant: float) -> np.ndarray:
        return oracle.reference.transport_cost + problem.eps * (plan * np.log(plan + constant)).sum(
            MATRIX_AXES
        )

    if name == "objective":
        models = {"inside the logarithm of the entropy term": compute_guarded_objective}
        yield from detect_added_constants(actual, expected, models, dtype)
    if not has_plan and plan.size <= _MAX_MODELLED_SIZE and not oracle.has_unsolvable_problem:
        yield from detect_added_constants(
            actual, expected, _build_constant_models(oracle, name), dtype
        )
    # Without a plan, a small error may as well come from the iteration.
    if has_plan or _has_narrower_values(actual, dtype):
        yield from detect_lower_precision(compute_relative_error(actual, expected), dtype)


def _has_narrower_values(array: np.ndarray, dtype: str) -> bool:
    significant_bits = 24 if dtype == "float64" else 11
    return bool((np.ldexp(np.frexp(array)[0], significant_bits) % 1 == 0).all())


def _build_constant_models(oracle: Oracle, name: str) -> dict[str, Callable[[float], np.ndarray]]:
    """One value cannot tell the updates apart, so each model adds the constant in both."""
    problem, plain = oracle.problem, replace(oracle.variant, added_constant=None, sweep_counts=None)
    sweep_count = oracle.sweeps
    if not sweep_count:
        tol = bounds.get_default_tol("float64")
        counts = find_nearest_sweeps(
            problem, plain, {}, tol, 0, _MAX_MODELLED_SWEEPS
        ).variant.sweep_counts
        sweep_count = int(np.max(np.asarray(counts)))
    unperturbed = getattr(transport.solve_problem(problem, sweep_count, variant=plain), name)

    def compute_model(constant: AddedConstant, value: float) -> np.ndarray:
        variant = replace(
            plain, added_constant=replace(constant, value=min(value, MAX_ADDED_CONSTANT))
        )
        perturbed = getattr(transport.solve_problem(problem, sweep_count, variant=variant), name)
        return oracle.expected[name] + (perturbed - unperturbed)

    constants = [
        AddedConstant(MAX_ADDED_CONSTANT, form, "both", targets)
        for form, targets in product(CONSTANT_FORMS, get_possible_targets(problem))
    ]
    return {
        constant.describe_location(): partial(compute_model, constant) for constant in constants
    }
