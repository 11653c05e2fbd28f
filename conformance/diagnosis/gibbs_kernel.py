"""Hypotheses about the Gibbs kernel of which a plan is a scaling.

Whatever the plan's marginals, log T − log K is a row term plus a column term only for the kernel K
that the solver used.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis.costs import build_constant_models
from sinkspec.conformance.diagnosis.hypotheses import (
    TRIAL_CONSTANT,
    estimate_constant,
    round_significant,
)
from sinkspec.spec import bounds, newton
from sinkspec.spec.arrays import add_outer, log_or_zero

_MAX_LOG_PLAN_ERROR = 1e-3
_MIN_LOG_PLAN_ERROR = 1e-11  # thousands of rescalings of a matrix accumulate their rounding
_MAX_SAMPLED_POINTS = 64
# Commonly chosen lower limits: powers of ten, integer exponents, and the dtypes' own limits.
_LOG_FLOORS = [
    *(-np.log(10) * np.arange(1, 46)),
    *range(-1, -101, -1),
    *(
        np.log(float(limit))
        for dtype in (np.float32, np.float64)
        for limit in (np.finfo(dtype).eps, np.finfo(dtype).tiny)
    ),
]


class KernelFit(NamedTuple):
    is_identified: bool
    """Whether the plan is a scaling of the true kernel, or of the one that `cause` describes."""
    cause: str = ""
    cost: np.ndarray | None = None
    """The cost that has that kernel at the true eps."""


def fit_kernel(
    oracle: Oracle, plan: np.ndarray, cost_op: str, features: Sequence[np.ndarray]
) -> KernelFit:
    """Examines a single problem. If there are `features`, `cost_op` computes its cost from them."""
    problem = oracle.problem
    is_finite, eps = np.isfinite(problem.given_cost), float(problem.eps)
    cost = np.where(is_finite, problem.given_cost, 0)
    # Smaller entries may have lost their precision.
    is_usable = problem.allowed_pairs & (plan > 1e-30)
    # A submatrix of a scaling is a scaling, so the points with the largest weights suffice.
    sample = np.ix_(*(np.argsort(-w)[:_MAX_SAMPLED_POINTS] for w in (problem.a, problem.b)))
    mask = is_usable[sample].astype(float)

    def remove_additive_terms(matrix: np.ndarray) -> np.ndarray:
        """The remainder after subtracting the best row term and column term."""
        matrix = matrix[sample]
        for _ in range(2):  # the second fit removes the bias of the first one's ridge
            matrix = np.where(mask, matrix, 0)
            terms = newton.match_marginals(mask, matrix.sum(-1), matrix.sum(-2))
            matrix = mask * (matrix - add_outer(*terms))
        return matrix

    actual = remove_additive_terms(log_or_zero(plan))
    expected = remove_additive_terms(-cost / eps)
    error, magnitude = abs(actual - expected).max(), 10 + abs(problem.log_kernel).max()
    rounding = 20 * bounds.get_machine_epsilon(oracle.call.dtype) * magnitude
    if error <= max(rounding, _MIN_LOG_PLAN_ERROR):
        return KernelFit(is_identified=True)
    if abs(actual).max() < error / 1000:  # any large enough eps or floor would fit
        return KernelFit(is_identified=False)

    def generate_models() -> Iterator[tuple[str, np.ndarray]]:
        """Each cause, with the cost that it amounts to."""
        yield "the cost's sign is flipped", -cost
        yield "eps multiplies the cost instead of dividing it", cost * eps**2
        yield "the cost is divided by its maximum", cost / cost.max()
        yield "the cost is squared", cost**2
        yield "the cost is under a square root", np.sqrt(cost)
        if features:
            if cost_op == "cosine_cost":
                yield "the features are not normalised", 1 - features[0] @ features[1].T
            for location, compute_cost in build_constant_models(cost_op, *features).items():
                response = remove_additive_terms((cost - compute_cost(TRIAL_CONSTANT)) / eps)
                if estimate := estimate_constant(actual - expected, response):
                    value = round_significant(estimate, 1)
                    yield f"the constant {value:g} is added {location}", compute_cost(value)
        eps_factor = (expected**2).sum() / (expected * actual).sum()
        if abs(eps_factor - 1) > 5e-3 and 1e-6 < abs(eps_factor) < 1e6:
            yield f"eps is {eps_factor:.3g}× the one given", cost / eps_factor
        elif 1 < eps_factor < 2:
            value = round_significant((eps_factor - 1) * eps, 1)
            yield f"the constant {value:g} is added to eps", cost * eps / (eps + value)
        for floor in _LOG_FLOORS:
            clamped = f"the kernel exp(−C/eps) is clamped from below, at about {np.exp(floor):.0e}"
            yield clamped, -eps * np.maximum(-cost / eps, floor)
            added = f"the constant {np.exp(floor):.3g} is added to the kernel exp(−C/eps)"
            yield added, -eps * np.logaddexp(-cost / eps, floor)

    limit = min(_MAX_LOG_PLAN_ERROR, error / 100)
    for cause, model_cost in generate_models():
        # A model that changes the cost by less than the error cannot explain it.
        is_sufficient = 10 * abs(mask * (model_cost - cost)[sample]).max() / eps > error
        if is_sufficient and abs(actual - remove_additive_terms(-model_cost / eps)).max() < limit:
            return KernelFit(True, cause, np.where(is_finite, model_cost, problem.given_cost))
    return KernelFit(is_identified=False)
