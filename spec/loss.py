"""The distance-ratio loss, softplus(x − y), and the triplet loss built on it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from sinkspec.spec import costs, rules
from sinkspec.spec.arrays import to_float64
from sinkspec.spec.costs import Gradients
from sinkspec.spec.signatures import SIGNATURES


def _compute_difference(x: ArrayLike, y: ArrayLike, reduction: str) -> tuple[np.ndarray, int]:
    """x − y in the shape of x, and what the reduction divides by."""
    rules.check_choice("reduction", reduction, rules.REDUCTIONS)
    x, y = to_float64(x), to_float64(y)
    rules.check_pairs(x.shape, y.shape)
    divisor = {"batchmean": (*x.shape, 1)[0], "mean": x.size}.get(reduction, 1)
    return x - y.reshape(x.shape), max(divisor, 1)


def distance_ratio_loss(x: ArrayLike, y: ArrayLike, *, reduction: str = "batchmean") -> np.ndarray:
    """−log(e^−x / (e^−x + e^−y)), for distances x of similar and y of dissimilar samples.

    >>> float(distance_ratio_loss([[800, 800]], [[800, 800]]) / np.log(2))
    2.0
    """
    difference, divisor = _compute_difference(x, y, reduction)

    def apply_reduction(terms: np.ndarray) -> np.ndarray:
        return np.asarray(terms if reduction == "none" else terms.sum() / divisor)

    with np.errstate(invalid="ignore"):  # NaN passes through
        loss = apply_reduction(np.logaddexp(0, difference.real))
    return (
        loss + 1j * apply_reduction(expit(difference.real) * difference.imag)
        if np.iscomplexobj(difference)
        else loss
    )


def distance_ratio_loss_vjp(
    cotangent: np.ndarray, x: ArrayLike, y: ArrayLike, *, reduction: str = "batchmean"
) -> Gradients:
    """∂/∂x = sigmoid(x − y) = −∂/∂y, whose own derivative is sigmoid(x − y)·sigmoid(y − x)."""
    difference, divisor = _compute_difference(x, y, reduction)
    sigmoid = expit(difference.real)
    if np.iscomplexobj(difference):
        sigmoid = sigmoid + 1j * sigmoid * expit(-difference.real) * difference.imag
    gradient = np.asarray(cotangent / divisor * sigmoid)
    return {"x": gradient, "y": -gradient.reshape(np.shape(y))}


class Distance(NamedTuple):
    """`value(f, g)` of paired samples, and `vjp(cotangent, f, g)`."""

    value: Callable[..., np.ndarray]
    vjp: Callable[..., Gradients]


def _resolve_distance(distance: str | Distance, *samples: ArrayLike) -> Distance:
    """A named distance is its cost between sets of one point."""
    if isinstance(distance, Distance):
        return distance
    rules.check_choice("distance", distance, rules.DISTANCES)
    signature = SIGNATURES["triplet_loss"]
    signature.resolve_sizes(
        dict(zip(signature.required_names, map(np.shape, samples), strict=True))
    )
    cost, cost_vjp = (getattr(costs, f"{distance}_cost{suffix}") for suffix in ("", "_vjp"))

    def compute_distance(f: np.ndarray, g: np.ndarray) -> np.ndarray:
        return cost(np.expand_dims(f, -2), np.expand_dims(g, -2))[..., 0, 0]

    def compute_vjp(cotangent: np.ndarray, f: np.ndarray, g: np.ndarray) -> Gradients:
        sets = cost_vjp(cotangent[..., None, None], np.expand_dims(f, -2), np.expand_dims(g, -2))
        return {name: gradient[..., 0, :] for name, gradient in sets.items()}

    return Distance(compute_distance, compute_vjp)


def compute_triplet_distances(
    anchor: ArrayLike, positive: ArrayLike, negative: ArrayLike, distance: str | Distance
) -> tuple[np.ndarray, np.ndarray]:
    compute_distance = _resolve_distance(distance, anchor, positive, negative).value
    return compute_distance(anchor, positive), compute_distance(anchor, negative)


def triplet_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance: str | Distance = "euclidean",
    reduction: str = "batchmean",
) -> np.ndarray:
    """The loss on x = distance(anchor, positive) and y = distance(anchor, negative)."""
    x, y = compute_triplet_distances(anchor, positive, negative, distance)
    return distance_ratio_loss(x, y, reduction=reduction)


def triplet_loss_vjp(
    cotangent: np.ndarray,
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance: str | Distance = "euclidean",
    reduction: str = "batchmean",
) -> Gradients:
    x, y = compute_triplet_distances(anchor, positive, negative, distance)
    bar = distance_ratio_loss_vjp(cotangent, x, y, reduction=reduction)
    vjp = _resolve_distance(distance, anchor, positive, negative).vjp
    positive_bar, negative_bar = (
        vjp(bar["x"], anchor, positive),
        vjp(np.asarray(bar["y"]), anchor, negative),
    )
    return {
        "anchor": positive_bar["f"] + negative_bar["f"],
        "positive": positive_bar["g"],
        "negative": negative_bar["g"],
    }
