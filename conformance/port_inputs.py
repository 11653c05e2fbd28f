"""Adapts cases to a port, which takes no options, needs all weights, and may take no batch."""

from dataclasses import dataclass, replace

import numpy as np

from sinkspec.conformance.cases import CASES, Case, OperationCall, filter_cases, get_level_cases
from sinkspec.conformance.cases.case import WEIGHT_NAMES
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.conventions import point_set_cases
from sinkspec.conformance.conventions.batches import (
    broadcast_batch,
    flatten_batch,
    resize_batch,
    select_first_problem,
)
from sinkspec.conformance.conventions.domain import adapt_to_domain
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.port_function import BatchSupport
from sinkspec.conformance.selection import USER_CASE_LABEL, CaseSelection, require_choice
from sinkspec.conformance.storage.convention import MAX_SWEEPS, PORT_GRADS, Convention
from sinkspec.conformance.storage.roles import get_port_array_names, has_optional_batch_axis
from sinkspec.spec import bounds, transport
from sinkspec.spec.problem import fill_weights
from sinkspec.spec.signatures import SIGNATURES

# Backpropagation keeps a copy of the cost for each sweep, and converging may take thousands.
_MAX_DIFFERENTIATED_ENTRY_COUNT = 10**7
_TYPICAL_SWEEP_COUNT = 1000


def _is_port_case(case: Case) -> bool:
    if case.slow or case.traits.malformed:
        return False
    if not set(case.options) <= {"eps"} or case.options.get("eps") == 0:
        return False
    call = case.build_call(case.dtypes[0])
    return set(call.arrays) <= set(get_port_array_names(call.signature))


def select_port_cases(selection: CaseSelection, convention: Convention | None = None) -> list[Case]:
    """The selected cases that a port's parameters can express."""
    cases = list(filter(_is_port_case, get_level_cases(selection.level, selection.op)))
    if convention and convention.has_point_sets:
        cases += point_set_cases.CASES
    return filter_cases(cases, selection.patterns)


def list_case_names() -> list[str]:
    """Every name that a test may have, for a file of known failures."""
    user_names = [f"{op}/{USER_CASE_LABEL}" for op in SIGNATURES]
    return [*CASES, *(case.name for case in point_set_cases.CASES), *user_names]


@dataclass(frozen=True)
class PortOptions:
    """How a port is meant to differ from the operation's defaults."""

    tol: float | None = None
    """The residual at which it stops. The dtype's default applies where that is larger."""
    sweeps: int | None = None
    grad: str = "exact"
    """Or "fixed_plan"; "objective", if only that output has a gradient; or "none"."""

    @classmethod
    def from_convention(cls, convention: Convention) -> "PortOptions":
        iteration = convention.iteration
        return cls(iteration.tol, int(iteration.sweeps or 0) or None, convention.grad)

    def override_convention(self, convention: Convention) -> Convention:
        """`convention`, with each of these options that is not the default."""
        self.validate_for(convention.op)
        iteration = replace(convention.iteration, tol=self.tol or convention.iteration.tol)
        if self.sweeps and self.sweeps != int(iteration.sweeps or 0):
            sweeps = self.sweeps + (iteration.sweeps or 0) % 1
            iteration = replace(iteration, sweeps=sweeps, max_sweeps=None)
        grad = convention.grad if self.grad == "exact" else self.grad
        return replace(convention, iteration=iteration, grad=grad)

    def validate_for(self, op: str) -> None:
        require_choice("op", op, list(SIGNATURES))
        require_choice("grad", self.grad, PORT_GRADS)
        if self.tol is not None and not 0 < self.tol < 1:
            raise CannotRunError(f"tol must be between 0 and 1, got {self.tol}")
        if self.sweeps is not None and not 1 <= self.sweeps <= MAX_SWEEPS:
            raise CannotRunError(f"sweeps must be from 1 to {MAX_SWEEPS}, got {self.sweeps}")
        if SIGNATURES[op].is_transport:
            return
        transport_ops = " and ".join(k for k, each in SIGNATURES.items() if each.is_transport)
        if self.tol is not None or self.sweeps is not None:
            raise CannotRunError(f"tol and sweeps are for {transport_ops}, not for {op}")
        if self.grad in ("fixed_plan", "objective"):
            raise CannotRunError(f"grad {self.grad!r} is for {transport_ops}, not for {op}")

    def apply_options(self, call: OperationCall, level: str) -> OperationCall:
        """`call` with the options that the port implies, and the weights that it needs."""
        signature = call.signature
        if not signature.is_transport:
            return call
        options = {
            "eps": call.options.get("eps", signature.options.get("eps")),
            "tol": max(self.tol or 0, bounds.get_default_tol(call.dtype)),
            "sweeps": self.sweeps,
            "grad": "fixed_plan" if self.grad == "fixed_plan" else "exact",
        }
        call = replace(call, options=options)
        needs_weights = set(WEIGHT_NAMES) <= set(get_port_array_names(signature))
        return _fill_weights(call, level) if needs_weights else call


