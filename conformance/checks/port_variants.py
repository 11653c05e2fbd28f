"""Finds the properties of a port's iteration that only its outputs reveal."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from sinkspec.spec import sweeps, transport
from sinkspec.spec.arrays import divide_or_zero
from sinkspec.spec.operations import Arrays
from sinkspec.spec.problem import Problem
from sinkspec.spec.variants import SweepVariant

MAX_SWEEPS = 10_000
_MAX_PLAN_ENTRY_UPDATES = 10**8  # limits the sweeps of a large problem


class NearestSweeps(NamedTuple):
    variant: SweepVariant
    """With each problem's sweep count."""
    plan: np.ndarray
    distance: np.ndarray


def compute_output_distance(outputs: Arrays, plan: np.ndarray, problem: Problem) -> np.ndarray:
    """How far each problem's outputs are from those of `plan`, relative to the mass.

    The plan decides if there is one, and otherwise a value. Without either, the distance is 0.
    """
    if "plan" in outputs:
        distance = abs(outputs["plan"] - plan).sum((-2, -1))
    elif names := [name for name in ("transport_cost", "objective") if name in outputs]:
        value = (plan * problem.finite_cost).sum((-2, -1))
        if names[0] == "objective":
            value = value - problem.eps * transport.compute_entropy(plan)
        distance = divide_or_zero(abs(outputs[names[0]] - value), problem.eps)
    else:
        distance = np.zeros(problem.eps.shape)
    return divide_or_zero(np.where(np.isfinite(distance), distance, 0), problem.total_mass)


def _iterate_plans(problem: Problem, variant: SweepVariant) -> Iterator[tuple[np.ndarray, ...]]:
    """The plan after each sweep, and how much the next update changes it, apart from a factor.

    Without an added constant, that change is the residual.
    """
    states = islice(sweeps.iterate_half_sweeps(problem, variant), 1 + variant.half_sweep, None)
    for state, following in zip(states, states, strict=True):
        plan = state.plan
        sums, following_sums = plan.sum(-1 - following.side), following.targets * following.share
        factor = divide_or_zero(sums.sum(-1), following_sums.sum(-1))[..., None]
        yield plan, divide_or_zero(abs(sums - factor * following_sums).sum(-1), sums.sum(-1))


def find_nearest_sweeps(
    problem: Problem,
    variant: SweepVariant,
    outputs: Arrays,
    tol: float,
    accuracy: float,
    max_sweeps: int = MAX_SWEEPS,
) -> NearestSweeps:
    """The iterate that is nearest to `outputs`, among those that have converged to `tol`.

    With a constant in the scaling form, u and v drift in opposite directions for thousands of
    sweeps, and the plan with them, so a converged port's plan still depends on where it stopped.
    An iterate therefore also counts as converged once the iteration without the constant has.
    The search ends when the distance is below `accuracy`, or decreases too slowly to reach 0.
    """
    max_sweeps = min(max_sweeps, max(1, _MAX_PLAN_ENTRY_UPDATES // max(problem.cost.size, 1)))
    batch_shape = problem.eps.shape
    counts, distances = np.ones(batch_shape, int), np.full(batch_shape, np.inf)
    plans, has_converged = np.zeros(problem.cost.shape), np.zeros(batch_shape, bool)
    previous_distance, last_progress_count = distances, 0
    unperturbed = _iterate_plans(problem, replace(variant, added_constant=None))
    for count, (plan, change) in enumerate(islice(_iterate_plans(problem, variant), max_sweeps), 1):
        has_converged = has_converged | (change <= tol) | (count == max_sweeps)
        if not has_converged.all():
            has_converged = has_converged | (next(unperturbed)[1] <= tol)
        distance = compute_output_distance(outputs, plan, problem)
        is_nearer = has_converged & (distance < distances) & (distances > accuracy)
        counts = np.where(is_nearer, count, counts)
        distances = np.where(is_nearer, distance, distances)
        plans = np.where(is_nearer[..., None, None], plan, plans)
        is_approaching = (previous_distance - distance) * (max_sweeps - count) > distance
        if ((distances > accuracy) & (is_approaching | ~has_converged)).any():
            last_progress_count = count
        # The distance may rise for a while, before the drift exceeds the error of convergence.
        if (distances <= accuracy).all() or count > 2 * last_progress_count + 10:
            break
        previous_distance = distance
    return NearestSweeps(replace(variant, sweep_counts=counts), plans, distances)
