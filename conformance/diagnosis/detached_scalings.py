"""Models of a backward pass that stops at detached scalings, before it reaches the first sweep."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec import sweeps
from sinkspec.spec.arrays import divide_or_zero
from sinkspec.spec.problem import Problem
from sinkspec.spec.transport_gradients import ScalingPullback
from sinkspec.spec.variants import COLUMNS, ROWS, SweepVariant

_MAX_DIFFERENTIATED_UPDATES = 10


def _get_last_updates(oracle: Oracle) -> list[sweeps.HalfSweep]:
    problem = oracle.problem
    if oracle.sweeps:
        updates = sweeps.run_half_sweeps(problem, oracle.sweeps, oracle.variant)
        return list(deque(updates, maxlen=_MAX_DIFFERENTIATED_UPDATES + 1))
    plan = oracle.reference.plan
    # At the optimum, every sweep is the same.
    sweep = [
        sweeps.HalfSweep(side, (), divide_or_zero(matrix, weights[..., None]), weights, np.ones(()))
        for side, matrix, weights in [(ROWS, plan, problem.a), (COLUMNS, plan.mT, problem.b)]
    ]
    return sweep * (_MAX_DIFFERENTIATED_UPDATES // 2 + 1)


def _pull_back_updates(
    updates: Sequence[sweeps.HalfSweep],
    problem: Problem,
    plan: np.ndarray,
    scaling_bars: Sequence[np.ndarray],
) -> sweeps.ScalingGradients:
    variant = SweepVariant(half_sweep=len(updates) % 2 == 1)
    return sweeps.pull_back(problem, updates, scaling_bars, variant)


def generate_truncated_pullbacks(oracle: Oracle) -> Iterator[tuple[str, ScalingPullback]]:
    """Each cause, with the derivative of the scalings that it leaves."""
    updates = _get_last_updates(oracle)
    cause = "the scalings u and v are detached, so the gradient flows only through exp(−C/eps)"
    yield cause, partial(_pull_back_updates, [])
    for update in updates[-2:]:
        cause = f"the scaling {'vu'[update.side]} is detached, so the gradient misses the sweeps"
        yield cause, partial(_pull_back_updates, [update])
    for update_count in range(2, _MAX_DIFFERENTIATED_UPDATES + 1):
        last_updates = "sweep" if update_count == 2 else f"{update_count / 2:g} sweeps"
        cause = f"the scalings are detached before the last {last_updates}"
        yield cause, partial(_pull_back_updates, updates[-update_count:])
        if not oracle.sweeps:  # a converged plan does not show which side was updated last
            yield cause, partial(_pull_back_updates, updates[-update_count - 1 : -1])