def _get_max_differentiated_size(call: OperationCall) -> int:
    sweep_count = min(call.options["sweeps"] or _TYPICAL_SWEEP_COUNT, _TYPICAL_SWEEP_COUNT)
    return _MAX_DIFFERENTIATED_ENTRY_COUNT // sweep_count


def _fill_weights(call: OperationCall, level: str) -> OperationCall:
    cost, given_weights = call.arrays["cost"], [call.arrays.get(name) for name in WEIGHT_NAMES]
    if call.traits.wrt == () or cost.size > _get_max_differentiated_size(call):
        call = call.replace_traits(wrt=())
    elif level == "core" or any(weights is None for weights in given_weights):
        call = call.replace_traits(wrt=("cost",))
    a, b = fill_weights(cost.shape, *given_weights)
    return broadcast_batch(call.replace_arrays(a=a, b=b))


def apply_convention(
    convention: Convention, call: OperationCall, level: str = "core"
) -> OperationCall:
    """`call` with the options and traits from which the oracle follows the convention.

    The problem is unchanged, except that omitted weights are written out.
    """
    call = PortOptions.from_convention(convention).apply_options(call, level)
    declared = {"distance": convention.distance, "reduction": convention.reduction}
    call = replace(call, options={**call.options, **{k: v for k, v in declared.items() if v}})
    if not call.signature.is_transport:
        return call
    iteration, wrt = convention.iteration, call.traits.wrt
    if any(convention.get_weight_kind(side) != "any" for side in WEIGHT_NAMES) and wrt != ():
        wrt = call.signature.required_names
    variant_traits = {
        "half_sweep": iteration.has_half_sweep,
        "starts_from_weights": iteration.start == "weights",
    }
    call = call.replace_traits(
        wrt=wrt,
        potentials=False,  # their derivatives depend on a gauge, which a port chooses freely
        column_first=iteration.first == "columns",
        added_constant=convention.deviations.get_added_constant(),
        **{name: True for name, is_set in variant_traits.items() if is_set},
    )
    return _apply_sweep_limit(call, iteration.max_sweeps) if iteration.max_sweeps else call


def _apply_sweep_limit(call: OperationCall, max_sweeps: int) -> OperationCall:
    """A port that cannot reach `tol` within its limit must return exactly that iterate."""
    limited = replace(call, options={**call.options, "sweeps": max_sweeps})
    oracle = Oracle(limited.replace_traits(added_constant=None))
    residuals = np.nan_to_num(transport.compute_residual(oracle.reference.plan, oracle.problem))
    if (residuals > oracle.tol).all():
        return limited
    # The easy problems of this batch may stop sooner than the others, or may not.
    tol = max(oracle.tol, 1.01 * float(residuals.max(initial=0)))
    return replace(call, options={**call.options, "tol": tol})


def adapt_call(
    convention: Convention, call: OperationCall, level: str = "core"
) -> OperationCall | None:
    """A similar call within the convention's domain, with its options and traits.

    None only for a dtype outside the domain, or for an empty batch that the port cannot receive.
    """
    filled = PortOptions.from_convention(convention).apply_options(call, level)
    if (adapted := adapt_to_domain(convention, filled)) is None:
        return None
    cost = adapted.arrays.get("cost")
    if cost is not None and cost.ndim == 3 and cost.size and adapted.traits.wrt != ():
        # A batch that became larger by becoming square must still have its gradients checked.
        size = max(_get_max_differentiated_size(adapted) // cost[0].size, 2)
        adapted = resize_batch(adapted, size) if size < len(cost) else adapted
    return apply_convention(convention, adapted, level)


def adapt_batch(call: OperationCall, support: BatchSupport) -> OperationCall | None:
    """`call` with one batch axis or none, if the port accepts only that.

    A port without batches gets a batch's first problem, so an empty batch returns None.
    """
    if not has_optional_batch_axis(call.signature) or (support.single and support.batched):
        return call
    return flatten_batch(call) if support.batched else select_first_problem(call)
