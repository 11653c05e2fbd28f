"""Solves the entropic problem to the limit of float64, by Newton's method on its dual.

Take mass 1. For column potentials g, row i of the plan is a[i] times the softmax of
(g − C[i]) / eps, so the rows are always exact. What is left is to maximise the concave function

    Φ(g) = ⟨b, g⟩ − eps·Σ a[i]·logsumexp((g − C[i]) / eps),

whose gradient is b − Tᵀ·1. Newton's method needs a start near the solution, so eps begins at the
spread of the costs and falls whenever the potentials have stopped moving.
"""

import numpy as np
from scipy.special import logsumexp

from sinkspec.spec.arrays import divide_or_zero, log_or_zero, multiply_vector

TARGET = 1e-14  # of the residual
_RELATIVE_TARGET = 1e-12  # of each column's sum, so that light columns are accurate too
_EPS_DECAY_FACTOR = 4
_MAX_STEP_LENGTH = 16  # in units of eps; over such a step no entry that underflowed can matter
_MAX_STEPS, _MAX_STEPS_PER_STAGE = 2000, 100


def _build_laplacian(plan: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    """diag(Tᵀ·1) − Tᵀ·diag(1 / T·1)·T, which is −eps times the Hessian of Φ, plus a ridge.

    Its rows sum to 0, and that gives its diagonal without cancellation.
    """
    matrix = -divide_or_zero(plan, plan.sum(-1, keepdims=True)).mT @ plan
    diagonal = np.einsum("...ii->...i", matrix)
    diagonal[...] = 0
    diagonal[...] = ridge - matrix.sum(-1)
    return matrix


def _solve_scaled(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """With a unit diagonal, pivoting does not mix the equations of light and heavy columns."""
    scale = abs(np.einsum("...ii->...i", matrix)) ** -0.5
    scaled = matrix * scale[..., None, :] * scale[..., :, None]
    return scale * np.linalg.solve(scaled, (scale * rhs)[..., None])[..., 0]


def match_marginals(
    plan: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """x and y such that T[i, j]·(x[i] + y[j]) has these row and column sums.

    This symmetric system gives the derivatives of the optimum, in both directions.
    """
    a, b = plan.sum(-1), plan.sum(-2)
    # The ridge serves plans that fall into blocks, and the rank-one term picks ⟨b, y⟩ = 0.
    matrix = _build_laplacian(plan, np.where(b.real > 0, 1e-14 * b, 1))
    matrix += b[..., :, None] * divide_or_zero(b, b.sum(-1, keepdims=True))[..., None, :]
    y = _solve_scaled(matrix, columns - multiply_vector(plan.mT, divide_or_zero(rows, a)))
    return divide_or_zero(rows - multiply_vector(plan, y), a), y


def _get_sweep_step(softmax: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Plain sweeps, costing about one Newton step. They correct light columns at once."""
    v = np.ones_like(b)
    for _ in range(1 + b.shape[-1] // 64):
        columns = multiply_vector(softmax.mT, a / multiply_vector(softmax, v))
        v = np.clip(
            (b + 1e-300) / (columns + 1e-300), *np.exp([-_MAX_STEP_LENGTH, _MAX_STEP_LENGTH])
        )
    return np.log(v)


def _get_newton_step(softmax: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A damped Newton step, halved until Φ rises.

    Damping each column by its own gradient bounds its step, however light the column is.
    """
    plan = a[..., None] * softmax
    gradient = b - plan.sum(-2)
    damping = abs(gradient) / _MAX_STEP_LENGTH + 1e-15 * b + 1e-300
    step = _solve_scaled(_build_laplacian(plan, np.where(b > 0, damping, 1)), gradient)
    step -= (b * step).sum(-1, keepdims=True)  # Φ ignores a constant
    for _ in range(40):
        increase = (b * step).sum(-1) - (
            a * np.log1p(multiply_vector(softmax, np.expm1(step)))
        ).sum(-1)
        rounding_error = 1e-15 * (b * abs(step)).sum(-1)
        is_insufficient = increase + rounding_error < 0.1 * (gradient * step).sum(-1)
        if not is_insufficient.any():
            break
        step[is_insufficient] /= 2
    return step


def _apply_softmax(logits: np.ndarray) -> np.ndarray:
    """Shifts each row's largest logit to 0, in place, and returns the softmax."""
    logits -= logits.max(-1, keepdims=True)
    # Subnormal numbers would slow the products down.
    weights = np.exp(logits, where=logits > -300, out=np.zeros_like(logits))
    return weights / weights.sum(-1, keepdims=True)


def solve_entropic(
    cost: np.ndarray, a: np.ndarray, b: np.ndarray, eps: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The plan, f, g and step count of feasible problems `(B, M, N)` of mass 1."""
    if cost.shape[-1] > cost.shape[-2]:
        plan, g, f, steps = solve_entropic(cost.mT, b, a, eps)
        return plan.mT, f, g, steps
    cost = np.where((a > 0)[..., None] | (b == 0)[..., None, :], cost, 0)
    reduced = cost - cost.min(-1, keepdims=True)
    stage_eps = np.maximum(eps, reduced.max((-2, -1), where=np.isfinite(reduced), initial=0))
    # Within a stage, the logits (g − C) / eps are updated themselves: formed afresh from g, they
    # would carry a rounding error of C / eps into every residual.
    logits = -reduced / stage_eps[:, None, None]
    plan, g, steps = np.zeros_like(logits), np.zeros_like(b), np.zeros(len(b), np.int32)
    active, displacement = np.arange(len(b)), np.zeros_like(b)
    stage_steps, has_decayed = np.zeros(len(b), int), np.zeros(len(b), bool)

    def move_potentials(step: np.ndarray) -> None:
        logits[...] += step[:, None, :]
        g[active] += stage_eps[active, None] * step
        displacement[active] += step

    for count in range(_MAX_STEPS):
        p, q = a[active], b[active]
        move_potentials(_get_sweep_step(_apply_softmax(logits), p, q))
        step = _get_newton_step(_apply_softmax(logits), p, q)
        move_potentials(step)
        plan[active], steps[active] = p[..., None] * _apply_softmax(logits), count + 1
        stage_steps[active] += 1
        errors = abs(plan.sum(-2)[active] - q)
        is_solved, has_timed_out = (
            errors.sum(-1) <= TARGET,
            stage_steps[active] > _MAX_STEPS_PER_STAGE,
        )
        is_exact = (errors <= _RELATIVE_TARGET * q + 1e-120).all(-1)
        unfinished = ~(is_solved & (is_exact | has_timed_out)) | (stage_eps[active] > eps[active])
        # Light columns do not show in the residual, but their potentials must converge too.
        is_stationary = ((abs(step) < 1) | (q < 1e-120)).all(-1) & (errors.sum(-1) < 0.1)
        should_decay = (is_stationary | is_exact | has_timed_out) & (
            stage_eps[active] > eps[active]
        )
        ratio = np.where(
            should_decay, np.minimum(stage_eps[active] / eps[active], _EPS_DECAY_FACTOR), 1
        )
        logits *= ratio[:, None, None]
        stage_eps[active] = np.where(
            should_decay & (ratio < _EPS_DECAY_FACTOR), eps[active], stage_eps[active] / ratio
        )
        # A large eps has rounded away the differences between small costs.
        g[active] -= (q * g[active]).sum(-1, keepdims=True)
        rebuilt = should_decay & (abs(g[active]).max(-1) < 1e12 * stage_eps[active])
        index = active[rebuilt]
        logits[rebuilt] = (g[index, None] - reduced[index]) / stage_eps[index, None, None]
        # Near a vertex the potentials are linear in eps, so each stage repeats the last one's move.
        extrapolation = (
            displacement[active]
            * (has_decayed[active] * (ratio - 1) / (_EPS_DECAY_FACTOR - 1))[:, None]
        )
        decayed = active[should_decay]
        displacement[decayed], stage_steps[decayed], has_decayed[decayed] = 0, 0, True
        move_potentials(extrapolation)
        active, logits = active[unfinished], logits[unfinished]
        if not len(active):
            break
    softmin = logsumexp((g[:, None, :] - cost) / eps[:, None, None], axis=-1)
    return plan, eps[:, None] * (log_or_zero(a) - softmin), g, steps
