"""The costs between points `(..., M, D)` and `(..., N, D)`, and their gradients."""

import numpy as np
from numpy.typing import ArrayLike

from sinkspec.spec.arrays import divide_or_zero, sum_to_shape, to_float64
from sinkspec.spec.signatures import SIGNATURES

Gradients = dict[str, np.ndarray]


def _validate_points(f: ArrayLike, g: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    # All the costs have the same parameters.
    SIGNATURES["euclidean_cost"].resolve_sizes({"f": np.shape(f), "g": np.shape(g)})
    return to_float64(f), to_float64(g)


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """‖x‖ as a last axis of size 1, without overflow or underflow in the squares."""
    largest = abs(vectors.real).max(-1, keepdims=True)
    return largest * np.sqrt((divide_or_zero(vectors, largest) ** 2).sum(-1, keepdims=True))


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return divide_or_zero(vectors, compute_norms(vectors))


def _compute_differences(f: ArrayLike, g: ArrayLike) -> np.ndarray:
    f, g = _validate_points(f, g)
    return f[..., :, None, :] - g[..., None, :, :]


def _pull_back_differences(difference_bar: np.ndarray, f: ArrayLike, g: ArrayLike) -> Gradients:
    return {
        "f": sum_to_shape(difference_bar.sum(-2), np.shape(f)),
        "g": sum_to_shape(-difference_bar.sum(-3), np.shape(g)),
    }


def sqeuclidean_cost(f: ArrayLike, g: ArrayLike) -> np.ndarray:
    """‖f[i] − g[j]‖²."""
    return (_compute_differences(f, g) ** 2).sum(-1)


def sqeuclidean_cost_vjp(cotangent: np.ndarray, f: ArrayLike, g: ArrayLike) -> Gradients:
    return _pull_back_differences(2 * cotangent[..., None] * _compute_differences(f, g), f, g)


def euclidean_cost(f: ArrayLike, g: ArrayLike) -> np.ndarray:
    """‖f[i] − g[j]‖. Where points coincide, every derivative is 0.

    >>> euclidean_cost([[0, 0]], [[3, 4], [0, 0]])
    array([[5., 0.]])
    """
    return compute_norms(_compute_differences(f, g))[..., 0]


def euclidean_cost_vjp(cotangent: np.ndarray, f: ArrayLike, g: ArrayLike) -> Gradients:
    return _pull_back_differences(
        cotangent[..., None] * _normalize_vectors(_compute_differences(f, g)), f, g
    )


def cosine_cost(f: ArrayLike, g: ArrayLike) -> np.ndarray:
    """1 − ⟨f[i], g[j]⟩ / (‖f[i]‖·‖g[j]‖). A zero vector has cost 1 and derivatives 0.

    >>> cosine_cost([[2, 0], [0, 0]], [[5, 0], [-1, 0]])
    array([[0., 2.],
           [1., 1.]])
    """
    f, g = _validate_points(f, g)
    return 1 - _normalize_vectors(f) @ _normalize_vectors(g).mT


def cosine_cost_vjp(cotangent: np.ndarray, f: ArrayLike, g: ArrayLike) -> Gradients:
    def compute_gradient(weights: np.ndarray, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        unit_bar = sum_to_shape(-weights @ _normalize_vectors(other), own.shape)
        return divide_or_zero(
            unit_bar
            - _normalize_vectors(own) * (unit_bar * _normalize_vectors(own)).sum(-1, keepdims=True),
            compute_norms(own),
        )

    f, g = _validate_points(f, g)
    return {"f": compute_gradient(cotangent, f, g), "g": compute_gradient(cotangent.mT, g, f)}
