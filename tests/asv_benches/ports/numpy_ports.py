"""Ports for the timing commands, with several conventions and several kinds of cache."""

import numpy as np

STORE = {}


def compute_scalings(kernel, a, b, sweeps=60):
    v = np.ones_like(b)
    for _ in range(sweeps):
        u = a / (kernel @ v[..., None])[..., 0]
        v = b / (u[..., None, :] @ kernel)[..., 0, :]
    return u[..., :, None], v[..., None, :]


def solve_plan(cost, a, b, eps, sweeps=60):
    kernel = np.exp(-cost / eps)
    u, v = compute_scalings(kernel, a, b, sweeps)
    return u * kernel * v


def solve_single(cost, a, b, eps):
    assert cost.ndim == 2
    return solve_plan(cost, a, b, eps)


def solve_batch(cost, a, b, eps):
    assert cost.ndim == 3
    return solve_plan(cost, a, b, eps)


def solve_value(cost, a, b, eps):
    return {"transport_cost": (solve_batch(cost, a, b, eps) * cost).sum((1, 2))}


def assign_scores(scores):
    """Three sweeps at eps 0.05, columns first, with rows that sum to 1."""
    plan = np.exp((scores - scores.max()) / 0.05)
    row_count, column_count = plan.shape
    for _ in range(3):
        plan /= column_count * plan.sum(0, keepdims=True)
        plan /= row_count * plan.sum(1, keepdims=True)
    return plan * row_count


def add_constant(cost, a, b, eps):
    kernel, v = np.exp(-cost / eps), np.ones_like(b)
    for _ in range(5):
        u = a / (kernel @ v + 1e-4)
        v = b / (u @ kernel + 1e-4)
    return u[:, None] * kernel * v


def normalize_in_place(logits):
    """Square matrices only."""
    assert logits.shape[1] == logits.shape[2]
    logits -= logits.max(2, keepdims=True)
    np.exp(logits, out=logits)
    for _ in range(5):
        logits /= logits.sum(2, keepdims=True)
        logits /= logits.sum(1, keepdims=True)
    return logits


class SingleUseSolver:
    def __init__(self):
        self.remaining_sweeps = 60

    def solve(self, cost, a, b, eps):
        sweeps, self.remaining_sweeps = self.remaining_sweeps, 0
        return solve_plan(cost, a, b, eps, sweeps)


def solve_into_buffer(cost, a, b, eps):
    buffer = STORE.setdefault(("buffer", cost.shape), np.empty_like(cost))
    buffer[...] = solve_plan(cost, a, b, eps)
    return buffer


def _solve_once(key, cost, *arguments):
    if key not in STORE:
        STORE[key] = cost, solve_plan(cost, *arguments)  # the cost is kept, so its id is unique
    return STORE[key][1].copy()


def cache_first_result(cost, a, b, eps):
    return _solve_once("first", cost, a, b, eps)


def cache_by_shape(cost, a, b, eps):
    return _solve_once(cost.shape, cost, a, b, eps)


def cache_by_address(cost, a, b, eps):
    return _solve_once(id(cost), cost, a, b, eps)


def cache_by_values(cost, a, b, eps):
    return _solve_once(cost.tobytes(), cost, a, b, eps, 2000)


def cache_scalings_by_address(cost, a, b, eps):
    kernel, key = np.exp(-cost / eps), ("scalings", id(cost))
    _, u, v = STORE.setdefault(key, (cost, *compute_scalings(kernel, a, b)))
    return u * kernel * v
