"""How far a correct result may be from the reference. Every tolerance of the suite is here.

u is the machine epsilon of the dtype that a call computes in. A constant is calibrated, that
is, chosen with a margin above the errors of correct implementations, unless it is called proved.
"""

from typing import NamedTuple

import numpy as np

from sinkspec.spec import rules, transport
from sinkspec.spec.arrays import add_outer, divide_or_zero
from sinkspec.spec.problem import Problem


def get_machine_epsilon(dtype: str) -> float:
    return rules.MACHINE_EPSILON[rules.get_working_dtype({"dtype": dtype})]


def get_underflow_allowance(dtype: str) -> float:
    """An absolute allowance, since JAX and TensorFlow flush subnormal numbers to zero."""
    return 4 * float(np.finfo(rules.get_working_dtype({"dtype": dtype})).tiny)


def get_default_tol(dtype: str) -> float:
    return rules.DEFAULT_TOL[rules.get_working_dtype({"dtype": dtype})]


def get_summation_bound(term_count: int, dtype: str) -> float:
    """The relative error of a sum of positive terms, each a few operations old."""
    return (8 + term_count**0.5) * get_machine_epsilon(dtype)


def get_loss_bound(x: np.ndarray, y: np.ndarray, dtype: str) -> float:
    """The relative error of the loss and of each entry of its derivatives.

    Rounding z = x − y moves it by u·|z|, and with it e^z by that fraction.
    """
    difference = abs(np.subtract(x.ravel(), y.ravel(), dtype=float))
    largest_difference = difference.max(where=np.isfinite(difference), initial=0)
    return get_summation_bound(x.size, dtype) + get_machine_epsilon(dtype) * min(
        largest_difference, -np.log(get_underflow_allowance(dtype))
    )


def get_cost_bound(
    operation_name: str, reference: np.ndarray, feature_count: int, dtype: str
) -> np.ndarray:
    """The error of each entry: absolute for a cosine, relative for a distance.

    The factor for distances admits ‖f‖² + ‖g‖² − 2⟨f, g⟩ wherever it cancels only a few bits.
    """
    scale = np.full(reference.shape, 2.0) if operation_name == "cosine_cost" else 8 * reference
    return get_summation_bound(feature_count, dtype) * scale + get_underflow_allowance(dtype)


def get_triplet_bound(
    x: np.ndarray, y: np.ndarray, operation_name: str, feature_count: int, dtype: str
) -> float:
    """The relative error of the loss on distances x and y that `operation_name` computed."""
    difference_error = get_cost_bound(operation_name, x, feature_count, dtype) + get_cost_bound(
        operation_name, y, feature_count, dtype
    )
    return get_loss_bound(x, y, dtype) + float(difference_error.max(initial=0))


def get_derivative_bound(accuracy: float, order: int, dtype: str) -> float:
    """The relative error of a derivative, where values have relative error `accuracy`.

    Gradients come back in the inputs' dtype, which may be half precision.
    """
    return 4**order * accuracy + rules.MACHINE_EPSILON[dtype]


def get_plan_derivative_bound(
    size: float, problem_count: int, rounding: float, tol: float, dtype: str
) -> float:
    """The error of a backend's first derivative of converged plans in their costs.

    `size` is that derivative's L1 norm, in units of mass / eps. Near a permutation it is far below
    `tol`, where `get_derivative_bound` alone would let any result pass. `rounding` is the
    rounding error of the exponents.
    """
    resolution = 64 * get_machine_epsilon(dtype) + transport.TOL
    return (2 * tol**0.5 + 4 * rounding) * size + resolution * problem_count


def get_unrolling_factor(tol: float) -> float:
    """How many times less accurate a derivative is when taken through the solver's iterations.

    After k sweeps the residual is about ρᵏ, and its derivative about k·ρᵏ. Only ports get this.
    """
    return max(1.0, -np.log(tol) / 2)


class TransportBounds(NamedTuple):
    """One bound per problem. All but `value` are relative to the mass."""

    residual: np.ndarray
    optimality: np.ndarray
    """On the L1 distance from the form exp((f + g − C) / eps)."""
    plan: np.ndarray
    """On the L1 distance from the reference."""
    value: np.ndarray
    """On the error of `transport_cost`, of `objective`, and on the duality gap."""


