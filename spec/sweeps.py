"""k unaccelerated sweeps, on logarithms: u = a / (K v), then v = b / (Kᵀ u).

The initial v is 1 where b is positive, and 0 at padding. A `SweepVariant` changes the iteration.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from sinkspec.spec.arrays import divide_or_zero, log_or_zero, multiply_vector
from sinkspec.spec.problem import Problem
from sinkspec.spec.variants import COLUMNS, ROWS, STANDARD_SWEEPS, AddedConstant, SweepVariant


class HalfSweep(NamedTuple):
    """The state after an update of one side, whose points are the rows of `softmax`."""

    side: int
    log_scalings: tuple[np.ndarray, ...]
    """log u and log v."""
    softmax: np.ndarray
    targets: np.ndarray
    """The numerator of the update, in the units of the weights."""
    share: np.ndarray
    """The fraction of the denominator that is not an added constant."""

    @property
    def plan(self) -> np.ndarray:
        plan = self.softmax * (self.targets * self.share)[..., None]
        return plan.mT if self.side == COLUMNS else plan


def _compute_log_sums(exponent: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of the row sums of exp(exponent), and the softmax."""
    row_max = np.where(allowed, exponent.real, -1e300).max(-1, keepdims=True)
    row_max = np.where(row_max > -1e300, row_max, 0)
    terms = np.exp(np.where(allowed, exponent - row_max, 0)) * allowed
    total = terms.sum(-1, keepdims=True)
    total = np.where(total.real > 0, total, 1)
    return (row_max + np.log(total))[..., 0], terms / total


def _compute_softplus(x: np.ndarray) -> np.ndarray:
    """log(1 + eˣ), also of complex arrays, which `np.logaddexp` rejects."""
    shift = np.maximum(x.real, 0)
    return shift + np.log(np.exp(-shift) + np.exp(x - shift))


def _get_side_constant(variant: SweepVariant, side: int) -> AddedConstant | None:
    constant = variant.added_constant
    return constant if constant and constant.is_added_to(side) else None


def get_initial_problem(problem: Problem, variant: SweepVariant) -> Problem:
    """`problem` with the pairs that the first update sums over."""
    if not variant.starts_padding_at_one or variant.starts_from_weights:
        return problem
    has_weight = problem.b[..., None, :] if variant.column_first else problem.a[..., None]
    is_summed = (has_weight.real > 0) & np.isfinite(problem.given_cost)
    return problem._replace(cost=np.where(is_summed, problem.given_cost, np.inf))


def iterate_half_sweeps(
    problem: Problem, variant: SweepVariant = STANDARD_SWEEPS
) -> Iterator[HalfSweep]:
    """Never ends."""

    def orient_kernel(source: Problem, side: int) -> tuple[np.ndarray, np.ndarray]:
        kernel, allowed = source.log_kernel, source.allowed_pairs
        return (kernel.mT, allowed.mT) if side == COLUMNS else (kernel, allowed)

    kernels = [orient_kernel(problem, side) for side in (ROWS, COLUMNS)]
    initial_kernel = orient_kernel(get_initial_problem(problem, variant), variant.sides[0])
    targets, log_scalings = [problem.a, problem.b], [0 * problem.a.real, 0 * problem.b.real]
    if variant.starts_from_weights:
        log_scalings[variant.sides[1]] = log_or_zero(targets[variant.sides[1]])
    scales_to_ones = variant.added_constant and variant.added_constant.targets == "ones"
    units = [weights.shape[-1] if scales_to_ones else 1 for weights in targets]
    for side, weights in enumerate(targets):
        if (constant := _get_side_constant(variant, side)) and constant.form == "weights":
            targets[side] = weights + constant.value / units[side] * (weights.real > 0)
    log_numerators = [log_or_zero(w * unit) for w, unit in zip(targets, units, strict=True)]
    for index in count():
        side = variant.sides[index % 2]
        kernel, allowed = kernels[side] if index else initial_kernel
        log_sums, softmax = _compute_log_sums(
            kernel + log_scalings[1 - side][..., None, :], allowed
        )
        log_excess = np.zeros(())  # of the denominator over the sum
        if (constant := _get_side_constant(variant, side)) and constant.form != "weights":
            previous = log_scalings[side] if constant.form == "matrix" else 0
            log_excess = _compute_softplus(np.log(constant.value) - previous - log_sums)
        log_scalings[side] = log_numerators[side] - log_sums - log_excess
        rescaled = log_scalings.copy()
        rescaled[side] = rescaled[side] - np.log(units[side])
        yield HalfSweep(side, tuple(rescaled), softmax, targets[side], np.exp(-log_excess))


def run_half_sweeps(problem: Problem, sweeps: int, variant: SweepVariant) -> Iterator[HalfSweep]:
    return islice(iterate_half_sweeps(problem, variant), 2 * sweeps + variant.half_sweep)


def run_sweeps(
    problem: Problem, sweeps: int, variant: SweepVariant = STANDARD_SWEEPS
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The plan diag(u)·K·diag(v), f = eps·log u and g = eps·log v."""
    plan, log_u, log_v = (np.zeros(x.shape) for x in (problem.cost, problem.a, problem.b))
    update_counts = variant.count_updates(sweeps)[..., None]
    for index, state in enumerate(run_half_sweeps(problem, sweeps, variant)):
        if (is_last := update_counts == index + 1).any():
            plan = np.where(is_last[..., None], state.plan, plan)
            log_u = np.where(is_last, state.log_scalings[ROWS], log_u)
            log_v = np.where(is_last, state.log_scalings[COLUMNS], log_v)
    eps = problem.eps[..., None]
    return plan, eps * log_u, eps * log_v


class ScalingGradients(NamedTuple):
    """The cotangents that reach these arrays through log u and log v."""

    log_kernel: np.ndarray
    a: np.ndarray
    b: np.ndarray


def pull_back(
    problem: Problem,
    history: Sequence[HalfSweep],
    log_scaling_bars: Sequence[np.ndarray],
    variant: SweepVariant = STANDARD_SWEEPS,
) -> ScalingGradients:
    """From the cotangents of the last log u and log v."""
    kernel_bar: np.ndarray = np.zeros(problem.cost.shape)
    weight_bars = [np.zeros(problem.a.shape), np.zeros(problem.b.shape)]
    bars = list(weight_bars)
    update_counts = variant.count_updates(len(history) // 2)[..., None]
    for index, state in reversed(list(enumerate(history))):
        is_last = index + 1 == update_counts
        bars = [bar + is_last * final for bar, final in zip(bars, log_scaling_bars, strict=True)]
        side, bar = state.side, bars[state.side]
        weight_bars[side] = weight_bars[side] + divide_or_zero(bar, state.targets)
        sum_bar = bar * state.share
        flow = sum_bar[..., None] * state.softmax
        kernel_bar = kernel_bar - (flow.mT if side == COLUMNS else flow)
        bars[1 - side] = bars[1 - side] - multiply_vector(state.softmax.mT, sum_bar)
        # Only a constant in the matrix form makes an update depend on the scaling that it replaces.
        constant = _get_side_constant(variant, side)
        bars[side] = (bar - sum_bar) * (constant is not None and constant.form == "matrix")
    if variant.starts_from_weights:
        side = variant.sides[1]
        initial_bar = divide_or_zero(bars[side], (problem.a, problem.b)[side])
        weight_bars[side] = weight_bars[side] + initial_bar
    return ScalingGradients(kernel_bar, *weight_bars)
