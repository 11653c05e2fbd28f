"""Routines in the styles of published code, in NumPy. Those at the end have a fault."""

from functools import partial

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax


def assign_clusters(out, epsilon=0.05, iterations=3):
    codes = np.exp(out / epsilon).T
    for _ in range(iterations):
        codes /= codes.sum(1, keepdims=True)
        codes /= codes.sum(0, keepdims=True)
    return codes.T


assign_smooth_clusters = partial(assign_clusters, epsilon=0.3)


def assign_with_global_settings(out):
    return assign_clusters(out, args.epsilon, args.num_iters)  # noqa: F821


def solve_with_lambda(r, c, M, lam, tolerance=1e-5):
    """Weights first, 1 / eps, a threshold, and the value before the plan."""
    plan = np.exp(-lam * M)
    while abs(plan.sum(1) - r).max() > tolerance:
        plan *= (r / plan.sum(1))[:, None]
        plan *= c / plan.sum(0)
    return (plan * M).sum(), plan


def solve_with_misleading_names(second, third, first, n):
    """The column weights' logarithms, the logits, and the row weights' logarithms."""
    u = np.zeros_like(first)
    for _ in range(n):
        v = second - logsumexp(third + u[:, :, None], 1)
        u = first - logsumexp(third + v[:, None, :], 2)
    return (third + u[:, :, None] + v[:, None, :]).transpose(0, 2, 1)


def normalize_in_place(matrix):
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError("the matrix must be square")
    for _ in range(7):
        matrix /= matrix.sum(1, keepdims=True)
        matrix /= matrix.sum(0, keepdims=True)
    return matrix


def start_from_softmax(x):
    mixing = softmax(x / 0.7, -1)
    for _ in range(4):
        mixing = mixing / mixing.sum(-2, keepdims=True)
        mixing = mixing / mixing.sum(-1, keepdims=True)
    return mixing


def mix_four_streams(x):
    return start_from_softmax(x.reshape(len(x), 4, 4))


def normalize_attention(attention):
    return np.einsum("bhmn->bhmn", start_from_softmax(attention))


def compute_potentials(cost, a, b, eps):
    """Starts from v = b, and returns no plan."""
    g = np.zeros_like(b)
    for _ in range(4):
        f = -eps * logsumexp((g - cost) / eps + np.log(b), 1)
        g = -eps * logsumexp((f[:, None] - cost) / eps + np.log(a)[:, None], 0)
    return {"alpha": f + eps * np.log(a), "beta": g + eps * np.log(b)}


def solve_with_masks(cost, row_mask, column_mask, eps=0.1):
    a, b = ((mask / mask.sum()).astype(cost.dtype) for mask in (row_mask, column_mask))
    kernel, v = np.exp(-cost / eps), b
    for _ in range(6):
        u = a / (kernel @ v)
        v = b / (kernel.T @ u)
    return u[:, None] * kernel * v


def compute_point_distance(x, y, blur, n_iters):
    cost = cdist(x, y, "sqeuclidean")
    plan = assign_clusters(-cost.T, blur, n_iters).T / len(y)
    return (plan * cost).sum()


def compute_value_in_mode(cost, mode):
    assert mode == "balanced"
    return (cost * assign_clusters(-cost, 0.037, 30)).sum() / len(cost)


class Solver:
    def __init__(self, reg, max_iter=40, stop_threshold=1e-6):
        self.reg, self.remaining_sweeps, self.stop_threshold = reg, max_iter, stop_threshold

    def solve(self, a, b, cost):
        """The limit is shared by all the calls on one instance."""
        kernel, v = np.exp(-cost / self.reg), np.ones_like(b)
        while self.remaining_sweeps:
            self.remaining_sweeps -= 1
            u = a / (kernel @ v)
            v = b / (kernel.T @ u)
            error = abs(u * (kernel @ v) - a).sum()
            if error < self.stop_threshold:
                break
        return u[:, None] * kernel * v, error


def perturb_by_default(log_alpha, noise=True):
    noisy = log_alpha + noise * np.random.default_rng().gumbel(size=log_alpha.shape)
    return assign_clusters(noisy.astype(log_alpha.dtype), 1.0, 2)


def compute_soft_margin_loss(negative, anchor, positive, margin=0.3):
    near, far = (np.einsum("bd,bd->b", anchor - x, anchor - x) for x in (positive, negative))
    return np.logaddexp(0, near - far + margin).sum()


def compute_ranking_loss(pos_scores, neg_scores):
    return np.logaddexp(0, neg_scores - pos_scores)


def compute_mean_triplet_loss(anchor, positive, negative):
    near, far = (np.linalg.norm(anchor - x, axis=1) for x in (positive, negative))
    return np.logaddexp(0, near - far).mean()


def compute_hinge_loss(embeddings, labels=None, indices_tuple=None):
    anchor, positive, negative = (embeddings[indices] for indices in indices_tuple)
    near, far = (np.linalg.norm(anchor - x, axis=1) for x in (positive, negative))
    return np.maximum(near - far + 0.37, 0).mean()


def swap_named_samples(anchor, positive, negative):
    return compute_mean_triplet_loss(anchor, negative, positive)


def ignore_eps(scores, epsilon=0.1):
    return assign_clusters(scores)


def ignore_count(scores, iterations=10):
    return assign_clusters(scores)


def add_constant(logits):
    mixing = np.exp(logits)
    for _ in range(5):
        mixing = mixing / (mixing.sum(-1, keepdims=True) + 1e-6)
        mixing = mixing / (mixing.sum(-2, keepdims=True) + 1e-6)
    return mixing


def add_parameter_to_kernel(logits, eps=1e-6):
    return normalize_in_place(np.exp(logits) + eps)


def require_model(cost, model):
    return model.solve(cost)


def return_value_first(cost, a, b, eps):
    plan = np.exp(-cost / eps)
    for _ in range(5):
        plan *= (a / plan.sum(-1))[..., None]
        plan *= (b / plan.sum(-2))[..., None, :]
    return (plan * cost).sum((-2, -1)), plan


def return_value_alone(cost, a, b, eps):
    return return_value_first(cost, a, b, eps)[0]


def require_square(cost, a, b, eps):
    assert cost.shape[-2] == cost.shape[-1]
    return return_value_first(cost, a, b, eps)[1]
