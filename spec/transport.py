"""The reference for `sinkhorn`:

minimise ⟨T, C⟩ − eps·h(T),  h(T) = −Σ T log T,  subject to T·1 = a, Tᵀ·1 = b, T ≥ 0.
"""

import numpy as np
from numpy.typing import ArrayLike

from sinkspec.spec import linear_program, newton, rules
from sinkspec.spec import sweeps as fixed_sweeps
from sinkspec.spec.arrays import add_outer, divide_or_zero, log_or_zero
from sinkspec.spec.problem import Problem, build_problem
from sinkspec.spec.result import PADDING_POTENTIAL, SinkhornResult, Status
from sinkspec.spec.variants import STANDARD_SWEEPS, SweepVariant

Result = SinkhornResult[np.ndarray]

TOL = 1e-12
"""The residual up to which the reference reports convergence."""


def sinkhorn(
    cost: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike,
    sweeps: int | None = None,
    grad: str = "exact",
    mass_tolerance: float | None = None,
    variant: SweepVariant = STANDARD_SWEEPS,
) -> Result:
    """The result in float64. Invalid values give NaN and a status, as in compiled code.

    >>> sinkhorn([[0, 1], [1, 0]], eps=1 / np.log(4)).plan.round(12)
    array([[0.4, 0.1],
           [0.1, 0.4]])
    """
    return solve_problem(
        build_problem(cost, a, b, eps=eps, mass_tolerance=mass_tolerance), sweeps, grad, variant
    )


def compute_residual(plan: np.ndarray, problem: Problem) -> np.ndarray:
    """(‖T·1 − a‖₁ + ‖Tᵀ·1 − b‖₁) / mass."""
    error = abs(plan.sum(-1) - problem.a).sum(-1) + abs(plan.sum(-2) - problem.b).sum(-1)
    return error / np.where(problem.total_mass.real > 0, problem.total_mass.real, 1)


def compute_entropy(plan: np.ndarray) -> np.ndarray:
    """h(T) = −Σ T log T."""
    return -(plan * log_or_zero(plan)).sum((-2, -1))


def _compute_fields(
    problem: Problem, plan: np.ndarray, f: np.ndarray, g: np.ndarray
) -> list[np.ndarray]:
    """The differentiable fields of a result, from a plan and its potentials in any gauge."""
    transport_cost = (plan * problem.finite_cost).sum((-2, -1))
    imbalance = (plan.sum(-1) * f).sum(-1) - (plan.sum(-2) * g).sum(-1)
    shift = divide_or_zero(imbalance, 2 * plan.sum((-2, -1)))[..., None]
    f = np.where(problem.a.real > 0, f - shift, PADDING_POTENTIAL)
    g = np.where(problem.b.real > 0, g + shift, PADDING_POTENTIAL)
    return [plan, transport_cost, transport_cost - problem.eps * compute_entropy(plan), f, g]


def solve_problem(
    problem: Problem,
    sweeps: int | None = None,
    grad: str = "exact",
    variant: SweepVariant = STANDARD_SWEEPS,
) -> Result:
    """`variant` has an effect only with `sweeps`."""
    rules.check_choice("grad", grad, rules.GRADS)
    perturbed = problem if grad == "exact" else problem.real_part
    status = problem.status.copy()
    if sweeps is None:
        plan, f, g, iterations, infeasible = _find_optimum(problem.real_part)
        if any(map(np.iscomplexobj, perturbed)):
            plan, f, g = _add_tangents(perturbed, plan, f, g)
        status[infeasible] = Status.INFEASIBLE
    else:
        if (problem.eps == 0).any():
            raise ValueError("sweeps needs a positive eps, got 0")
        rules.check_count("sweeps", sweeps)
        plan, f, g = fixed_sweeps.run_sweeps(perturbed, sweeps, variant)
        iterations = np.full(status.shape, sweeps, np.int32)
    residual = compute_residual(plan, problem)
    floats = [*_compute_fields(problem, plan, f, g), residual]
    status[(status == Status.CONVERGED) & ~(residual <= TOL)] = Status.NOT_CONVERGED
    invalid = status >= Status.INVALID_COST
    plan, cost, objective, f, g, error = (np.where(invalid.T, np.nan, x.T).T for x in floats)
    converged = np.asarray(status == Status.CONVERGED)
    return SinkhornResult(plan, cost, objective, f, g, error, iterations, converged, status)


def _add_tangents(
    problem: Problem, plan: np.ndarray, f: np.ndarray, g: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Adds the optimum's tangents, as imaginary parts, for those of the problem.

    T = diag(u)·K·diag(v), so dT = T·(d log u + d log v + d log K), with marginals da and db.
    """
    direct = plan * problem.log_kernel.imag
    log_u, log_v = newton.match_marginals(
        plan, problem.a.imag - direct.sum(-1), problem.b.imag - direct.sum(-2)
    )
    eps = problem.eps[..., None]
    relative_eps_tangent = divide_or_zero(eps.imag, eps.real)
    return (
        plan + 1j * (direct + plan * add_outer(log_u, log_v)),
        f + 1j * (eps.real * log_u + relative_eps_tangent * f),
        g + 1j * (eps.real * log_v + relative_eps_tangent * g),
    )


def _find_optimum(problem: Problem) -> tuple[np.ndarray, ...]:
    """The plan, f, g, the step count and whether there is no plan; solved at mass 1."""
    mass = problem.total_mass[..., None]
    a, b = divide_or_zero(problem.a, mass), divide_or_zero(problem.b, mass)
    infeasible = np.zeros(problem.eps.shape, bool)
    has_forbidden_pairs = problem.allowed_pairs.sum((-2, -1)) < (a > 0).sum(-1) * (b > 0).sum(-1)
    for i in map(tuple, np.argwhere(has_forbidden_pairs)):
        infeasible[i] = linear_program.is_infeasible(np.isfinite(problem.cost[i]), a[i], b[i])

    plan, f, g = np.zeros_like(problem.cost), np.zeros(a.shape), np.zeros(b.shape)
    steps = np.zeros(infeasible.shape, np.int32)
    solvable = (problem.total_mass > 0) & ~infeasible
    for i in map(tuple, np.argwhere(solvable & (problem.eps == 0))):
        plan[i], f[i], g[i] = linear_program.solve_linear_program(problem.cost[i], a[i], b[i])
    if (is_regularized := solvable & (problem.eps > 0)).any():
        plan[is_regularized], f[is_regularized], g[is_regularized], steps[is_regularized] = (
            newton.solve_entropic(
                problem.cost[is_regularized],
                a[is_regularized],
                b[is_regularized],
                problem.eps[is_regularized],
            )
        )
    f += problem.eps[..., None] * log_or_zero(mass)
    return plan * mass[..., None], f, g, steps, infeasible
