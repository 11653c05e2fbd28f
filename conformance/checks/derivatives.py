"""Checks derivatives along random directions against the specification's closed forms.

Each argument has a unit, which is a change that moves the outputs by about their own size. Each
output has a weight, which is the inverse of its size. Directions are drawn and errors are summed in
these scales, so that one relative bound serves every scale of cost, mass and eps.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import orth

from sinkspec.conformance.cases.case import WEIGHT_NAMES, round_to_dtype
from sinkspec.conformance.checks.check import Check, check_rule, find_worst_entry
from sinkspec.conformance.checks.families import Family, get_cost_degree
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.storage.check_results import DerivativeMode
from sinkspec.spec import bounds, costs, rules
from sinkspec.spec.arrays import to_float64
from sinkspec.spec.operations import Arrays

POTENTIAL_NAMES = ("f", "g")
_CHECK_NAME_PREFIXES: dict[str, str] = {
    DerivativeMode.REVERSE: "gradient in",
    DerivativeMode.FORWARD: "tangent of",
    DerivativeMode.SECOND: "second derivative in",
}
# The derivative of the plan in the cost, which a backend must compute to a relative bound.
_PLAN_DERIVATIVES = ((DerivativeMode.REVERSE, "cost"), (DerivativeMode.FORWARD, "plan"))


class Scales(NamedTuple):
    argument_units: dict[str, Any]
    output_weights: dict[str, Any]


def _compute_nonzero_norms(vectors: np.ndarray) -> np.ndarray:
    norms = costs.compute_norms(to_float64(vectors))
    return np.where(norms > 0, norms, 1)


def _compute_transport_scales(oracle: Oracle) -> Scales:
    call, arrays, problem = oracle.call, oracle.call.arrays, oracle.problem
    mass = problem.total_mass.max(initial=0) or 1
    eps = problem.eps.min(initial=1e3) or np.ptp(problem.cost[problem.allowed_pairs]) / 10
    units = {"cost": eps, "eps": eps}
    units |= {name: to_float64(arrays[name]) for name in WEIGHT_NAMES if name in arrays}
    if call.traits.pointwise:
        units |= {k: mass * (arrays[k] > 0) / arrays[k].shape[-1] for k in WEIGHT_NAMES}
    if oracle.family is Family.FEATURE_TRANSPORT:
        if degree := get_cost_degree(oracle.cost_op):
            slope = degree * (problem.finite_cost.max(initial=0) or 1) ** (1 - 1 / degree)
            units |= dict.fromkeys(call.signature.required_names, eps / slope)
        else:
            units |= {
                k: eps * _compute_nonzero_norms(arrays[k]) for k in call.signature.required_names
            }
    value_weight = 1 / (mass * eps)
    weights = {"transport_cost": value_weight, "objective": value_weight, "plan": 1 / mass}
    return Scales(units, weights | {"f": problem.a * value_weight, "g": problem.b * value_weight})


def _compute_scales(oracle: Oracle) -> Scales:
    if oracle.is_transport:
        return _compute_transport_scales(oracle)
    call, arrays, name = oracle.call, oracle.call.arrays, oracle.call.primary_output_name
    if oracle.family is Family.ELEMENTWISE_LOSS:
        # Opposite changes of x and y cannot cancel, so each entry has a relative bound.
        return Scales(dict(zip(call.signature.required_names, (1, -1), strict=True)), {name: 1})
    if oracle.family is Family.EMBEDDING_LOSS:
        if call.options.get("distance") == "cosine":
            return Scales({k: _compute_nonzero_norms(x) for k, x in arrays.items()}, {name: 1})
        return Scales(dict.fromkeys(arrays, 1), {name: 1})
    expected, degree = oracle.expected[name], get_cost_degree(call.op)
    if degree == 0:
        units = {k: _compute_nonzero_norms(x) for k, x in arrays.items()}
        return Scales(units, {name: 1 / max(expected.size, 1)})
    # Near pairs get as much weight as distant ones, because they are where cancellation shows.
    typical_cost = np.quantile(expected[expected > 0], 0.1) if expected.size else 1
    weights = 1 / (np.maximum(expected, typical_cost) * expected.size)
    return Scales(dict.fromkeys(arrays, typical_cost ** (1 / degree)), {name: weights})


class Directions:
    """Seeded cotangents and tangents for a call, and the reference's derivatives along them."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle, self.call = oracle, oracle.call
        self.argument_units, self.output_weights = _compute_scales(oracle)
        wrt = self.call.traits.wrt
        self.wrt = [name for name in self.call.differentiable_names if wrt is None or name in wrt]
        self._is_elementwise = oracle.family is Family.ELEMENTWISE_LOSS
        self._rng = np.random.default_rng(0)
        self.cotangents = self._draw_cotangents()
        self.tangents = self._draw_tangents()

    def _draw_direction(self, shape: tuple[int, ...], signed: bool = True) -> np.ndarray:
        signs = self._rng.choice([-1, 1], shape) if signed else 1
        return np.asarray(self._rng.uniform(1.5, 2.5, shape) * signs)

    def _draw_cotangents(self) -> Arrays:
        traits, cotangents = self.call.traits, {}
        working_dtype = rules.get_working_dtype({"dtype": self.call.dtype})
        for name in self.call.signature.differentiable_outputs:
            if traits.potentials or name not in POTENTIAL_NAMES:
                direction = self._draw_direction(self.oracle.expected[name].shape)
                rounded = round_to_dtype(direction * self.output_weights[name], working_dtype)
                cotangents[name] = to_float64(rounded)
        if traits.plan_only:
            return {name: cotangent * (name == "plan") for name, cotangent in cotangents.items()}
        return cotangents

    def _draw_tangents(self) -> Arrays:
        arrays, signed = self.call.arrays, not self._is_elementwise
        directions = {name: self._draw_direction(arrays[name].shape, signed) for name in self.wrt}
        tangents = {name: np.zeros_like(arrays[name]) for name in self.call.differentiable_names}
        for name, direction in self.project_to_equal_mass(directions).items():
            scaled = direction / 2 * self.argument_units[name]
            tangents[name] = round_to_dtype(scaled, self.call.dtype)
        return tangents

    @cached_property
    def _mass_imbalance_basis(self) -> np.ndarray:
        """An orthonormal basis of the relative changes of a and b that make their masses differ."""
        signature, batch_shape, columns = self.call.signature, self.oracle.problem.eps.shape, []
        for sign, name in zip((1, -1), WEIGHT_NAMES, strict=True):
            unit = self.argument_units[name]
            aligned_shape = signature.get_aligned_shape(signature.get_array(name), unit.shape)
            mass_changes = np.diag(unit.ravel()).reshape(unit.size, *aligned_shape).sum(-1)
            mass_changes = np.moveaxis(mass_changes, 0, -1)
            columns.append(sign * np.broadcast_to(mass_changes, (*batch_shape, unit.size)))
        constraints = np.concatenate(columns, axis=-1)
        return orth(constraints.reshape(-1, constraints.shape[-1]).T)

    def project_to_equal_mass(self, vectors: Arrays) -> Arrays:
        """Derivatives in a and b are defined only along directions that keep the masses equal."""
        if not all(name in vectors and vectors[name].size for name in WEIGHT_NAMES):
            return vectors
        a, b, basis = vectors["a"], vectors["b"], self._mass_imbalance_basis
        joined = np.concatenate([a.ravel(), b.ravel()])
        new_a, new_b = np.split(joined - basis @ (basis.T @ joined), [a.size])
        return vectors | {"a": new_a.reshape(a.shape), "b": new_b.reshape(b.shape)}

    def compute_expected(self, derivative_mode: str, output_names: Iterable[str]) -> Arrays:
        """The true derivative, for an implementation that returns only these outputs."""
        operation, arguments = self.oracle.operation, self.oracle.arguments
        cotangents = {name: self.cotangents[name] for name in output_names}
        if derivative_mode == DerivativeMode.REVERSE:
            return operation.compute_vjp(arguments, cotangents)
        if derivative_mode == DerivativeMode.SECOND:
            return operation.compute_hvp(arguments, cotangents, self.tangents)
        tangents = operation.compute_jvp(arguments, self.tangents)
        return {name: tangents[name] for name in cotangents}

    def check_accuracy(
        self, derivative_mode: str, actual: Arrays, expected: Arrays, strict: bool
    ) -> Iterator[Check]:
        oracle, dtype = self.oracle, self.call.dtype
        is_forward = derivative_mode == DerivativeMode.FORWARD
        order = 2 if derivative_mode == DerivativeMode.SECOND else 1
        accuracy = bounds.get_derivative_bound(oracle.accuracy, order, dtype)
        if not strict and oracle.is_transport and not oracle.sweeps:
            accuracy *= bounds.get_unrolling_factor(oracle.tol)
        scales = self.output_weights if is_forward else self.argument_units
        errors, magnitudes = {}, {}
        for name, derivative in actual.items():
            nan_mask = np.isnan(expected[name])
            yield from self._check_special_values(derivative_mode, name, derivative, nan_mask)
            # Autodiff of a port's sweeps gives the one-sided derivative at a zero weight.
            if name in WEIGHT_NAMES and not is_forward and (strict or not oracle.sweeps):
                yield from self._check_padding(derivative_mode, name, derivative)
            if is_forward or name in self.wrt:
                errors[name] = np.where(nan_mask, 0, derivative - expected[name]) * scales[name]
                magnitudes[name] = abs(np.where(nan_mask, 0, expected[name]) * scales[name])
        problem_count = oracle.problem.eps.size if oracle.is_transport else 1
        for name, error in self.project_to_equal_mass(errors).items():
            check_name = f"{_CHECK_NAME_PREFIXES[derivative_mode]} {name}"
            if self._is_elementwise:
                limit = accuracy * magnitudes[name] + bounds.get_underflow_allowance(dtype)
                yield find_worst_entry(check_name, abs(error), limit)
                continue
            limit = accuracy * (problem_count + magnitudes[name].sum())
            if strict and (derivative_mode, name) in _PLAN_DERIVATIVES:
                limit = min(limit, self._get_relative_limit(magnitudes[name].sum(), problem_count))
            yield find_worst_entry(check_name, abs(error).sum(), limit)

    def _check_special_values(
        self, derivative_mode: str, name: str, derivative: np.ndarray, nan_mask: np.ndarray
    ) -> Iterator[Check]:
        """`nan_mask` is true where the reference's derivative is NaN."""
        prefix = _CHECK_NAME_PREFIXES[derivative_mode]
        if derivative_mode == DerivativeMode.REVERSE and nan_mask.any():
            propagates_nan = np.isnan(derivative[nan_mask]).any()
            message = f"a NaN input leaves the {prefix} {name} finite"
            yield from check_rule("NaN lost", propagates_nan, message)
        is_valid = np.isfinite(derivative) | nan_mask
        yield from check_rule("not finite", is_valid, f"the {prefix} {name} has NaN or inf")

    def _check_padding(
        self, derivative_mode: str, name: str, derivative: np.ndarray
    ) -> list[Check]:
        is_zero = derivative[(self.call.arrays[name] == 0) & np.isfinite(derivative)] == 0
        message = f"the {_CHECK_NAME_PREFIXES[derivative_mode]} a zero weight of {name} is not 0"
        return check_rule("padding", is_zero, message)

    def _get_relative_limit(self, magnitude: float, problem_count: int) -> float:
        oracle, dtype = self.oracle, self.call.dtype
        if not oracle.is_transport or oracle.sweeps:
            return np.inf
        bound = oracle.transport_bounds
        rounding = np.nanmax(bound.optimality - bound.residual, initial=0)
        rounding += rules.MACHINE_EPSILON[dtype]
        return bounds.get_plan_derivative_bound(
            magnitude, problem_count, rounding, oracle.tol, dtype
        )
