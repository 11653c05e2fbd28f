"""Verifies a port as `sinkspec check` would, and detects one that returns a cached result."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from sinkspec.asv_benches.measurement.ports.caching import CachingProbe
from sinkspec.asv_benches.measurement.task import Output, Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.conformance.checks.check import find_worst_entry
from sinkspec.conformance.checks.derivatives import Directions
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.transport import compute_optimality_error
from sinkspec.spec import bounds

_PERTURBATION = 1 / 16
# A result is stale if its error has grown this many times, and is also this fraction of the
# change that the new inputs should have made.
_STALE_ERROR_GROWTH, _STALE_CHANGE_FRACTION = 4.0, 0.1


class PortVerifier(Verifier):
    """Follows the output that the port returns, and the variant of the iteration that it runs."""

    def __init__(
        self,
        task: Task,
        cache_name: str | None = None,
        strict_gradients: bool = False,
        checks_optimality: bool = False,
    ) -> None:
        """
        Args:
            strict_gradients: Use the backends' bound, which stored asv series are relative to.
            checks_optimality: Also check the plan's form. That finds a wrong eps or cost even in
                a plan whose other errors exceed their bounds because it has not converged.
        """
        super().__init__(task, cache_name)
        self._strict_gradients, self._checks_optimality = strict_gradients, checks_optimality
        self._verifiers_by_output: dict[str, PortVerifier] = {}

    @cached_property
    def cache_key(self) -> str:
        return f"{super().cache_key} {self._strict_gradients}"

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self.task.to_call())

    @cached_property
    def _forward_verifier(self) -> "PortVerifier":
        if not (self.task.backward or self._checks_optimality):
            return self
        return PortVerifier(self.task.to_forward(), self._extend_cache_name("forward"))

    @cached_property
    def changed_verifier(self) -> "PortVerifier":
        """For the forward task on other values."""
        task = self.task.to_forward().perturb_values(_PERTURBATION)
        return PortVerifier(task, self._extend_cache_name("changed"))

    def _extend_cache_name(self, suffix: str) -> str | None:
        return self.cache_name and f"{self.cache_name}.{suffix}"

    def load_references(self) -> Self:
        if not self.task.backward:
            self.changed_verifier.load_reference()
        return super().load_references()

    def get_gradient_bound(self, oracle: Oracle, name: str, expected: np.ndarray) -> float:
        """That of `Directions.check_accuracy` for a port, in this task's units."""
        if self._strict_gradients or not oracle.is_transport:
            return super().get_gradient_bound(oracle, name, expected)
        accuracy = bounds.get_derivative_bound(oracle.accuracy, 1, self.task.dtype)
        accuracy *= 1 if oracle.sweeps else bounds.get_unrolling_factor(oracle.tol)
        scales = Directions(oracle)
        unit = np.mean(scales.argument_units[name]) * scales.output_weights[self.task.output_name]
        return accuracy * (oracle.problem.eps.size / unit + abs(expected).sum())

    def compute_error_ratios(self, output: Output) -> dict[str, float]:
        task = self.task
        if (name := output.name or task.output_name) != task.output_name:
            if name not in self._verifiers_by_output:
                self._verifiers_by_output[name] = PortVerifier(
                    replace(task, output=name), None, False, self._checks_optimality
                )
            return self._verifiers_by_output[name].compute_error_ratios(output)
        ratios = super().compute_error_ratios(output)
        if not task.signature.is_transport or output.value.size != math.prod(task.output_shape):
            return ratios
        value, oracle = output.value.astype(np.float64).reshape(task.output_shape), self._oracle
        if max(ratios.values()) > 1:
            oracle = oracle.match_port_outputs({name: value})
            if oracle is not self._oracle:
                ratios = self.compare_output(output, self.compute_reference(oracle))
        if self._checks_optimality and name == "plan" and task.options["eps"]:
            with np.errstate(all="ignore"):
                error = compute_optimality_error(value, oracle)
            check = find_worst_entry("optimality", error, oracle.transport_bounds.optimality)
            ratios[check.name] = check.ratio
        return ratios

    def describe_caching(self, probe: CachingProbe) -> str | None:
        """Why the times of repeated calls would not be those of solving the problem, if so."""
        compute_changed_error = self.changed_verifier.compute_error_ratio
        if (error := compute_changed_error(probe.after)) > 1:
            if np.array_equal(probe.before.value, probe.after.value):
                return "cached: it returned the same result after its inputs had changed"
            growth_limit = _STALE_ERROR_GROWTH * max(
                1, self._forward_verifier.compute_error_ratio(probe.before)
            )
            change_limit = _STALE_CHANGE_FRACTION * compute_changed_error(probe.before)
            if error > max(growth_limit, change_limit):
                return (
                    "cached: after its inputs had changed, its result was out of date, with an "
                    f"error of {error:.3g} times the bound"
                )
        if probe.repeat_speedup:
            return (
                f"cached: a repeated call is {probe.repeat_speedup:,.0f} times as fast as a call "
                "on new values, so it reuses an earlier result"
            )
        return None
