"""Builders of transport problems, which cases combine."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases.case import Rng
from sinkspec.spec import costs
from sinkspec.spec.operations import Arrays

ArrayBuilder = Callable[[Rng], Arrays]


def draw_weights(rng: Rng, *shape: int) -> np.ndarray:
    """Non-uniform weights, with mass 1 along the last axis."""
    return rng.dirichlet(np.full(shape[-1], 4.0), shape[:-1])


def make_cosine_builder(*shape: int) -> ArrayBuilder:
    """Cosine costs `(..., M, N)` between random directions, with non-uniform weights."""
    *batch, row_count, column_count = shape

    def build_arrays(rng: Rng) -> Arrays:
        f, g = (rng.normal(size=(*batch, size, 16)) for size in (row_count, column_count))
        a, b = (draw_weights(rng, *batch, size) for size in (row_count, column_count))
        return {"cost": costs.cosine_cost(f, g), "a": a, "b": b}

    return build_arrays


# Most cases share these two shapes, so that a compiler sees few signatures.
SINGLE_PROBLEM = make_cosine_builder(32, 24)
PROBLEM_BATCH = make_cosine_builder(4, 12, 5)


def override_arrays(build_arrays: ArrayBuilder, **overrides: Any) -> ArrayBuilder:
    """Replaces each named array by a function of it or by a value. None removes the array."""

    def build_overridden(rng: Rng) -> Arrays:
        arrays = build_arrays(rng)
        for name, override in overrides.items():
            arrays[name] = override(arrays[name]) if callable(override) else override
        return {name: array for name, array in arrays.items() if array is not None}

    return build_overridden


def set_entries(index: Any, value: Any) -> Callable[[np.ndarray], np.ndarray]:
    def modify_array(array: np.ndarray) -> np.ndarray:
        array[index] = value
        return array

    return modify_array


def zero_weights(index: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Sets weights to zero, and restores the mass of 1."""

    def modify_array(array: np.ndarray) -> np.ndarray:
        array[..., index] = 0
        return array / array.sum(-1, keepdims=True)

    return modify_array


def make_uniform(array: np.ndarray) -> np.ndarray:
    return np.full(array.shape, 1 / array.shape[-1])


def make_padded_builder(cost: float) -> ArrayBuilder:
    """Zero weights on five rows and three columns, whose entries of the cost matrix are `cost`."""
    padded_rows = override_arrays(
        SINGLE_PROBLEM, cost=set_entries(np.s_[-5:], cost), a=zero_weights(np.s_[-5:])
    )
    return override_arrays(
        padded_rows, cost=set_entries(np.s_[:, :3], cost), b=zero_weights(np.s_[:3])
    )


def build_forbidden_pairs(rng: Rng) -> Arrays:
    arrays = SINGLE_PROBLEM(rng)
    arrays["cost"][rng.random((32, 24)) < 0.3] = np.inf
    return arrays


def make_block_builder(cross_block_cost: float) -> ArrayBuilder:
    """Four blocks, in each of which the row mass equals the column mass."""
    is_within_block = np.kron(np.eye(4), np.ones((8, 6))) > 0
    return override_arrays(
        SINGLE_PROBLEM,
        cost=lambda c: np.where(is_within_block, c, cross_block_cost),
        a=make_uniform,
        b=make_uniform,
    )


def build_distant_masses(rng: Rng) -> Arrays:
    """Weights that force mass across costs of about 55 times eps = 0.1."""
    x, y = np.linspace(0, 1, 12), np.linspace(0, 1, 5)
    a, b = draw_weights(rng, 12) * np.exp(-6 * x), draw_weights(rng, 5) * np.exp(6 * y)
    return {"cost": 5.5 * np.subtract.outer(x, y) ** 2, "a": a / a.sum(), "b": b / b.sum()}


def build_one_hard_problem(rng: Rng) -> Arrays:
    arrays = make_cosine_builder(256, 12, 5)(rng)
    arrays["cost"] *= np.where(np.arange(256) == 0, 2.5, 0.01)[:, None, None]
    return arrays


def build_prompt_costs(rng: Rng) -> Arrays:
    cost = costs.cosine_cost(
        samples.draw_images(4, 49, rng)[:, None], samples.draw_prompts(5, 4, rng)
    )
    return {"cost": cost.reshape(20, 49, 4)}


def build_image_pair_costs(rng: Rng) -> Arrays:
    features = samples.patch_features()
    return {"cost": costs.cosine_cost(features[[0, 4]], features[[1, 8]])}


def make_colour_builder(count: int) -> ArrayBuilder:
    return lambda rng: {"cost": costs.sqeuclidean_cost(*samples.load_colours(count))}


def build_digit_histograms(rng: Rng) -> Arrays:
    """Digits as histograms over the pixels, about half of which are empty."""
    pixels = np.indices((8, 8)).reshape(2, 64).T / 7
    a, b = samples.digits()[0][:6].reshape(2, 3, 64)
    cost = costs.sqeuclidean_cost(pixels, pixels)
    return {"cost": cost, "a": a / a.sum(-1, keepdims=True), "b": b / b.sum(-1, keepdims=True)}
