"""The closed-form vector-Jacobian product of `sinkhorn`.

Every field is a function of log K = −C / eps and of the scalings log u = f / eps and
log v = g / eps. Only the last link differs: the scalings come from the optimum's marginal
constraints, or from k sweeps. A name ending in `_bar` is a cotangent.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sinkspec.spec import newton, transport
from sinkspec.spec import sweeps as fixed_sweeps
from sinkspec.spec.arrays import add_outer, divide_or_zero, log_or_zero, sum_to_shape
from sinkspec.spec.problem import Problem, build_problem
from sinkspec.spec.result import Status
from sinkspec.spec.signatures import SIGNATURES
from sinkspec.spec.variants import STANDARD_SWEEPS, SweepVariant

_FIELDS = SIGNATURES["sinkhorn"].differentiable_outputs
ScalingPullback = Callable[
    [Problem, np.ndarray, Sequence[np.ndarray]], fixed_sweeps.ScalingGradients
]
"""Receives the problem, its plan, and the cotangents of log u and log v."""


def sinkhorn_vjp(
    cotangents: Mapping[str, np.ndarray],
    cost: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike,
    sweeps: int | None = None,
    grad: str = "exact",
    mass_tolerance: float | None = None,
    variant: SweepVariant = STANDARD_SWEEPS,
    pull_back_scalings: ScalingPullback | None = None,
) -> dict[str, np.ndarray]:
    """The gradients of Σ ⟨cotangents[field], field⟩ in `cost`, `eps` and the given weights.

    At eps = 0 the potentials count as constants. `pull_back_scalings` replaces the true derivative
    of the scalings, to model a faulty backward pass.
    """
    problem = build_problem(cost, a, b, eps=eps, mass_tolerance=mass_tolerance)
    result = transport.solve_problem(problem, sweeps, grad, variant)
    invalid = problem.status >= Status.INVALID_COST
    values = [np.where(invalid.T, 0, getattr(result, name).T).T for name in _FIELDS]
    plan, _, _, f, g = values
    bar = {name: cotangents.get(name, 0 * v.real) for name, v in zip(_FIELDS, values, strict=True)}

    # With the plan held fixed.
    cost_bar = (bar["transport_cost"] + bar["objective"])[..., None, None] * plan
    eps_bar = -bar["objective"] * transport.compute_entropy(plan)
    a_bar, b_bar = np.zeros(f.shape), np.zeros(g.shape)
    if grad == "exact":
        plan_bar, f_bar, g_bar = _pull_back_fields(problem, plan, f, g, bar)
        kernel_bar = plan * plan_bar
        log_u_bar = kernel_bar.sum(-1) + problem.eps[..., None] * f_bar
        log_v_bar = kernel_bar.sum(-2) + problem.eps[..., None] * g_bar
        scaling_bars = log_u_bar, log_v_bar
        if pull_back_scalings:
            indirect, a_bar, b_bar = pull_back_scalings(problem, plan, scaling_bars)
        elif sweeps is None:
            a_bar, b_bar = newton.match_marginals(plan, log_u_bar, log_v_bar)
            indirect = -plan * add_outer(a_bar, b_bar)
        else:
            history = list(fixed_sweeps.run_half_sweeps(problem, sweeps, variant))
            indirect, a_bar, b_bar = fixed_sweeps.pull_back(problem, history, scaling_bars, variant)
        kernel_bar = kernel_bar + indirect
        cost_bar = cost_bar - divide_or_zero(kernel_bar, problem.eps[..., None, None])
        log_eps_bar = (f_bar * f).sum(-1) + (g_bar * g).sum(-1)
        log_kernel = fixed_sweeps.get_initial_problem(problem, variant).log_kernel
        log_eps_bar = log_eps_bar - (kernel_bar * log_kernel).sum((-2, -1))
        eps_bar = eps_bar + divide_or_zero(log_eps_bar, problem.eps)

    gradients = {"cost": cost_bar, "eps": eps_bar} | _pull_back_weights(problem, a, b, a_bar, b_bar)
    arguments = {"cost": cost, "a": a, "b": b, "eps": eps}
    return {
        name: sum_to_shape(np.where(invalid.T, np.nan, np.transpose(g)).T, np.shape(argument))
        for name, g in gradients.items()
        if (argument := arguments[name]) is not None
    }


def _pull_back_fields(
    problem: Problem, plan: np.ndarray, f: np.ndarray, g: np.ndarray, bar: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cotangents of the plan and of potentials in a free gauge, from those of the fields."""
    has_a, has_b = problem.a.real > 0, problem.b.real > 0
    f_bar, g_bar = bar["f"] * has_a, bar["g"] * has_b
    shift_bar = divide_or_zero(g_bar.sum(-1) - f_bar.sum(-1), 2 * plan.sum((-2, -1)))[..., None]
    plan_bar = (
        bar["plan"]
        + (bar["transport_cost"] + bar["objective"])[..., None, None] * problem.finite_cost
        + (bar["objective"] * problem.eps)[..., None, None] * (log_or_zero(plan) + 1)
        + add_outer(shift_bar * f * has_a, -shift_bar * g * has_b)
    )
    return plan_bar, f_bar + shift_bar * plan.sum(-1), g_bar - shift_bar * plan.sum(-2)


def _pull_back_weights(
    problem: Problem, a: Any, b: Any, a_bar: np.ndarray, b_bar: np.ndarray
) -> dict[str, np.ndarray]:
    """Undoes `build_problem`: b was scaled to the mass of a, and a left out took the mass of b."""
    mean = divide_or_zero((b_bar * problem.b).sum(-1), problem.total_mass)[..., None]
    a_bar, b_bar = a_bar + mean, b_bar - mean
    if a is None:
        b_bar = b_bar + a_bar.mean(-1, keepdims=True)
    elif b is not None:
        b_bar = b_bar * divide_or_zero(problem.total_mass, np.sum(b, -1))[..., None]
    return {"a": a_bar * (problem.a.real > 0), "b": b_bar * (problem.b.real > 0)}
