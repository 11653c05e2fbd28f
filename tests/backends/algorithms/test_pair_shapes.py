"""The loss rejects shapes of one rank that would broadcast to a larger one."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import sinkspec
from sinkspec.backends.numpy import distance_ratio_loss_vjp

DISTANCES = np.random.default_rng(0).random((2, 6), np.float32)
COLUMN, ROW = DISTANCES[:, :, None], DISTANCES[:, None, :]
MESSAGE = r"broadcast both to one shape.*reshape y.*\(2, 6, 1\) and \(2, 1, 6\)"


@pytest.mark.parametrize("as_array", [np.asarray, torch.tensor, jnp.asarray, tf.constant])
def test_error_names_both_shapes_and_remedy(as_array):
    with pytest.raises(ValueError, match=MESSAGE):
        sinkspec.distance_ratio_loss(as_array(COLUMN), as_array(ROW))


def test_vjp_requires_explicit_broadcast():
    with pytest.raises(ValueError, match=MESSAGE):
        distance_ratio_loss_vjp(COLUMN, ROW)
    loss, _ = distance_ratio_loss_vjp(*np.broadcast_arrays(COLUMN, ROW))
    assert loss == pytest.approx(np.logaddexp(0, COLUMN - ROW).sum() / 2)


@pytest.mark.parametrize("shapes", [((2, 6), (2, 6, 1)), ((2, 2, 3), (2, 3, 2))])
def test_other_shapes_pair_element_by_element(shapes):
    loss = sinkspec.distance_ratio_loss(*map(DISTANCES.reshape, shapes))
    assert loss == pytest.approx(6 * np.log(2))


def test_tensorflow_rejects_partly_known_shapes_while_tracing():
    signature = tf.TensorSpec([None, None, 1]), tf.TensorSpec([None, 1, None])
    with pytest.raises(ValueError, match=r"\(None, None, 1\) and \(None, 1, None\)"):
        tf.function(sinkspec.distance_ratio_loss).get_concrete_function(*signature)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_rejects_unknown_shapes_at_run_time(jit_compile):
    signature = [tf.TensorSpec([None] * 3)] * 2
    loss = tf.function(sinkspec.distance_ratio_loss, signature, jit_compile=jit_compile)
    assert loss(COLUMN, COLUMN).numpy() == pytest.approx(6 * np.log(2))
    assert loss(COLUMN, COLUMN.reshape(2, 3, 2)).numpy() == pytest.approx(6 * np.log(2))
    for other in (ROW, COLUMN.reshape(6, 2, 1), COLUMN[:, :1]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            loss(COLUMN, other)
