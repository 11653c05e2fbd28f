"""The metric kernels at the edges of their vectors, blocks and chunks."""

import numpy as np
import pytest

import sinkspec
from sinkspec.backends import numpy as backend
from sinkspec.spec import costs

pytestmark = pytest.mark.usefixtures("guard_pages", "fallback_messages")


def pull_back_random_cotangent(result, pullback):
    return result, *pullback(np.random.default_rng(0).standard_normal(result.shape))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (3, 5, 7),
        (33, 17, 9),
        (70, 3, 130),
        (35, 41, 33),
        (130, 300, 70),
        (3, 261, 25),
        (0, 4, 2),
        (4, 0, 2),
    ],
)
@pytest.mark.parametrize("name", ["cosine", "euclidean", "sqeuclidean"])
def test_fused_costs_and_triplets(name, shape, assert_engines_agree):
    row_count, column_count, feature_count = shape
    rng = np.random.default_rng(0)
    f = rng.standard_normal((2, row_count, feature_count))
    g = rng.standard_normal((column_count, feature_count))
    assert_engines_agree(
        getattr(backend, f"{name}_cost_vjp"), f, g, get_outputs=pull_back_random_cotangent
    )
    triplet = rng.standard_normal((3, row_count, feature_count))
    assert_engines_agree(backend.triplet_loss_vjp, *triplet, distance=name)


@pytest.mark.parametrize("name", ["euclidean_cost", "sqeuclidean_cost"])
def test_many_features_in_tight_clusters_far_from_the_origin(name):
    rng = np.random.default_rng(0)
    centres = 1000 + rng.standard_normal((2, 5, 70))
    spreads = 10.0 ** rng.uniform(-3, 0, (2, 85, 1))
    f = (np.tile(centres, (1, 17, 1)) + spreads * rng.standard_normal((2, 85, 70))).astype("f")
    f[1, 3, 0] = np.nan
    expected = getattr(costs, name)(f.astype(float), f[:, :41].astype(float))
    np.testing.assert_allclose(getattr(sinkspec, name)(f, f[:, :41]), expected, rtol=5e-6)


@pytest.mark.parametrize("size", [0, 1, 31, 33, 2049, 16_384, 300_001])
@pytest.mark.parametrize("reduction", ["batchmean", "none"])
def test_fused_losses(size, reduction, assert_engines_agree):
    x, y = 5 * np.random.default_rng(0).standard_normal((2, size))
    for get_outputs in (pull_back_random_cotangent, lambda loss, pullback: (loss, *pullback())):
        assert_engines_agree(
            backend.distance_ratio_loss_vjp, x, y, reduction=reduction, get_outputs=get_outputs
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_exp_and_log_accuracy(dtype):
    z = np.linspace(-80, 80, 20_001).astype(dtype)
    expected, machine_epsilon = np.logaddexp(0, z.astype(np.longdouble)), np.finfo(dtype).eps
    losses = sinkspec.distance_ratio_loss(z, 0 * z, reduction="none", engine="fused")
    assert np.abs(losses / expected - 1).max() < 3 * machine_epsilon
    tiny_sum = sinkspec.distance_ratio_loss(z[:5000], 0 * z[:5000], reduction="sum", engine="fused")
    assert abs(tiny_sum / expected[:5000].sum() - 1) < 8 * machine_epsilon


def test_pullback_is_reusable_after_its_gradients_are_modified():
    _, pullback = backend.distance_ratio_loss_vjp(np.zeros(4), np.zeros(4))
    pullback()[0][:] = 7
    np.testing.assert_array_equal(pullback()[0], 0.125)
