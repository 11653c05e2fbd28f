"""Hypothesis tests that several families of operations share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from sinkspec.spec import bounds, rules
from sinkspec.spec.variants import MAX_ADDED_CONSTANT

# The thresholds in this package select only the explanation of a failure, never an outcome.
_MAX_MODEL_DISTANCE = 2e-3
_FACTOR_DESCRIPTIONS = {
    0.5: "is half the true one",
    2: "is twice the true one",
    -1: "has the wrong sign",
}
_NARROWER_DTYPES = {"float64": ("float32", "float16"), "float32": ("float16",)}
# Small enough for a linear effect, and large enough to measure it in float64.
TRIAL_CONSTANT = 1e-11
FLOAT32_ROUNDING = 10 * rules.MACHINE_EPSILON["float32"]
"""The largest relative error that a few operations in float32 explain."""


class Fault(NamedTuple):
    size: float
    """The relative error that this fault causes alone."""
    cause: str


def sort_causes(faults: Iterable[Fault]) -> list[str]:
    """The greatest first."""
    return [fault.cause for fault in sorted(faults, key=lambda fault: -fault.size)]


def compute_relative_error(actual: np.ndarray, model: np.ndarray) -> float:
    """The L1 distance divided by the L1 norm of `model`."""
    if actual.shape != np.shape(model):
        return np.inf
    return float(np.nan_to_num(abs(actual - model).sum() / np.abs(model).sum(), nan=np.inf))


def find_matching_models(
    actual: np.ndarray, expected: np.ndarray, models: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """The keys of the models that are near `actual`, and much nearer than `expected` is."""
    limit = min(_MAX_MODEL_DISTANCE, compute_relative_error(actual, expected) / 20)
    return (k for k, model in models.items() if compute_relative_error(actual, model) <= limit)


def describe_factor(label: str, factor: float) -> str:
    description = _FACTOR_DESCRIPTIONS.get(round(factor, 2), f"is {factor:.3g}× the true one")
    return f"{label} {description}"


def detect_constant_factor(label: str, actual: np.ndarray, expected: np.ndarray) -> Iterator[str]:
    """Scalars are skipped, since any scalar is a multiple of the expected one."""
    if actual.shape == expected.shape and actual.size > 1:
        factor = float(f"{(actual * expected).sum() / (expected**2).sum():.4g}")
        if abs(factor - 1) > 0.01:
            models = {describe_factor(label, factor): factor * expected}
            yield from find_matching_models(actual, expected, models)


def detect_lower_precision(relative_error: float, dtype: str) -> Iterator[str]:
    """Tests whether the error is of the order of a narrower dtype's machine epsilon."""
    epsilons = [rules.MACHINE_EPSILON[narrower] for narrower in _NARROWER_DTYPES.get(dtype, ())]
    if any(1e-3 < relative_error / epsilon < 50 for epsilon in epsilons):
        yield "the port computes in lower precision"


def round_significant(value: float, digit_count: int) -> float:
    return float(f"{value:.{digit_count - 1}e}")


def round_to_power_of_ten(value: float) -> float:
    return float(f"1e{round(np.log10(value))}")


def estimate_constant(error: np.ndarray, response: np.ndarray) -> float | None:
    """The constant that causes `error`, extrapolated from the `response` to `TRIAL_CONSTANT`."""
    estimate = TRIAL_CONSTANT * (error * response).sum() / (response**2).sum()
    return float(estimate) if 1e-30 < estimate < 2 * MAX_ADDED_CONSTANT else None


def detect_added_constants(
    actual: np.ndarray,
    expected: np.ndarray,
    models: Mapping[str, Callable[[float], np.ndarray]],
    dtype: str,
) -> Iterator[str]:
    """Fits a round constant to each model. A key says where the constant is added."""
    if actual.shape != expected.shape:
        return
    error = compute_relative_error(actual, expected)
    limit = min(error / 3, max(error / 100, 2 * bounds.get_machine_epsilon(dtype)))
    distances = {}
    for location, compute_model in models.items():
        if estimate := estimate_constant(
            actual - expected, compute_model(TRIAL_CONSTANT) - expected
        ):
            # Some constant fits any scalar, so only a power of ten is evidence there.
            is_scalar = actual.size == 1
            value = round_to_power_of_ten(estimate) if is_scalar else round_significant(estimate, 1)
            cause = f"the constant {value:g} is added {location}"
            distances[cause] = compute_relative_error(actual, compute_model(value))
    yield from (k for k in sorted(distances, key=distances.__getitem__) if distances[k] <= limit)
