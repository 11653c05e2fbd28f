"""Fits the constant that a Sinkhorn iteration adds to its denominators or weights.

After its last update, a plan has that side's sums exactly, however early it stopped. Their error is
therefore the constant's own effect, and gives an estimate. Running the iteration with the estimate
then verifies it, and shows whether the other update adds the constant too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.port_variants import find_nearest_sweeps
from sinkspec.conformance.diagnosis.hypotheses import (
    FLOAT32_ROUNDING,
    TRIAL_CONSTANT,
    compute_relative_error,
    estimate_constant,
    round_significant,
    round_to_power_of_ten,
)
from sinkspec.conformance.diagnosis.single_problem import is_degenerate, select_worst_problem
from sinkspec.spec import bounds, sweeps, transport
from sinkspec.spec.arrays import divide_or_zero
from sinkspec.spec.problem import Problem
from sinkspec.spec.variants import (
    CONSTANT_FORMS,
    CONSTANT_TARGETS,
    MAX_ADDED_CONSTANT,
    AddedConstant,
    ConstantTargets,
    ConstantUpdates,
    SweepVariant,
)

MAX_MODELLED_SWEEPS = 5000
_MAX_TRIAL_SWEEPS = 200
_MAX_DRIFTING_EFFECT = 1e-3
_SIDE_UPDATES: tuple[ConstantUpdates, ...] = ("rows", "columns")
# Each misfit is the part of the error that a model leaves unexplained.
_EXACT_MISFIT, _MAX_VERIFIED_MISFIT, _MAX_ESTIMATE_MISFIT = 0.01, 0.1, 0.5


class ConstantFit(NamedTuple):
    variant: SweepVariant
    constant: AddedConstant
    effect: float
    """The plan's relative distance from that of the iteration without the constant."""
    misfit: float

    @property
    def is_verified(self) -> bool:
        """Otherwise the constant explains only the sums of the side that was updated last."""
        return self.misfit <= _MAX_VERIFIED_MISFIT


class _Estimate(NamedTuple):
    variant: SweepVariant
    constant: AddedConstant
    """Added to one side, with the value `TRIAL_CONSTANT`."""
    value: float
    effect: float
    misfit: float


def fit_added_constant(
    observations: Iterable[tuple[OperationCall, np.ndarray]],
) -> AddedConstant | None:
    """The most plausible constant that explains the plan of each of these calls, if any does.

    A call's `sweeps` is None for a port that stops by itself. With uniform weights, it takes
    problems of two sizes to tell a constant from another one with different `targets`.
    """
    fit_counts: Counter[AddedConstant] = Counter()
    observations = list(observations)
    with np.errstate(all="ignore"):
        for call, plan in observations:
            oracle = Oracle(call)
            if plan.shape == oracle.problem.cost.shape and np.isfinite(plan).all():
                fits = find_constant_fits(*select_worst_problem(oracle, plan))
                fit_counts.update(fit.constant for fit in fits if fit.is_verified)
    # Rounding errors fit some constant too, but not the same one each time.
    return next((each for each, count in fit_counts.items() if count == len(observations)), None)


def find_constant_fits(oracle: Oracle, plan: np.ndarray) -> list[ConstantFit]:
    """The constants that fit the plan of a single problem, with the most plausible first."""
    if is_degenerate(oracle.problem):
        return []
    fits: dict[AddedConstant, ConstantFit] = {}
    estimates = sorted(_estimate_constants(oracle, plan), key=lambda each: each.misfit)
    for estimate in estimates:
        is_explained = any(fit.misfit <= _EXACT_MISFIT for fit in fits.values())
        if is_explained and estimate.misfit > _EXACT_MISFIT:
            break
        if fit := _verify_estimate(oracle, plan, estimate):
            fits.setdefault(fit.constant, fit)

    def get_rank(fit: ConstantFit) -> tuple[float, ...]:
        value, misfit = fit.constant.value, max(fit.misfit, _EXACT_MISFIT)
        is_common = value == round_to_power_of_ten(value), fit.constant.updates == "both"
        return (
            not fit.is_verified,
            misfit > _EXACT_MISFIT,
            not is_common[0],
            misfit,
            not is_common[1],
        )

    return sorted(fits.values(), key=get_rank)


def _has_uniform_weights(problem: Problem) -> bool:
    return not (np.ptp(problem.a, -1).any() or np.ptp(problem.b, -1).any())


def get_possible_targets(problem: Problem) -> tuple[ConstantTargets, ...]:
    return CONSTANT_TARGETS if _has_uniform_weights(problem) else ("weights",)


