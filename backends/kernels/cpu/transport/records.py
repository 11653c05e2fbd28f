"""The records that the transport kernels take, and the conversion of arrays for them."""

from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.constants import (
    get_max_sweep_count,
    get_stopping_tolerance,
)
from sinkspec.backends.algorithms.transport.types import (
    PlanGradientInputs,
    SolveOptions,
    SweepGradientInputs,
)
from sinkspec.backends.kernels.cpu.runtime.annotations import Bools, Floats, Int32s
from sinkspec.spec.rules import Shape

NANOSECONDS_PER_ENTRY = 1.5

_TRANSPOSE_BLOCK_COLUMNS = 64


class Problems(NamedTuple):
    """A batch in the kernel's orientation. All but `cost` may be null."""

    cost: Floats
    a: Floats
    a_stride: int
    """The distance between the weights of two problems, which is 0 if they share them."""
    b: Floats
    b_stride: int
    eps: Floats
    """One for each problem, instead of `Settings.eps`."""
    init_g: Floats


class Settings(NamedTuple):
    eps: float
    stopping_tolerance: float
    tol: float
    mass_tol: float
    max_iterations: int
    fixed_iterations: bool
    """Whether to run exactly `max_iterations` unaccelerated sweeps."""


class Results(NamedTuple):
    """The types of the fields of `SinkhornResult`, which launchers pass in place of this."""

    plan: Floats
    transport_cost: Floats
    objective: Floats
    f: Floats
    g: Floats
    residual: Floats
    """NaN for a problem that the kernel rejects."""
    iterations: Int32s
    converged: Bools
    status: Int32s


class Cotangents(NamedTuple):
    """Each may be null."""

    plan: Floats
    transport_cost: Floats
    objective: Floats


def build_settings(shape: Shape, dtype: np.dtype[Any], options: SolveOptions) -> Settings:
    row_count, column_count = shape[-2:]
    max_sweep_count = get_max_sweep_count(min(row_count, column_count), options.max_iter)
    return Settings(
        eps=options.eps or 0.0,
        stopping_tolerance=get_stopping_tolerance(options.tol, dtype.name),
        tol=options.tol,
        mass_tol=options.get_mass_tol(row_count + column_count),
        max_iterations=options.sweeps or max_sweep_count,
        fixed_iterations=options.sweeps is not None,
    )


def make_contiguous(x: Array) -> Array:
    """`None` is returned unchanged."""
    if x is None or x.flags.c_contiguous:
        return x
    if x.ndim > 1 and x.strides[-1] == x.itemsize and x.shape[-1] <= 16:
        # NumPy copies short rows much faster as single elements.
        return np.ascontiguousarray(x.view(f"V{x.shape[-1] * x.itemsize}")).view(x.dtype)
    if x.ndim > 1 and x.strides[-2] == x.itemsize and x.shape[-1] > 8 * _TRANSPOSE_BLOCK_COLUMNS:
        # NumPy would read a transposed matrix with one cache miss for each element.
        copy = np.empty(x.shape, x.dtype)
        for start in range(0, x.shape[-1], _TRANSPOSE_BLOCK_COLUMNS):
            block = ..., slice(start, start + _TRANSPOSE_BLOCK_COLUMNS)
            copy[block] = x[block]
        return copy
    return np.ascontiguousarray(x)


def get_strided_weights(weights: Array) -> tuple[Array, int]:
    """Contiguous weights and the stride between problems, which is 0 if they share them."""
    if weights.ndim > 1 and any(weights.strides[:-1]):
        return np.ascontiguousarray(weights), weights.shape[-1]
    return np.ascontiguousarray(weights[(0,) * (weights.ndim - 1)]), 0


def build_problems(
    cost: Array, a: Array, b: Array, eps: Array = None, init_g: Array = None
) -> Problems:
    a, a_stride = (None, 0) if a is None else get_strided_weights(a)
    b, b_stride = (None, 0) if b is None else get_strided_weights(b)
    eps = None if eps is None else make_contiguous(eps)
    # `tuple.__new__` takes half the time of the constructor, which matters for a small solve.
    return tuple.__new__(Problems, (make_contiguous(cost), a, a_stride, b, b_stride, eps, init_g))


def build_cotangents(inputs: PlanGradientInputs | SweepGradientInputs) -> Cotangents:
    return Cotangents(
        make_contiguous(inputs.plan_bar),
        make_contiguous(inputs.transport_cost_bar),
        make_contiguous(inputs.objective_bar),
    )
