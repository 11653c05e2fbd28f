"""Compares an output with the float64 reference, within the bounds of the spec.

The conformance oracle supplies both. Only the arrays that a comparison needs are kept, so that
one reference serves every attempt of every baseline, and later runs.
"""

import inspect
import math
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from sinkspec import spec
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import cache
from sinkspec.asv_benches.measurement.task import Output, Task
from sinkspec.conformance.checks.check import find_worst_entry
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec import bounds, transport
from sinkspec.spec.problem import Problem
from sinkspec.spec.result import Status


class Reference(NamedTuple):
    value: np.ndarray
    value_bound: np.ndarray
    residual_bound: np.ndarray | None = None
    """Present if the output is a plan that must have the weights as its marginals."""
    gradient_bounds: np.ndarray | None = None
    """On the L1 error of each gradient."""
    gradients: tuple[np.ndarray, ...] = ()

    def to_arrays(self) -> cache.Arrays:
        arrays = {k: x for k, x in self._asdict().items() if k != "gradients" and x is not None}
        return arrays | {f"gradient {index}": x for index, x in enumerate(self.gradients)}

    @classmethod
    def from_arrays(cls, arrays: cache.Arrays) -> "Reference":
        gradients = tuple(array for name, array in arrays.items() if name not in cls._fields)
        return cls(**{k: arrays[k] for k in cls._fields if k in arrays}, gradients=gradients)


def _compute_value_reference(task: Task, oracle: Oracle) -> Reference:
    if oracle.validation_error:
        raise MeasurementError(oracle.validation_error)
    if not task.signature.is_transport:
        (value,) = oracle.expected.values()
        if not np.isfinite(value).all():
            raise MeasurementError(f"{task.op} is not finite on this data")
        return Reference(value, oracle.entry_bounds)
    result, limits = oracle.reference, oracle.transport_bounds
    if not oracle.solvable_mask.all():
        status = Status(result.status[~oracle.solvable_mask].min()).name
        raise MeasurementError(f"the data has no solution: the reference's status is {status}")
    if task.output_name != "plan":
        return Reference(oracle.expected[task.output_name], limits.value)
    if not task.options["eps"]:  # the optimal plan need not be unique, but its cost is
        return Reference(result.transport_cost, limits.value, limits.residual)
    residual_bound = None if oracle.sweeps or oracle.converges_with_constant else limits.residual
    return Reference(result.plan, limits.plan * oracle.problem.total_mass, residual_bound)


class Verifier:
    """The reference is computed once, and cached on disk if there is a `cache_name`."""

    def __init__(self, task: Task, cache_name: str | None = None) -> None:
        self.task, self.cache_name = task, cache_name
        self._reference: Reference | None = None

    @cached_property
    def cache_key(self) -> str:
        spec_files = Path(spec.__file__).parent.glob("*.py")
        class_files = [Path(inspect.getfile(each)) for each in (Verifier, type(self), Oracle)]
        sources = *class_files, *spec_files
        return f"{self.task.compute_digest()} {cache.hash_source_files(*sources)}"

    @cached_property
    def problem(self) -> Problem:
        return Oracle(self.task.to_call()).problem

    def load_reference(self) -> Reference:
        if self._reference is None:
            if arrays := cache.read_entry(self.cache_name, self.cache_key):
                self._reference = Reference.from_arrays(arrays)
            else:
                self._reference = self.compute_reference(Oracle(self.task.to_call()))
                cache.write_entry(self.cache_name, self.cache_key, self._reference.to_arrays())
        return self._reference

    def load_references(self) -> Self:
        """Computes all that verification needs, so that a worker can do it under a timeout."""
        self.load_reference()
        return self

    def compute_reference(self, oracle: Oracle) -> Reference:
        task = self.task
        reference = _compute_value_reference(task, oracle)
        if not task.backward:
            return reference
        cotangents = {task.output_name: task.cotangent.astype(np.float64)}
        vjp = oracle.operation.compute_vjp(oracle.arguments, cotangents)
        gradients = {name: vjp[name] for name in task.signature.required_names}
        limits = [self.get_gradient_bound(oracle, *item) for item in gradients.items()]
        return reference._replace(
            gradients=tuple(gradients.values()), gradient_bounds=np.array(limits)
        )

    def get_gradient_bound(self, oracle: Oracle, name: str, expected: np.ndarray) -> float:
        dtype = self.task.dtype
        relative_bound = bounds.get_derivative_bound(oracle.accuracy, 1, dtype)
        return relative_bound * abs(expected).sum() + bounds.get_underflow_allowance(dtype)

    def compute_error_ratio(self, output: Output) -> float:
        """The largest error divided by its bound. A NaN or a wrong size returns infinity."""
        return max(self.compute_error_ratios(output).values())

    def compute_error_ratios(self, output: Output) -> dict[str, float]:
        """Each error divided by its bound, by the name of its check."""
        return self.compare_output(output, self.load_reference())

    def compare_output(self, output: Output, reference: Reference) -> dict[str, float]:
        task, name = self.task, self.task.output_name
        expected_sizes = [math.prod(task.output_shape), *(x.size for x in reference.gradients)]
        if [array.size for array in (output.value, *output.gradients)] != expected_sizes:
            return {name: math.inf}
        value, errors = output.value.astype(np.float64).reshape(task.output_shape), {}
        with np.errstate(all="ignore"):
            if name != "plan":
                error = abs(value - reference.value)
            elif task.options["eps"]:
                error = abs(value - reference.value).sum((-2, -1))
            else:
                error = abs((value * self.problem.finite_cost).sum((-2, -1)) - reference.value)
            errors[name] = error, reference.value_bound
            if reference.residual_bound is not None:
                residual = transport.compute_residual(value, self.problem)
                errors["residual"] = residual, reference.residual_bound
            if reference.gradient_bounds is not None:
                pairs = zip(output.gradients, reference.gradients, strict=True)
                distances = [abs(actual.reshape(x.shape) - x).sum() for actual, x in pairs]
                errors["gradient"] = np.array(distances), reference.gradient_bounds
        return {name: find_worst_entry(name, *pair).ratio for name, pair in errors.items()}


def describe_error_ratio(error_ratio: float, name: str = "error") -> str:
    if error_ratio < math.inf:
        return f"the {name} is {error_ratio:.3g} times the bound"
    return "the output is not finite, or has the wrong shape"
