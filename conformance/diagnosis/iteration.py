"""Hypotheses about the iteration that solved a single problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.port_variants import find_nearest_sweeps
from sinkspec.conformance.checks.transport import compute_optimality_error
from sinkspec.conformance.diagnosis.added_constant import (
    MAX_MODELLED_SWEEPS,
    ConstantFit,
    find_constant_fits,
)
from sinkspec.conformance.diagnosis.hypotheses import (
    FLOAT32_ROUNDING,
    Fault,
    compute_relative_error,
    detect_lower_precision,
    find_matching_models,
)
from sinkspec.conformance.diagnosis.single_problem import is_degenerate
from sinkspec.spec import bounds, rules, sweeps, transport
from sinkspec.spec.arrays import divide_or_zero, multiply_vector
from sinkspec.spec.problem import Problem

KERNEL_OUT_OF_RANGE = "exp(−C/eps) overflows or underflows"
STOPS_EARLY = "the port stops early"
_MAX_TRIED_SWEEPS = 200
_MAX_MODELLED_PLAN_SIZE = 20_000  # each model is a further solve


def is_kernel_out_of_range(oracle: Oracle) -> bool:
    limit = -np.log(bounds.get_underflow_allowance(oracle.call.dtype))
    return bool(abs(oracle.problem.log_kernel).max() > limit)


def find_other_iteration(oracle: Oracle, plan: np.ndarray) -> list[Fault]:
    """The differences from the declared iteration, if another one returns this very plan."""
    if plan.size > _MAX_MODELLED_PLAN_SIZE:
        return []
    problem, variant, expected = oracle.problem, oracle.variant, oracle.reference.plan
    models = {}
    if variant.added_constant:
        plain = transport.solve_problem(
            problem, oracle.sweeps, variant=replace(variant, added_constant=None)
        )
        models["the port does not add the declared constant"] = plain.plan
    if oracle.sweeps:
        converged = transport.solve_problem(problem).plan
        if compute_relative_error(plan, converged) <= bounds.get_default_tol(oracle.call.dtype):
            models["the port iterates until it converges"] = converged
    error = compute_relative_error(plan, expected)
    if cause := next(find_matching_models(plan, expected, models), None):
        return [Fault(error, cause)]
    if oracle.sweeps and (faults := _find_order_and_count(oracle, oracle.sweeps, plan)):
        return faults
    sweep_count = (oracle.sweeps or _MAX_TRIED_SWEEPS) + 1
    for model in islice(_iterate_simultaneous_updates(problem), sweep_count):
        for cause in find_matching_models(plan, expected, {"the v update uses the old u": model}):
            return [Fault(error, cause)]
    return []


def _find_order_and_count(oracle: Oracle, declared_count: int, plan: np.ndarray) -> list[Fault]:
    problem, declared, limit = oracle.problem, oracle.variant, oracle.transport_bounds.plan
    for toggles_half_sweep, toggles_order in product([False, True], repeat=2):
        variant = replace(
            declared,
            column_first=declared.column_first != toggles_order,
            half_sweep=declared.half_sweep != toggles_half_sweep,
        )
        first, second = ("uv"[side] for side in variant.sides)
        causes = [f"the port updates {first} before {second}"] * toggles_order
        if toggles_half_sweep:
            causes.append(f"the last update of the port is that of {'uv'[variant.last_side]}")
        reordered = sweeps.run_sweeps(problem, declared_count, variant)[0]
        size = compute_relative_error(reordered, oracle.reference.plan)
        faults = [Fault(size, cause) for cause in causes]
        if (distance := compute_relative_error(plan, reordered)) <= limit:
            return faults
        max_sweeps = declared_count + _MAX_TRIED_SWEEPS
        nearest = find_nearest_sweeps(problem, variant, {"plan": plan}, np.inf, 0, max_sweeps)
        if nearest.distance <= limit:
            count = nearest.variant.sweep_counts
            cause = f"the port runs {count} sweep{'s' * int(count != 1)}, not {declared_count}"
            return [*faults, Fault(distance, cause)]
    return []


def _iterate_simultaneous_updates(problem: Problem) -> Iterator[np.ndarray]:
    kernel = np.exp(problem.log_kernel) * problem.allowed_pairs
    u, v = np.ones_like(problem.a), np.ones_like(problem.b)
    while True:
        u, v = (
            divide_or_zero(problem.a, multiply_vector(kernel, v)),
            divide_or_zero(problem.b, multiply_vector(kernel.mT, u)),
        )
        yield u[..., :, None] * kernel * v[..., None, :]


def find_inaccuracies(oracle: Oracle, plan: np.ndarray, is_scaling: bool) -> Iterator[Fault]:
    """`is_scaling` says that the plan is a scaling of the kernel, to the precision of its dtype."""
    problem, bound = oracle.problem, oracle.transport_bounds
    if is_degenerate(problem):
        return
    residual, rounding = float(oracle.compute_residual(plan)), 0.0
    if not is_scaling:
        rounding = float(compute_optimality_error(plan, oracle))
        if not (cause := next(detect_lower_precision(rounding, oracle.call.dtype), None)):
            return
        yield Fault(rounding, cause)
    elif _has_float32_weights(oracle, plan):
        rounding = rules.MACHINE_EPSILON["float32"]
        yield Fault(rounding, "the port holds the weights in lower precision, float32")
    elif faults := list(_detect_added_constant(oracle, plan, residual)):
        yield from faults
        return
    # Rounding in a narrower dtype leaves a residual too, and so does that dtype's own tol.
    if not oracle.sweeps and residual > max(float(bound.residual), min(1e4 * rounding, 0.05)):
        yield Fault(residual, STOPS_EARLY)


def _detect_added_constant(oracle: Oracle, plan: np.ndarray, residual: float) -> Iterator[Fault]:
    """Names a constant other than the declared one, or else the loss of mass that suggests one."""
    if plan.size <= _MAX_MODELLED_PLAN_SIZE and (fits := find_constant_fits(oracle, plan)):
        if fits[0].constant != oracle.variant.added_constant:
            yield Fault(fits[0].effect, fits[0].constant.describe_deviation())
            yield from _detect_early_stop(oracle, plan, fits[0])
    elif plan.sum() < oracle.reference.plan.sum() * (1 - oracle.transport_bounds.residual):
        cause = "the plan loses mass, as from a constant added to the denominators"
        yield Fault(residual, KERNEL_OUT_OF_RANGE if is_kernel_out_of_range(oracle) else cause)


def _has_float32_weights(oracle: Oracle, plan: np.ndarray) -> bool:
    """Whether one side's sums are its weights, or their logarithms, rounded to float32."""
    limit = 100 * rules.MACHINE_EPSILON["float64"]

    def is_float32(array: np.ndarray) -> bool:
        return compute_relative_error(array, array.astype(np.float32)) <= limit

    return oracle.call.dtype == "float64" and any(
        is_float32(transform(sums[weights > 0]))
        and limit < compute_relative_error(sums, weights) < FLOAT32_ROUNDING
        for sums, weights in [(plan.sum(-1), oracle.problem.a), (plan.sum(-2), oracle.problem.b)]
        for transform in (np.asarray, np.log)
    )


def _detect_early_stop(oracle: Oracle, plan: np.ndarray, fit: ConstantFit) -> Iterator[Fault]:
    """Tests whether the iteration with the constant moves away from `plan` before it converges."""
    if oracle.sweeps or not fit.is_verified:
        return
    bound = oracle.transport_bounds
    limit = max(float(bound.plan), 3 * fit.misfit * fit.effect)
    distance = find_nearest_sweeps(
        oracle.problem,
        fit.variant,
        {"plan": plan},
        float(bound.residual),
        limit,
        MAX_MODELLED_SWEEPS,
    ).distance
    if distance > limit:
        yield Fault(float(distance), STOPS_EARLY)
