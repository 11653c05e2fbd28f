"""A check is one measured error with its bound, or one violated rule."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


def _compute_ratios(errors: Any, bounds: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(errors == 0, 0, np.nan_to_num(errors / bounds, nan=np.inf, posinf=np.inf))


class Check(NamedTuple):
    name: str
    error: float = math.inf
    bound: float = 0.0
    message: str = ""
    """What happened, for a rule that has no measured error."""

    @property
    def ratio(self) -> float:
        return float(_compute_ratios(np.float64(self.error), np.float64(self.bound)))

    @property
    def is_failed(self) -> bool:
        return self.ratio > 1

    def __str__(self) -> str:
        return self.message or f"{self.name}: error {self.error:.2g}, bound {self.bound:.2g}"


def find_worst_entry(name: str, errors: Any, bounds: Any) -> Check:
    """The check of the entry with the largest error divided by its bound. NaN is the largest."""
    errors, bounds = (np.ravel(array) for array in np.broadcast_arrays(errors, bounds))
    if not errors.size:
        return Check(name, 0.0)
    index = np.argmax(_compute_ratios(errors, bounds))
    return Check(name, float(errors[index]), float(bounds[index]))


def check_rule(name: str, condition: Any, message: str) -> list[Check]:
    """No check if `condition` is true everywhere, and otherwise one failed check."""
    return [] if np.all(condition) else [Check(name, message=message)]


def compute_absolute_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """|actual − expected|, which is 0 for equal infinities and for two NaNs."""
    with np.errstate(all="ignore"):
        is_equal = (actual == expected) | np.isnan(actual) & np.isnan(expected)
        return np.where(is_equal, 0, abs(actual - expected))


def get_failed_checks(checks: Iterable[Check]) -> list[Check]:
    return [check for check in checks if check.is_failed]


def format_checks(checks: Iterable[Check]) -> str:
    return "; ".join(map(str, checks))
