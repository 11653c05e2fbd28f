"""The estimators, on simulated samples whose true values are known."""

import numpy as np
import pytest

from sinkspec.asv_benches.measurement.statistics import (
    estimate_geometric_mean,
    estimate_median,
    estimate_ratio,
)


def test_ratio_interval_coverage():
    rng = np.random.default_rng(0)
    estimates = [estimate_ratio(*rng.lognormal([[1], [0]], 0.1, (2, 11))) for _ in range(200)]
    assert np.mean([each.low <= np.e <= each.high for each in estimates]) > 0.9
    assert np.median([each.high / each.low for each in estimates]) < 1.3


def test_bootstrap_is_seeded():
    samples = np.random.default_rng(0).random((2, 40)).tolist()
    assert estimate_ratio(*samples) == estimate_ratio(*samples)


def test_bootstrap_accepts_one_sample():
    assert estimate_median([2.0]) == (2, 2, 2)
    assert estimate_ratio([12.0], [1.0, 2.0, 3.0]) == (6, 4, 12)


def test_geometric_mean_adds_errors_in_quadrature():
    mean = estimate_geometric_mean([(2, 1, 4), (8, 4, 16)])
    assert mean == pytest.approx((4, 4 / 2**0.5**0.5, 4 * 2**0.5**0.5))
