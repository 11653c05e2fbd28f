"""Hypotheses about a wrong pairwise cost."""

from collections.abc import Callable, Iterator

import numpy as np

from sinkspec.conformance.checks.families import get_cost_degree
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis.hypotheses import (
    compute_relative_error,
    detect_added_constants,
    detect_constant_factor,
    detect_lower_precision,
    find_matching_models,
)
from sinkspec.spec import bounds, costs
from sinkspec.spec.arrays import add_outer, to_float64
from sinkspec.spec.operations import OPERATIONS


def build_constant_models(
    cost_op: str, f: np.ndarray, g: np.ndarray
) -> dict[str, Callable[[float], np.ndarray]]:
    """The cost as a function of a constant that guards a division or a root, by its location."""
    if cost_op == "cosine_cost":
        f_norms, g_norms, products = costs.compute_norms(f), costs.compute_norms(g).mT, f @ g.mT
        return {
            "to each norm": lambda c: 1 - products / ((f_norms + c) * (g_norms + c)),
            "to the product of the norms": lambda c: 1 - products / (f_norms * g_norms + c),
            "to each squared norm": lambda c: (
                1 - products / np.sqrt((f_norms**2 + c) * (g_norms**2 + c))
            ),
        }
    compute_cost = OPERATIONS[cost_op].reference
    models = {"to each coordinate of the differences": lambda c: compute_cost(f + c, g)}
    if cost_op == "euclidean_cost":
        models["under the square root"] = lambda c: np.sqrt(costs.sqeuclidean_cost(f, g) + c)
    return models


def find_causes(oracle: Oracle, actual: np.ndarray) -> Iterator[str]:
    call, expected = oracle.call, oracle.expected[oracle.call.primary_output_name]
    f, g = (to_float64(call.arrays[name]) for name in call.signature.required_names)
    models = {
        "the cost is transposed": expected.mT,
        "the distance is squared": costs.sqeuclidean_cost(f, g),
        "the distance is not squared": costs.euclidean_cost(f, g),
        "the cost is the similarity, not 1 − similarity": 1 - expected,
        "the features are not normalised": 1 - f @ g.mT,
    }
    yield from find_matching_models(actual, expected, models)
    yield from detect_constant_factor("the cost", actual, expected)
    if actual.shape != expected.shape:
        return
    yield from detect_added_constants(
        actual, expected, build_constant_models(call.op, f, g), call.dtype
    )
    norms = [costs.compute_norms(points)[..., 0] for points in (f, g)]
    if degree := get_cost_degree(call.op):
        squared_error = abs(np.nan_to_num(actual) ** (2 / degree) - expected ** (2 / degree))
        rounding = bounds.get_summation_bound(oracle.feature_count, call.dtype)
        if (squared_error <= rounding * add_outer(*norms) ** 2).all():
            yield "‖f‖² + ‖g‖² − 2⟨f, g⟩ cancels for points that are close together"
    else:
        all_norms = np.concatenate([each.ravel() for each in norms])
        if (all_norms == 0).any() and not np.isfinite(actual).all():
            yield "a zero vector is divided by its length"
        if (abs(np.log10(all_norms[all_norms > 0])) > 15).any():
            yield "very large or very small norms overflow, underflow or are clamped"
    yield from detect_lower_precision(compute_relative_error(actual, expected), call.dtype)