def _estimate_constants(oracle: Oracle, plan: np.ndarray) -> Iterator[_Estimate]:
    problem = oracle.problem
    rounding = bounds.get_summation_bound(sum(plan.shape), oracle.call.dtype)
    is_exact = [
        compute_relative_error(plan.sum(-1 - side), weights) <= rounding
        for side, weights in enumerate((problem.a, problem.b))
    ]
    for column_first in [oracle.variant.column_first] if oracle.sweeps else [False, True]:
        variant = replace(
            oracle.variant, column_first=column_first, added_constant=None, sweep_counts=None
        )
        first_side, last_side = 1 - variant.last_side, variant.last_side
        if is_exact[first_side] and (is_exact[last_side] or not oracle.sweeps):
            continue
        side = first_side if is_exact[last_side] else last_side
        # A constant in the first update alone looks like an early stop until the sweeps converge.
        tol = np.inf if side == last_side else rounding
        sweep_count = oracle.sweeps or _find_sweep_count(problem, variant, plan, tol, rounding)
        unperturbed = sweeps.run_sweeps(problem, sweep_count, variant)[0]
        effect = compute_relative_error(plan, unperturbed)
        is_converged = transport.compute_residual(unperturbed, problem) <= _EXACT_MISFIT * effect
        if not (side == last_side or oracle.sweeps or is_converged):
            continue
        error = (plan - unperturbed).sum(-1 - side)
        if side == last_side and not oracle.sweeps:
            yield from _estimate_from_both_sides(problem, plan, variant, effect)
        for form, targets in product(CONSTANT_FORMS, get_possible_targets(problem)):
            constant = AddedConstant(TRIAL_CONSTANT, form, _SIDE_UPDATES[side], targets)
            trial = sweeps.run_sweeps(
                problem, sweep_count, replace(variant, added_constant=constant)
            )
            response = (trial[0] - unperturbed).sum(-1 - side)
            if value := estimate_constant(error, response):
                misfit = compute_relative_error(value / TRIAL_CONSTANT * response, error)
                if misfit <= _MAX_ESTIMATE_MISFIT:
                    yield _Estimate(variant, constant, value, effect, misfit)


def _estimate_from_both_sides(
    problem: Problem, plan: np.ndarray, variant: SweepVariant, effect: float
) -> Iterator[_Estimate]:
    """For the scaling form in both updates, after a drift of u against v that no trial predicts.

    The columns lack c·v, and the converged rows satisfy a = λ·T·1 + c·u, where u = T·1 / (K v).
    """
    kernel, a, b = np.exp(problem.log_kernel) * problem.allowed_pairs, problem.a, problem.b
    if variant.column_first:
        kernel, plan, a, b = kernel.T, plan.T, b, a
    row_sums = plan.sum(-1)
    u_per_constant = divide_or_zero(row_sums, kernel @ (b - plan.sum(-2)))
    # Subtracting the components along the row sums eliminates λ.
    error, response = (x - row_sums * x.sum() / row_sums.sum() for x in (a, u_per_constant))
    squared = (error @ response) / (response @ response)
    misfit = compute_relative_error(squared * response, error)
    if 0 < squared < MAX_ADDED_CONSTANT**2 and misfit <= _MAX_ESTIMATE_MISFIT:
        constant = AddedConstant(TRIAL_CONSTANT, updates=_SIDE_UPDATES[variant.last_side])
        yield _Estimate(variant, constant, squared**0.5, effect, misfit)


def _find_sweep_count(
    problem: Problem, variant: SweepVariant, plan: np.ndarray, tol: float, accuracy: float
) -> int:
    search = find_nearest_sweeps(problem, variant, {"plan": plan}, tol, accuracy, _MAX_TRIAL_SWEEPS)
    return int(np.asarray(search.variant.sweep_counts))


def _verify_estimate(oracle: Oracle, plan: np.ndarray, estimate: _Estimate) -> ConstantFit | None:
    """Tries the round values near the estimate, in both updates and in the estimate's own."""
    problem, effect, fits = oracle.problem, estimate.effect, []
    is_in_last_update = estimate.constant.is_added_to(estimate.variant.last_side)
    one_digit = round_significant(estimate.value, 1)
    values = [
        round_to_power_of_ten(estimate.value),
        one_digit,
        round_significant(estimate.value, 3),
    ]
    # Some constant fits any rounding error of uniform weights.
    if effect < FLOAT32_ROUNDING and _has_uniform_weights(problem):
        values, one_digit = values[:1], values[0]
    choices: list[ConstantUpdates] = [estimate.constant.updates]
    for value, updates in product(dict.fromkeys(values), ["both"] * is_in_last_update + choices):
        # In one update, a longer drift of the scalings has the same effect as a larger constant.
        has_drift = not oracle.sweeps and estimate.constant.form == "scaling" and updates != "both"
        if value > MAX_ADDED_CONSTANT or (has_drift and effect > _MAX_DRIFTING_EFFECT):
            continue
        constant = replace(estimate.constant, value=value, updates=updates)
        variant = replace(estimate.variant, added_constant=constant)
        if oracle.sweeps:
            model = sweeps.run_sweeps(problem, oracle.sweeps, variant)[0]
        else:
            accuracy = _EXACT_MISFIT * effect / 2
            tol = np.inf if is_in_last_update else accuracy  # or an early stop would fit too
            model = find_nearest_sweeps(
                problem, variant, {"plan": plan}, tol, accuracy, MAX_MODELLED_SWEEPS
            ).plan
        misfit = compute_relative_error(plan, model) / effect
        fits.append(ConstantFit(variant, constant, effect, misfit))
        if misfit <= _EXACT_MISFIT:
            break
    if verified := [fit for fit in fits if fit.is_verified]:
        # Further digits always fit a little better, so they must fit much better.
        best_misfit = min(fit.misfit for fit in verified)
        return next(fit for fit in verified if fit.misfit <= 3 * best_misfit)
    # The port's iteration is not the modelled one: it may normalise its kernel first, for example.
    is_clear = max(estimate.misfit, abs(estimate.value / one_digit - 1)) <= _EXACT_MISFIT
    if is_in_last_update and is_clear and one_digit <= MAX_ADDED_CONSTANT:
        constant = replace(estimate.constant, value=one_digit)
        return ConstantFit(
            replace(estimate.variant, added_constant=constant), constant, effect, 1.0
        )
    return None
