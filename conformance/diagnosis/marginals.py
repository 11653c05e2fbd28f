"""Hypotheses about the weights that a port used, and the scale in which it returns the plan."""

from typing import NamedTuple

import numpy as np

from sinkspec.conformance.diagnosis.hypotheses import (
    Fault,
    compute_relative_error,
    describe_factor,
)
from sinkspec.spec.problem import Problem

# However early an iteration stops, the side that it updated last has the sums that it aimed for.
_MAX_LAST_SIDE_ERROR = 2e-3


class MarginalFit(NamedTuple):
    faults: list[Fault]
    plan: np.ndarray
    """In the scale of the weights."""
    a: np.ndarray
    b: np.ndarray


def fit_marginals(problem: Problem, plan: np.ndarray) -> MarginalFit | None:
    """The simplest explanation of a single plan's row and column sums, if one side fits exactly."""
    a, b, mass = problem.a, problem.b, problem.total_mass
    uniform_a, uniform_b = (np.full(weights.shape, mass / weights.size) for weights in (a, b))
    weight_models = {
        "": (a, b),
        "the weights are ignored": (uniform_a, uniform_b),
        "the weights a are ignored": (uniform_a, b),
        "the weights b are ignored": (a, uniform_b),
    }
    if a.shape == b.shape:
        weight_models["a and b are swapped"] = b, a
    best_fit, best_score = None, np.inf
    for weight_cause, (used_a, used_b) in weight_models.items():
        weight_error = compute_relative_error(np.outer(used_a, used_b), np.outer(a, b))
        for scale_cause, rescaled in _undo_scales(plan, used_a, used_b).items():
            sums = rescaled.sum(-1), rescaled.sum(-2)
            errors = list(map(compute_relative_error, sums, (used_a, used_b)))
            sizes = {
                weight_cause: weight_error,
                scale_cause: compute_relative_error(plan, rescaled),
            }
            faults = [Fault(size, cause) for cause, size in sizes.items() if cause]
            # Each further fault must explain most of the remaining error.
            score = (sum(errors) + _MAX_LAST_SIDE_ERROR) * 2 ** len(faults)
            if min(errors) <= _MAX_LAST_SIDE_ERROR and score < 0.99 * best_score:
                best_fit, best_score = MarginalFit(faults, rescaled, used_a, used_b), score
    return best_fit


def _undo_scales(plan: np.ndarray, a: np.ndarray, b: np.ndarray) -> dict[str, np.ndarray]:
    """The plan with the mass of `a`, by the cause of each possible other scale."""
    plans = {
        "": plan,
        "the weights are rescaled to mass 1": plan * a.sum(),
        "each row of the plan is scaled to sum to 1": plan * a[:, None],
        "each column of the plan is scaled to sum to 1": plan * b,
    }
    # A plan that loses a little mass is more likely to have a constant in its denominators.
    if 0.05 < abs((factor := plan.sum() / a.sum()) - 1) < np.inf:
        plans[describe_factor("the plan", factor)] = plan / factor
    return plans
