"""The specification's outputs for one call, and the bounds on a correct implementation's error."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sinkspec.conformance.cases.case import TRANSPORT_DISTANCE_OPTIONS, OperationCall
from sinkspec.conformance.checks.families import Family, get_family
from sinkspec.conformance.checks.port_variants import compute_output_distance, find_nearest_sweeps
from sinkspec.spec import alignment, bounds, costs, loss, rules, transport
from sinkspec.spec.arrays import divide_or_zero
from sinkspec.spec.operations import Arrays
from sinkspec.spec.problem import Problem, build_problem
from sinkspec.spec.result import SinkhornResult, Status
from sinkspec.spec.transport_gradients import sinkhorn_vjp
from sinkspec.spec.variants import SweepVariant

_STOPPING_OPTIONS = ("tol", "max_iter")


def _compute_transport_distance(f: np.ndarray, g: np.ndarray) -> np.ndarray:
    return transport.sinkhorn(costs.cosine_cost(f, g), **TRANSPORT_DISTANCE_OPTIONS).transport_cost


def _compute_transport_distance_vjp(cotangent: np.ndarray, f: np.ndarray, g: np.ndarray) -> Arrays:
    cost = costs.cosine_cost(f, g)
    gradients = sinkhorn_vjp({"transport_cost": cotangent}, cost, **TRANSPORT_DISTANCE_OPTIONS)
    return costs.cosine_cost_vjp(gradients["cost"], f, g)


class Oracle:
    """Each property is computed on first use and cached."""

    def __init__(self, call: OperationCall, variant: SweepVariant | None = None) -> None:
        """`variant` is by default the one that the call's traits declare."""
        self.call, self.operation = call, call.reference_operation
        self.family, self.is_transport = get_family(call.signature), call.signature.is_transport
        self.tol = call.options.get("tol") or bounds.get_default_tol(call.dtype)
        self.sweeps = call.options.get("sweeps")
        traits = call.traits
        self.variant = variant or SweepVariant(
            column_first=traits.column_first,
            added_constant=traits.added_constant,
            half_sweep=traits.half_sweep and bool(self.sweeps),
            starts_from_weights=traits.starts_from_weights,
        )
        self.converges_with_constant = not self.sweeps and self.variant.added_constant is not None

    def match_port_outputs(self, outputs: Arrays) -> "Oracle":
        """The oracle for a port that returned `outputs`, which may be this one.

        A port may start its sweeps at 0 or at 1 on padding. One that converges with an added
        constant may update either side first, and stop at any sweep after it has converged.
        """
        if not self.is_transport or self.call.traits.malformed:
            return self
        problem, variant = self.problem, self.variant
        shapes = dict.fromkeys(("transport_cost", "objective"), problem.eps.shape)
        shapes["plan"] = problem.cost.shape
        outputs = {name: x for name, x in outputs.items() if x.shape == shapes.get(name)}
        with np.errstate(all="ignore"):
            if self.converges_with_constant:
                return Oracle(self.call, self._find_converged_variant(outputs))
            if not self.sweeps or (problem.a if variant.column_first else problem.b).all():
                return self
            return min(
                [self, Oracle(self.call, replace(variant, starts_padding_at_one=True))],
                key=lambda x: compute_output_distance(outputs, x.reference.plan, problem).sum(),
            )

    def _find_converged_variant(self, outputs: Arrays) -> SweepVariant:
        problem, variant, searches = self.problem, self.variant, []
        tol = self.tol + bounds.get_summation_bound(sum(problem.cost.shape[-2:]), self.call.dtype)
        for column_first in (variant.column_first, not variant.column_first):
            ordered = replace(variant, column_first=column_first)
            searches.append(find_nearest_sweeps(problem, ordered, outputs, tol, tol / 4))
            if (searches[-1].distance <= tol / 2).all():
                break
        return min(searches, key=lambda search: search.distance.sum()).variant

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The reference's arguments. It takes no stopping options and no initial values."""
        if not self.is_transport:
            return self._given_arguments
        arguments = self._given_arguments | {"variant": self.variant}
        if self.converges_with_constant:
            is_known = self.variant.sweep_counts is not None
            variant: Any = self.variant if is_known else self._find_converged_variant({})
            arguments |= {"variant": variant, "sweeps": int(variant.sweep_counts.max(initial=1))}
        return arguments

    @cached_property
    def _given_arguments(self) -> dict[str, Any]:
        call = self.call
        initial_values = [spec.name for spec in call.signature.arrays if not spec.is_differentiable]
        arguments = {
            name: value
            for name, value in {**call.options, **call.arrays}.items()
            if name not in (*_STOPPING_OPTIONS, *initial_values)
        }
        if self.is_transport:
            arguments["mass_tolerance"] = rules.get_mass_tolerance([call.dtype])
        if call.uses_transport_distance:
            arguments["distance"] = loss.Distance(
                _compute_transport_distance, _compute_transport_distance_vjp
            )
        return arguments

    @cached_property
    def _outputs_or_error(self) -> Arrays | ValueError | TypeError:
        try:
            return self.operation.compute_outputs(self.arguments)
        except (ValueError, TypeError) as error:
            return error

    @property
    def validation_error(self) -> str | None:
        """Why the specification rejects the shapes or options, if it does."""
        outcome = self._outputs_or_error
        return str(outcome) if isinstance(outcome, Exception) else None

    @property
    def expected(self) -> Arrays:
        if isinstance(self._outputs_or_error, Exception):
            raise self._outputs_or_error
        return self._outputs_or_error

    @property
    def reference(self) -> transport.Result:
        return SinkhornResult(**self.expected)

    @cached_property
    def solvable_mask(self) -> np.ndarray:
        """Which transport problems have a solution that this call can reach."""
        if self.sweeps:
            return self.reference.status < Status.INVALID_COST
        if self.converges_with_constant:
            return transport.solve_problem(self.problem).converged
        return self.reference.converged & (not self.call.traits.exhausts_max_iter)

    @property
    def has_unsolvable_problem(self) -> bool:
        return self.is_transport and not self.solvable_mask.all()

    @cached_property
    def problem(self) -> Problem:
        arguments = self._given_arguments
        if self.family is Family.FEATURE_TRANSPORT:
            arguments = alignment.to_transport_arguments(**arguments)
        return build_problem(
            arguments["cost"],
            arguments.get("a"),
            arguments.get("b"),
            eps=arguments["eps"],
            mass_tolerance=arguments["mass_tolerance"],
        )

    def compute_residual(self, plan: np.ndarray) -> np.ndarray:
        """The distance from the marginals at which the declared iteration converges."""
        problem = self.problem
        if self.converges_with_constant:
            a, b = self.reference.plan.sum(-1), self.reference.plan.sum(-2)
            error = abs(plan.sum(-1) - a).sum(-1) + abs(plan.sum(-2) - b).sum(-1)
            return divide_or_zero(error, problem.total_mass)
        return transport.compute_residual(plan, problem)

    @cached_property
    def transport_bounds(self) -> bounds.TransportBounds:
        cost_error = 0.0
        if self.family is Family.FEATURE_TRANSPORT:
            largest_cost = np.asarray(self.problem.finite_cost.max(initial=0))
            cost_error = self._get_cost_bound(self.cost_op, largest_cost)
        return bounds.get_transport_bounds(
            self.problem, self.reference, self.call.dtype, self.tol, self.sweeps, cost_error
        )

    @cached_property
    def accuracy(self) -> float:
        """The bound on the values' relative error, from which that of the derivatives follows."""
        call, arrays = self.call, self.call.arrays
        if self.is_transport:
            return float(np.nanmax(self.transport_bounds.plan, initial=0))
        if self.family is Family.ELEMENTWISE_LOSS:
            x, y = (arrays[name] for name in call.signature.required_names)
            return bounds.get_loss_bound(x, y, call.dtype)
        if self.family is Family.PAIRWISE_COST:
            return self._get_cost_bound(call.op, np.ones(()))
        distance = self.arguments.get("distance", call.signature.options["distance"])
        x, y = loss.compute_triplet_distances(**arrays, distance=distance)
        cost_op = "cosine_cost" if call.uses_transport_distance else f"{distance}_cost"
        return bounds.get_triplet_bound(x, y, cost_op, self.feature_count, call.dtype)

    @cached_property
    def entry_bounds(self) -> np.ndarray:
        """The bound on the absolute error of each entry of a loss or a cost."""
        call = self.call
        expected = self.expected[call.primary_output_name]
        if self.family is Family.PAIRWISE_COST:
            return bounds.get_cost_bound(call.op, expected, self.feature_count, call.dtype)
        return self.accuracy * abs(expected) + bounds.get_underflow_allowance(call.dtype)

    @property
    def feature_count(self) -> int:
        return self.call.signature.resolve_sizes(self.call.array_shapes).dimensions["D"]

    @property
    def cost_op(self) -> str:
        """The cost that an operation on features computes."""
        return f"{self.call.options.get('distance', 'cosine')}_cost"

    def _get_cost_bound(self, cost_op: str, cost: np.ndarray) -> float:
        return float(bounds.get_cost_bound(cost_op, cost, self.feature_count, self.call.dtype))
