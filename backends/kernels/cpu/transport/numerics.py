"""Arithmetic that the transport kernels share."""

import math
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.transport.constants import (
    ABSORPTION_THRESHOLD,
    DENOMINATOR_FLOOR,
    MAX_FLOAT,
    MAX_STEP_LENGTH,
)
from sinkspec.backends.kernels.cpu.runtime.annotations import Simd, VectorSpan
from sinkspec.backends.kernels.cpu.runtime.jit import jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.simd import count_lanes, select, splat
from sinkspec.backends.kernels.cpu.runtime.vector_math import INF
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.backends.kernels.cpu.transport.records import Results
from sinkspec.spec.result import Status
from sinkspec.spec.rules import MACHINE_EPSILON

# A problem that is unsolved at this iteration is searched for a point with no allowed pair, and is
# then left to the native engine, which reports it as infeasible.
ISOLATED_POINT_CHECK_ITERATION = 8
_NOT_CONVERGED = int(Status.NOT_CONVERGED)


class DtypeLimits(NamedTuple):
    denominator_floor: float
    machine_epsilon: float
    max_log_scaling: float
    """A Gibbs kernel must be rebuilt before a log-scaling exceeds this."""
    max_float: float


_FLOAT32_LIMITS, _FLOAT64_LIMITS = (
    DtypeLimits(
        DENOMINATOR_FLOOR[dtype],
        MACHINE_EPSILON[dtype],
        ABSORPTION_THRESHOLD[dtype] + MAX_STEP_LENGTH,
        MAX_FLOAT[dtype],
    )
    for dtype in ("float32", "float64")
)


@jit_llvm_inline
def get_limits(span: Any) -> DtypeLimits:
    return _FLOAT32_LIMITS if 4 * count_lanes(span) == VECTOR_BYTES else _FLOAT64_LIMITS


@jit_llvm_inline
def compute_reduced_cost(cost: Simd, g: Simd, row_min: Simd) -> Simd:
    """`cost − g − row_min`, with the rounding error of `cost − g` recovered by a two-sum."""
    difference = cost - g
    rounded_change = difference - cost
    error = (cost - (difference - rounded_change)) - (g + rounded_change)
    return (difference - row_min) + select(difference < INF, error, 0.0)


@jit_llvm_inline
def add_compensated(total: Simd, compensation: Simd, term: Simd) -> tuple[Simd, Simd]:
    """One step of Kahan's summation."""
    term = term - compensation
    new_total = total + term
    return new_total, (new_total - total) - term


@jit_llvm_inline
def sum_weights(weights: VectorSpan, count: int) -> Simd:
    """Lane by lane; NaN where a weight is negative."""
    total = compensation = splat(weights, 0)
    for k in range(count):
        weight = select(weights[k] >= 0, weights[k], math.nan)
        total, compensation = add_compensated(total, compensation, weight)
    return total


@jit_llvm_inline
def write_status(results: Results, problem: int, iteration_count: float, tol: float) -> None:
    """The problem's residual must have been written."""
    results.iterations[problem] = int(iteration_count)
    results.converged[problem] = is_converged = results.residual[problem] <= tol
    results.status[problem] = 0 if is_converged else _NOT_CONVERGED
