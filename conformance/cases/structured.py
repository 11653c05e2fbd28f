"""Problems whose structure makes a small residual, or an accurate solution, hard to reach."""

import numpy as np

from sinkspec.conformance.cases.case import Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import (
    SINGLE_PROBLEM,
    ArrayBuilder,
    override_arrays,
    set_entries,
)
from sinkspec.spec import costs
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []


def _get_gaussian(points: np.ndarray, mean: float, deviation: float) -> np.ndarray:
    histogram = np.exp(-0.5 * ((points - mean) / deviation) ** 2)
    return histogram / histogram.sum()


def _make_histogram_builder(
    x: np.ndarray, y: np.ndarray, *gaussians: tuple[float, float]
) -> ArrayBuilder:
    a, b = (_get_gaussian(z, *gaussian) for z, gaussian in zip((x, y), gaussians, strict=True))
    return lambda rng: {"cost": np.subtract.outer(x, y) ** 2, "a": a, "b": b}


def _build_softmax_weights(rng: Rng) -> Arrays:
    a, b = (np.exp(rng.uniform(-41, 0, size)) for size in (32, 24))
    return SINGLE_PROBLEM(rng) | {"a": a / a.sum(), "b": b / b.sum()}


def _make_near_permutation_builder(*shape: int) -> ArrayBuilder:
    return lambda rng: {"cost": 0.3 * rng.random(shape) + 1 - np.eye(shape[-1])}


def _build_raw_pixels(rng: Rng) -> Arrays:
    x, y = (rng.integers(0, 256, (n, 784)) * (rng.random((n, 784)) < 0.5) for n in (32, 24))
    return SINGLE_PROBLEM(rng) | {"cost": costs.sqeuclidean_cost(1.0 * x, 1.0 * y)}


def _build_finite_mask(rng: Rng) -> Arrays:
    arrays = SINGLE_PROBLEM(rng)
    arrays["cost"][rng.random((32, 24)) < 0.3] = 1e12
    return arrays


add_small_weight_case = declare_cases(
    CASES, "sinkhorn", pointwise=True, potentials=True, all_derivatives=True
)
add_small_weight_case(
    "gaussian-tails",
    "histograms whose tails fall to 1e-18",
    _make_histogram_builder(
        np.linspace(0, 1, 32), np.linspace(0, 1, 24), (0.2, 0.09), (0.6, 0.068)
    ),
    eps=0.01,
)
add_small_weight_case(
    "softmax-weights", "weights over 18 orders of magnitude", _build_softmax_weights, eps=0.1
)

add_matching_case = declare_cases(CASES, "sinkhorn", plan_only=True, all_derivatives=True)
add_matching_case(
    "near-permutation",
    "plans whose gradient comes from entries below tol",
    _make_near_permutation_builder(4, 6, 6),
    eps=0.09,
)
add_matching_case(
    "near-permutation-large",
    "a 40×40 plan near a permutation",
    _make_near_permutation_builder(40, 40),
    eps=0.075,
)

add_value_case = declare_cases(CASES, "sinkhorn", wrt=())
add_value_case(
    "shifted-histograms",
    "Gaussians ten bins apart, with costs up to 1e8·eps",
    _make_histogram_builder(np.arange(100.0), np.arange(100.0), (30, 10), (40, 10)),
    eps=1e-4,
)
add_value_case("raw-pixels", "squared distances of 1e11·eps", _build_raw_pixels, eps=1e-4)
add_value_case("finite-mask", "1e12 on a third of the pairs", _build_finite_mask, eps=1e-3)
add_value_case(
    "forbidden-column",
    "a column with no allowed pair, detected at once",
    override_arrays(SINGLE_PROBLEM, cost=set_entries(np.s_[:, 3], np.inf)),
    eps=0.1,
    max_iterations=9,
)
