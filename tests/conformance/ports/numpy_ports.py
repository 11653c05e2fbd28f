"""Ports in NumPy: correct ones first, then ones with a single defect each."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import entr, logsumexp, softmax


def _scale_kernel(kernel, a, b, sweeps=5000, offset=0.0):
    v = np.ones_like(b)
    for _ in range(sweeps):
        u = a / (kernel @ v + offset)
        v = b / (kernel.T @ u + offset)
        if abs(u * (kernel @ v) - a).sum() < 50 * np.finfo(a.dtype).eps:
            break
    return u[:, None] * kernel * v


def solve_by_scaling(cost, a, b, eps):
    return _scale_kernel(np.exp(-cost / eps), a, b)


def solve_in_log_domain(cost, a, b, eps):
    """Batched, with values and a flag."""
    g, tol = np.zeros_like(b), 5e-5 if cost.dtype == np.float32 else 5e-10
    for _ in range(2000):
        f = eps * (np.log(a) - logsumexp((g[..., None, :] - cost) / eps, -1))
        g = eps * (np.log(b) - logsumexp((f[..., None] - cost) / eps, -2))
        plan = np.exp((f[..., None] + g[..., None, :] - cost) / eps)
        converged = abs(plan.sum(-1) - a).sum(-1) < tol
        if converged.all():
            break
    value = (plan * cost).sum((-2, -1))
    return {"plan": plan, "transport_cost": value, "f": f, "g": g, "converged": converged}


def solve_by_bfgs(cost, a, b, eps):
    """A general optimiser on the evaluate_dual, to a residual of 1e-6."""
    cost, a, b = (x.astype(float) for x in (cost, a, b))
    a, b = a / a.sum(), b / b.sum()

    def evaluate_dual(g):
        logits = g - cost / eps
        return a @ logsumexp(logits, 1) - b @ g, a @ softmax(logits, 1) - b

    g = minimize(evaluate_dual, 0 * b, jac=True, method="BFGS", options={"gtol": 1e-8}).x
    return a[:, None] * softmax(g - cost / eps, 1)


def run_five_sweeps(cost, a, b, eps):
    return _scale_kernel(np.exp(-cost / eps), a, b, sweeps=5)


def compute_loss(x, y):
    return np.logaddexp(0, x - y).sum() / len(x)


def compute_euclidean_cost(f, g):
    return cdist(f, g)


def transpose_plan(cost, a, b, eps):
    return solve_by_scaling(cost, a, b, eps).T


def double_eps(cost, a, b, eps):
    return solve_by_scaling(cost, a, b, 2 * eps)


def negate_cost(cost, a, b, eps):
    return solve_by_scaling(-cost, a, b, eps)


def normalise_cost(cost, a, b, eps):
    return solve_by_scaling(cost / cost.max(), a, b, eps)


def ignore_weights(cost, a, b, eps):
    return solve_by_scaling(cost, 0 * a + 1 / len(a), 0 * b + 1 / len(b), eps)


def clamp_kernel(cost, a, b, eps):
    return _scale_kernel(np.maximum(np.exp(-cost / eps), 1e-16), a, b)


def add_to_denominators(cost, a, b, eps):
    return _scale_kernel(np.exp(-cost / eps), a, b, sweeps=300, offset=1e-6)


def report_false_convergence(cost, a, b, eps):
    return run_five_sweeps(cost, a, b, eps), True


def solve_in_float32(cost, a, b, eps):
    return solve_by_scaling(*(x.astype(np.float32) for x in (cost, a, b)), eps).astype(cost.dtype)


def add_kl_term(cost, a, b, eps):
    plan = solve_by_scaling(cost, a, b, eps)
    return plan, (plan * cost).sum() + eps * (plan * np.log(plan / np.outer(a, b))).sum()


def add_entropy_term(cost, a, b, eps):
    plan = solve_by_scaling(cost, a, b, eps)
    return plan, (plan * cost).sum() - eps * entr(plan).sum()


def update_from_old_u(cost, a, b, eps):
    kernel, u, v = np.exp(-cost / eps), np.ones_like(a), np.ones_like(b)
    for _ in range(5):
        u, v = a / (kernel @ v), b / (kernel.T @ u)
    return u[:, None] * kernel * v


def update_columns_first(cost, a, b, eps):
    return run_five_sweeps(cost.T, b, a, eps).T


def stop_on_mean_residual(cost, a, b, eps):
    kernel, v = np.exp(-cost / eps), np.ones_like(b)
    for _ in range(5000):
        u = a / np.einsum("bmn,bn->bm", kernel, v)
        v = b / np.einsum("bmn,bm->bn", kernel, u)
        plan = u[:, :, None] * kernel * v[:, None]
        if abs(plan.sum(2) - a).sum(1).mean() < 5e-5:
            break
    return plan


def compute_literal_loss(x, y):
    return -np.log(np.exp(-x) / (np.exp(-x) + np.exp(-y))).sum() / len(x)


def compute_mean_loss(x, y):
    return np.logaddexp(0, x - y).mean()


def swap_loss_arguments(x, y):
    return compute_loss(y, x)


def compute_squared_triplet_loss(anchor, positive, negative):
    return compute_loss(((anchor - positive) ** 2).sum(-1), ((anchor - negative) ** 2).sum(-1))


def compute_dot_product_cost(f, g):
    return 1 - f @ g.T


def expand_squared_distance(f, g):
    return (f**2).sum(1)[:, None] + (g**2).sum(1) - 2 * f @ g.T


def align_unnormalised(visual, text, eps):
    cost = 1 - np.einsum("bmd,cnd->bcmn", visual, text)
    a, b = (np.full(size, 1 / size) for size in cost.shape[2:])
    return np.array([[solve_by_scaling(c - c.min(), a, b, eps) for c in row] for row in cost])


# These fail only on the case with (B, K) inputs, so that the run must continue after a failure.


def raise_error(x, y):
    if x.size == 30:  # in any shape, since a loss may reject two batch axes
        raise RuntimeError("[bold]no</b> \x1b[31m tables")
    return compute_loss(x, y)


def exit_process(x, y):
    return os._exit(3) if x.ndim == 2 else compute_loss(x, y)


def cause_segfault(x, y):
    return ctypes.string_at(0) if x.ndim == 2 else compute_loss(x, y)


def exceed_timeout(x, y):
    if x.ndim == 2:
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
        Path("pids.tmp").rename("pids")
        time.sleep(600)
    return compute_loss(x, y)


def print_text(x, y):
    if x.ndim == 2:
        print("debugging")
    return compute_loss(x, y)


def overwrite_input(x, y):
    if x.ndim == 2:
        x -= y
        return compute_loss(x, 0)
    return compute_loss(x, y)


def skip_reduction(x, y):
    return np.logaddexp(0, x - y) if x.ndim == 2 else compute_loss(x, y)


def return_none(x, y):
    return None if x.ndim == 2 else compute_loss(x, y)


def return_text(x, y):
    return "0.5" if x.ndim == 2 else compute_loss(x, y)