def _get_term_sizes(problem: Problem, reference: transport.Result) -> tuple[np.ndarray, ...]:
    """|f|, |g| and |C| + |f| + |g|, with 0 for padding."""
    f = np.where(problem.a > 0, abs(reference.f), 0)
    g = np.where(problem.b > 0, abs(reference.g), 0)
    return f, g, abs(problem.finite_cost) + add_outer(f, g)


def get_exponent_rounding(problem: Problem, reference: transport.Result, dtype: str) -> np.ndarray:
    """How far rounding C, f and g can move each entry's exponent (f + g − C) / eps."""
    terms = _get_term_sizes(problem, reference)[2]
    return divide_or_zero(2 * get_machine_epsilon(dtype) * terms, problem.eps[..., None, None])


def get_transport_bounds(
    problem: Problem,
    reference: transport.Result,
    dtype: str,
    tol: float | None = None,
    sweeps: int | None = None,
    cost_error: float = 0.0,
) -> TransportBounds:
    """The bounds for a result that stopped at `tol`, or after exactly `sweeps` sweeps.

    `cost_error` is that of a cost which the implementation computed itself.
    """
    row_count, column_count = problem.cost.shape[-2:]
    tol = 0.0 if sweeps else get_default_tol(dtype) if tol is None else tol
    residual = np.full(
        problem.eps.shape, tol + get_summation_bound(row_count + column_count, dtype)
    )

    # Rounding C, f and g moves the exponent of each entry by u·(|C| + |f| + |g|) / eps.
    f, g, terms = _get_term_sizes(problem, reference)
    magnitude = divide_or_zero(
        (np.nan_to_num(reference.plan) * terms).sum((-2, -1)), problem.total_mass
    )
    rounding = (2 * get_machine_epsilon(dtype) * magnitude + cost_error) * (sweeps or 1) ** 0.5
    exponent = divide_or_zero(rounding, problem.eps)

    plan = _get_amplification(problem) * residual + exponent
    entropy = problem.eps * plan * (1 + np.log(row_count * column_count))
    value = problem.total_mass * (residual * (f.max(-1) + g.max(-1)) + 4 * rounding + entropy)
    return TransportBounds(
        residual, residual + exponent, plan, value + get_underflow_allowance(dtype)
    )


def _get_amplification(problem: Problem) -> np.ndarray:
    """How many times the residual two scalings of one kernel can be apart.

    Their difference is a flow without cycles, so its paths have at most 2·min(M, N) edges, and
    min(M, N) is proved. Where all pairs are allowed, a path crosses the costs' spread in steps
    that grow as √eps, which gives the calibrated, smaller figure.
    """
    row_count, column_count = (problem.a > 0).sum(-1), (problem.b > 0).sum(-1)
    row_max = problem.cost.max(-1, where=problem.allowed_pairs, initial=-np.inf)
    spread = np.maximum(row_max - problem.cost.min(-1), 0).max(-1)
    diffusive = (problem.allowed_pairs.sum((-2, -1)) == row_count * column_count) & (
        problem.eps > 0
    )
    steps = np.where(diffusive, 4 + 2 * np.sqrt(divide_or_zero(spread, problem.eps)), np.inf)
    return np.maximum(np.minimum(np.minimum(row_count, column_count), steps), 1)


def get_plan_error_ratio(
    plan: np.ndarray, problem: Problem, reference: transport.Result, dtype: str
) -> float:
    """The worst error ÷ bound of a batch of plans, in residual and in distance from the reference.

    The plans are correct at the default `tol` if it is at most 1. NaN gives infinity.
    """
    plan = np.asarray(plan, np.float64)
    bound = get_transport_bounds(problem, reference, dtype)
    distance = divide_or_zero(abs(plan - reference.plan).sum((-2, -1)), problem.total_mass)
    ratios = np.maximum(
        transport.compute_residual(plan, problem) / bound.residual, distance / bound.plan
    )
    return float(np.where(np.isnan(ratios), np.inf, ratios).max(initial=0))
