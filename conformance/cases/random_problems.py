"""The seeded transport problems of `sinkspec fuzz`."""

import numpy as np

from sinkspec.conformance.cases.case import FLOAT_DTYPES, OperationCall, Rng
from sinkspec.spec import costs
from sinkspec.spec.operations import Arrays

CostShape = tuple[int, int]


def _draw_unstructured(rng: Rng, sizes: CostShape) -> Arrays:
    """Costs in [0, 3]; a third have sparse weights, and a quarter have forbidden pairs."""
    if (kind := rng.integers(4)) == 0:
        cost = rng.random(sizes)
    elif kind == 1:
        cost = rng.integers(0, 4, sizes) / 3  # full of ties
    else:
        dimension = rng.choice([1, 2, 3] if kind == 2 else [3, 16])
        f, g = (rng.uniform(-0.5, 0.5, (size, dimension)) for size in sizes)
        cost = (costs.sqeuclidean_cost if kind == 2 else costs.cosine_cost)(f, g)
    if rng.random() < 0.25:
        cost[rng.random(sizes) < rng.uniform(0, 0.7)] = np.inf
    concentration, sparsity = rng.choice([0.3, 3, np.inf]), rng.random() * (rng.random() < 1 / 3)

    def draw_weights(size: int) -> np.ndarray:
        raw = rng.gamma(concentration, size=size) if concentration < np.inf else np.ones(size)
        raw[(rng.random(size) < sparsity) & (np.arange(size) != raw.argmax())] = 0
        return raw

    return {"cost": cost, "a": draw_weights(sizes[0]), "b": draw_weights(sizes[1])}


def _draw_distances(rng: Rng, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (costs.sqeuclidean_cost if rng.random() < 0.7 else costs.euclidean_cost)(x, y)


def _draw_softmax_weights(rng: Rng, sizes: CostShape) -> Arrays:
    """Uniform, or spread over up to about 40 orders of magnitude."""
    deviation = rng.choice([0, 0, 1, 5, 15])
    return {
        "a": np.exp(rng.normal(0, deviation, sizes[0])),
        "b": np.exp(rng.normal(0, deviation, sizes[1])),
    }


def _draw_grid(rng: Rng, sizes: CostShape) -> Arrays:
    """Gaussian mixtures as histograms on 1-D or 2-D grids, in unit or in pixel coordinates."""
    dimension = rng.choice([1, 1, 2])
    sides = [round(size ** (1 / dimension)) for size in sizes]
    sides[1] = sides[0] if rng.random() < 0.5 else sides[1]
    x, y = (np.indices([side] * dimension).reshape(dimension, -1).T / side for side in sides)

    def draw_histogram(points: np.ndarray) -> np.ndarray:
        means = rng.random((rng.integers(1, 4), dimension))
        deviations = 10 ** rng.uniform(-1.5, -0.3, len(means))
        logits = -0.5 * costs.sqeuclidean_cost(points, means) / deviations**2
        return np.exp(logits - logits.max()).sum(-1)

    unit = rng.choice([1, max(sides)])
    cost = _draw_distances(rng, unit * x, unit * y)
    return {"cost": cost, "a": draw_histogram(x), "b": draw_histogram(y)}


def _draw_heavy_tails(rng: Rng, sizes: CostShape) -> Arrays:
    """Points from Student's t distribution, so that a few costs are far larger than the rest."""
    dimension, degrees_of_freedom = rng.choice([1, 2, 8]), rng.choice([1, 2, 4])
    x, y = (rng.standard_t(degrees_of_freedom, (size, dimension)) for size in sizes)
    return {"cost": _draw_distances(rng, x, y), **_draw_softmax_weights(rng, sizes)}


def _draw_clusters(rng: Rng, sizes: CostShape) -> Arrays:
    """Tight clusters, whose masses on the two sides are unrelated or nearly equal."""
    centres = rng.normal(size=(rng.integers(2, 9), rng.choice([1, 2, 16])))
    radius, is_balanced = 10 ** rng.uniform(-3, -0.5), rng.random() < 0.5
    points, weights = [], []
    for size in sizes:
        labels = rng.permutation(size) % len(centres)
        points.append(centres[labels] + radius * rng.normal(size=centres[labels].shape))
        masses = np.exp(
            rng.normal(0, 10 ** rng.uniform(-9, -2) if is_balanced else 1, len(centres))
        )
        weights.append(masses[labels] / np.bincount(labels)[labels])
    return {"cost": _draw_distances(rng, *points), "a": weights[0], "b": weights[1]}


def _draw_large_costs(rng: Rng, sizes: CostShape) -> Arrays:
    """Raw pixel distances, large row and column offsets, or a large finite mask."""
    if (kind := rng.integers(3)) == 0:
        x, y = (rng.integers(0, 256, (size, 64)) * (rng.random((size, 64)) < 0.5) for size in sizes)
        cost = costs.sqeuclidean_cost(1.0 * x, 1.0 * y)
    elif kind == 1:
        row_offsets, column_offsets = (10 ** rng.uniform(0, 5) * rng.normal(size=n) for n in sizes)
        cost = rng.random(sizes) + row_offsets[:, None] + column_offsets
    else:
        is_masked = rng.random(sizes) < rng.uniform(0, 0.7)
        cost = np.where(is_masked, 10 ** rng.uniform(3, 12), rng.random(sizes))
    return {"cost": cost, **_draw_softmax_weights(rng, sizes)}


def _draw_matching(rng: Rng, sizes: CostShape) -> Arrays:
    """A point cloud and a noisy copy of it, so that the plan is near a permutation."""
    x = rng.normal(size=(sizes[0], rng.choice([2, 16])))
    y = rng.permutation(x + 10 ** rng.uniform(-3, 0) * rng.normal(size=x.shape))
    return {"cost": costs.cosine_cost(x, y), "a": np.ones(len(x)), "b": np.ones(len(x))}


_STRUCTURED_GENERATORS = (
    _draw_grid,
    _draw_grid,
    _draw_heavy_tails,
    _draw_clusters,
    _draw_large_costs,
    _draw_matching,
)


def draw_problem(seed: int, index: int) -> OperationCall:
    """eps is from 1e-4 to 10, and sizes are from 1 to 300. Half of the problems are structured."""
    rng = np.random.default_rng([seed, index])
    sizes = rng.integers(1, 301, 2) if rng.random() < 0.2 else (301 ** rng.random(2)).astype(int)
    draw_arrays = (
        _draw_unstructured
        if index % 4 < 2
        else _STRUCTURED_GENERATORS[rng.integers(len(_STRUCTURED_GENERATORS))]
    )
    arrays = draw_arrays(rng, tuple(sizes))
    a, b = (arrays[name] / arrays[name].sum() for name in "ab")
    call = OperationCall("sinkhorn", {}, {"eps": 10 ** rng.uniform(-4, 1)}, FLOAT_DTYPES[index % 2])
    return call.replace_arrays(cost=arrays["cost"], a=a, b=b)
