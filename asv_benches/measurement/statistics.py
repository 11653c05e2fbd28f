"""Medians of timing samples and their ratios, with confidence intervals."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

CONFIDENCE_LEVEL = 0.95
_RESAMPLE_COUNT = 2000

# A float that may not be finite. JSON stores such a value as null, so it is read back as None.
if TYPE_CHECKING:
    StoredFloat = float
else:
    StoredFloat = float | None


class Estimate(NamedTuple):
    """A value and the limits of its confidence interval."""

    value: StoredFloat
    low: StoredFloat
    high: StoredFloat

    @classmethod
    def from_exact(cls, value: float) -> "Estimate":
        return cls(value, value, value)


def _run_bootstrap(statistic: Callable[..., np.ndarray], *samples: Sequence[float]) -> Estimate:
    """A seeded percentile bootstrap, in which each of `samples` is resampled independently."""
    from scipy.stats import bootstrap  # slow to import

    # SciPy rejects a single observation. Repeating it changes no resampled median.
    data = [np.resize(np.array(sample, float), max(len(sample), 2)) for sample in samples]
    low, high = bootstrap(
        data,
        statistic,
        n_resamples=_RESAMPLE_COUNT,
        vectorized=True,
        paired=False,
        confidence_level=CONFIDENCE_LEVEL,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    value = float(statistic(*data, axis=-1))
    return Estimate(value, min(float(low), value), max(float(high), value))


def estimate_median(samples: Sequence[float]) -> Estimate:
    return _run_bootstrap(np.median, samples)


def _divide_medians(numerator: np.ndarray, denominator: np.ndarray, axis: int) -> np.ndarray:
    return np.median(numerator, axis) / np.median(denominator, axis)


def estimate_ratio(numerator: Sequence[float], denominator: Sequence[float]) -> Estimate:
    """The median of `numerator` divided by the median of `denominator`."""
    return _run_bootstrap(_divide_medians, numerator, denominator)


def estimate_geometric_mean(estimates: Sequence[Estimate]) -> Estimate:
    """Combines independent estimates, whose logarithmic errors add in quadrature."""
    values, lows, highs = np.log(estimates).T
    below, above = (np.linalg.norm(limits - values) / len(values) for limits in (lows, highs))
    return Estimate(*np.exp(values.mean() + np.array([0, -below, above])).tolist())
