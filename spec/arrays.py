"""Small array helpers of the reference.

The reference also takes complex arrays x + i·h·ẋ with a tiny h, and then returns y + i·h·ẏ.
That is how `operations` gets tangents and Hessian-vector products from the closed forms, and
why comparisons here look at real parts.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def to_float64(array: ArrayLike) -> np.ndarray:
    """A complex array becomes complex128."""
    return np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)


def divide_or_zero(numerator: Any, denominator: Any) -> np.ndarray:
    """The quotient, or 0 where the denominator is 0."""
    usable = np.real(denominator) != 0
    return np.where(usable, numerator / np.where(usable, denominator, 1), 0)


def log_or_zero(weights: np.ndarray) -> np.ndarray:
    """The logarithm, or 0 for a zero weight, whose terms vanish anyway."""
    return np.log(np.where(weights.real > 0, weights, 1))


def multiply_vector(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return (matrix @ vector[..., None])[..., 0]


def add_outer(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows[..., :, None] + columns[..., None, :]


def sum_to_shape(gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The gradient of an argument of `shape` that was broadcast to the shape of `gradient`."""
    gradient = np.sum(gradient, tuple(range(np.ndim(gradient) - len(shape))))
    return np.sum(gradient, tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)
