"""Ports in TensorFlow: correct ones first, then ones with a single defect each."""

import tensorflow as tf


def solve_by_normalising(cost, a, b, eps):
    """Rescales the rows and columns of the matrix itself."""
    plan, tol = tf.exp(-cost / eps), 5e-5 if cost.dtype == tf.float32 else 5e-10
    for _ in range(3000):
        plan *= (a / tf.reduce_sum(plan, -1))[..., None]
        plan *= (b / tf.reduce_sum(plan, -2))[..., None, :]
        if tf.reduce_max(tf.reduce_sum(abs(tf.reduce_sum(plan, -1) - a), -1)) < tol:
            break
    return plan


def detach_negatives(x, y):
    return tf.reduce_sum(tf.nn.softplus(x - tf.stop_gradient(y))) / x.shape[0]


def compute_similarity(f, g):
    return tf.matmul(tf.math.l2_normalize(f, -1), tf.math.l2_normalize(g, -1), transpose_b=True)
