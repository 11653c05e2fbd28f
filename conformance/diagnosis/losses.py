"""Hypotheses about a wrong loss: its distance, its formula and its reduction."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product

import numpy as np
from scipy.special import expit

from sinkspec.conformance.checks.families import Family
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis.costs import build_constant_models
from sinkspec.conformance.diagnosis.hypotheses import (
    Fault,
    compute_relative_error,
    detect_added_constants,
    detect_lower_precision,
    find_matching_models,
    sort_causes,
)
from sinkspec.spec import bounds, loss, rules
from sinkspec.spec.arrays import to_float64

ArrayFunction = Callable[[np.ndarray], np.ndarray]
# There are hundreds of combinations, so one of them would be near any scalar.
_MAX_COMBINATION_DISTANCE = 1e-5


def _compute_hinge_loss(margin: float, difference: np.ndarray) -> np.ndarray:
    return np.maximum(difference + margin, 0)


# In each of these tables, the key "" is the correct choice.
_FORMULAS: dict[str, ArrayFunction] = {
    "": lambda z: np.logaddexp(0, z),
    "similar and dissimilar samples are swapped": lambda z: np.logaddexp(0, -z),
    "the loss has the wrong sign": lambda z: -np.logaddexp(0, z),
    "the logarithm is missing": expit,
    "the loss is the squared ratio, not its logarithm": lambda z: 2 * expit(z) ** 2,
    "softplus is linear above a threshold": lambda z: np.where(z > 15, z, np.logaddexp(0, z)),
    "the logarithm has base 2": lambda z: np.logaddexp(0, z) / np.log(2),
    **{
        f"the loss is a hinge loss, with margin {margin}": partial(_compute_hinge_loss, margin)
        for margin in (1, 0.05, 0.1, 0.2, 0.3, 0.5, 2, 5)
    },
}
_REDUCTIONS: dict[str, ArrayFunction] = {
    "batchmean": lambda losses: losses.sum() / len(np.atleast_1d(losses)),
    "mean": lambda losses: losses.sum() / losses.size,
    "sum": np.sum,
    "none": np.asarray,
}
_REDUCTION_CAUSES = {
    "batchmean": "the sum is divided by the batch size",
    "mean": "the sum is divided by the element count",
    "sum": "the sum is not divided by the batch size",
    "none": "the losses are not reduced",
}


def _get_option(oracle: Oracle, name: str) -> str:
    return oracle.call.options.get(name, oracle.call.signature.options[name])


def _build_reductions(oracle: Oracle) -> dict[str, ArrayFunction]:
    declared = _get_option(oracle, "reduction")
    others = {_REDUCTION_CAUSES[k]: reduce for k, reduce in _REDUCTIONS.items() if k != declared}
    return {"": _REDUCTIONS[declared], **others}


def _compute_distances(oracle: Oracle) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    arrays = [to_float64(oracle.call.arrays[name]) for name in oracle.call.signature.required_names]
    if oracle.family is Family.ELEMENTWISE_LOSS:
        x, y = arrays
        distances = {"": (x, y.reshape(x.shape))}
        if x.ndim == 1 and y.shape == (*x.shape, 1):
            distances["x and y broadcast against each other"] = x, y
        return distances
    anchor, positive, negative = arrays
    declared = _get_option(oracle, "distance")
    names = {"": declared} | {f"the distance is {k}": k for k in rules.DISTANCES if k != declared}
    return {
        cause: loss.compute_triplet_distances(anchor, positive, negative, name)
        for cause, name in names.items()
    }


def find_causes(oracle: Oracle, actual: np.ndarray) -> list[str]:
    expected = oracle.expected[oracle.call.primary_output_name]
    distances, reductions = _compute_distances(oracle), _build_reductions(oracle)
    x, y = distances[""]
    if not np.isfinite(actual).all():
        overflow = "exp overflows or underflows, as in the literal formula"
        return [overflow if x.size else "an empty batch is divided by 0"]

    def compute_model(distance: str = "", formula: str = "", reduction: str = "") -> np.ndarray:
        difference = np.subtract(*distances[distance])
        return np.asarray(reductions[reduction](_FORMULAS[formula](difference)))

    tables = {"distance": [*distances], "formula": [*_FORMULAS], "reduction": [*reductions]}
    models = {k: compute_model(**{part: k}) for part, table in tables.items() for k in table if k}
    # An exact combination is better evidence than a single fault that fits roughly.
    for causes in sorted(product(*tables.values()), key=lambda causes: -causes.count("")):
        limit = min(_MAX_COMBINATION_DISTANCE, compute_relative_error(actual, expected) / 100)
        if compute_relative_error(actual, compute_model(*causes)) <= limit:
            sizes = {k: compute_relative_error(models[k], expected) for k in causes if k}
            return sort_causes(Fault(size, cause) for cause, size in sizes.items())

    def test_other_hypotheses() -> Iterator[str]:
        dtype = oracle.call.dtype
        yield from find_matching_models(actual, expected, models)
        yield from detect_added_constants(
            actual, expected, _build_constant_models(oracle, x, y), dtype
        )
        if actual.shape == expected.shape:
            if (abs(actual - expected) < bounds.get_summation_bound(x.size, dtype)).all():
                yield "small losses are lost to rounding, as in the literal formula"
            yield from detect_lower_precision(compute_relative_error(actual, expected), dtype)

    return list(islice(test_other_hypotheses(), 1))


def _build_constant_models(
    oracle: Oracle, x: np.ndarray, y: np.ndarray
) -> dict[str, Callable[[float], np.ndarray]]:
    reduce, losses = _build_reductions(oracle)[""], np.logaddexp(0, x - y)
    inverse_denominator = np.exp(-np.logaddexp(-x, -y))
    models: dict[str, Callable[[float], np.ndarray]] = {
        "to the denominator": lambda c: reduce(losses + np.log1p(c * inverse_denominator)),
        "inside the logarithm": lambda c: reduce(-np.logaddexp(-losses, np.log(c))),
    }
    if oracle.family is Family.EMBEDDING_LOSS:
        cost_op = f"{_get_option(oracle, 'distance')}_cost"
        anchor, *others = (
            to_float64(oracle.call.arrays[name])[..., None, :]
            for name in oracle.call.signature.required_names
        )
        positive, negative = (build_constant_models(cost_op, anchor, other) for other in others)

        def compute_loss(location: str, constant: float) -> np.ndarray:
            difference = positive[location](constant) - negative[location](constant)
            return reduce(np.logaddexp(0, difference[..., 0, 0]))

        models |= {location: partial(compute_loss, location) for location in positive}
    return models
