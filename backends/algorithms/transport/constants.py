"""Thresholds that the native solvers and the kernels share."""

import math

import numpy as np

from sinkspec.spec.rules import MACHINE_EPSILON

# The least value of a sum before a division or a logarithm. Weights are normalised, so a point
# this light does not show in the residual.
DENOMINATOR_FLOOR = {"float32": 1e-20, "float64": 1e-100}
# The reciprocal of a smaller number could overflow.
MIN_INVERTIBLE = {"float32": 1e-35, "float64": 1e-300}
MAX_FLOAT = {dtype: float(np.finfo(dtype).max) for dtype in DENOMINATOR_FLOOR}
# Newton's method and the derivatives scale a plan to this mass, so that the entries of its
# lightest points do not underflow.
WORKING_MASS = {"float32": 2.0**40, "float64": 2.0**128}

# A Gibbs kernel is reused while every |log-scaling| is below this: the entries that underflowed
# in it are still negligible, even after one more step of `MAX_STEP_LENGTH`.
ABSORPTION_THRESHOLD = {"float32": 22.0, "float64": 200.0}
MAX_STEP_LENGTH = 8.0


def get_stopping_tolerance(tol: float, dtype: str) -> float:
    """Far enough below `tol` that rounding the plan does not raise its residual above `tol`."""
    return tol - min(tol / 2, 16 * MACHINE_EPSILON[dtype])


def get_max_sweep_count(short_side: int | None, max_iter: int) -> int:
    """The sweeps before Newton's method takes over, whose steps cost more with `short_side`."""
    return min(max_iter, 150 + (short_side or 256), 1400)


def get_derivative_accuracy(tol: float, dtype: str) -> float:
    """The relative error that is allowed in the derivatives of a solve to `tol`."""
    return math.sqrt(max(tol, MACHINE_EPSILON[dtype]))
