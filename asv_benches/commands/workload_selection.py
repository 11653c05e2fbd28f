"""What a command measures: whose code, and on which problems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sinkspec.asv_benches.errors import MeasurementError, select_names
from sinkspec.asv_benches.measurement.ports.binding import PortSpec
from sinkspec.asv_benches.measurement.ports.verification import PortVerifier
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.workloads import Workloads
from sinkspec.conformance.cases.case import WEIGHT_NAMES, OperationCall
from sinkspec.conformance.conventions import batches, domain
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.port_function import get_array_names
from sinkspec.conformance.port_inputs import PortOptions, adapt_call, apply_convention
from sinkspec.conformance.ports import Port, run_port_check
from sinkspec.conformance.runner import ProgressCallback
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import CheckResults
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.roles import has_optional_batch_axis
from sinkspec.spec.problem import fill_weights


@dataclass(frozen=True)
class WorkloadSelection:
    """By default, sinkspec on the standard workloads of every operation."""

    op: str | None = None
    intent: PortOptions = field(default_factory=PortOptions)
    """The port's or, without one, the options with which sinkspec is called."""
    port: PortSpec | None = None
    framework: str | None = None
    """The port's."""
    user_calls: Mapping[str, OperationCall] = field(default_factory=dict)
    """The user's own problem under its name, which replaces the standard workloads."""
    eps: float | None = None
    dtype: str | None = None
    """These two replace those of the standard workloads."""

    @property
    def convention(self) -> Convention | None:
        return self.port and self.port.convention

    @property
    def is_standard(self) -> bool:
        """Whether the workloads are the standard ones, with their own options."""
        overrides = self.user_calls, self.convention, self.eps is not None, self.dtype
        return self.intent == PortOptions() and not any(overrides)

    def select_workloads(self, names: Sequence[str], known: Workloads) -> Workloads:
        """Validates the values of `--workload`. By default it selects all."""
        if names and self.user_calls:
            raise MeasurementError("--workload selects standard workloads; omit it with your own")
        return {name: known[name] for name in select_names("workload", names, known)}

    def build_tasks(self, standard_workloads: Workloads) -> dict[str, Task]:
        """The user's problem, or else those of the workloads that stay distinct once adapted."""
        if self.user_calls:
            return {name: self._build_task(call) for name, call in self.user_calls.items()}
        tasks: dict[str, tuple[str, Task]] = {}
        for name, build_task in standard_workloads.items():
            standard = build_task()
            task = self._build_task(self._adapt_call(standard.to_call()))
            task = replace(task, backward=standard.backward)
            tasks.setdefault(task.compute_digest(), (name, task))
        return dict(tasks.values())

    def create_verifier(
        self, name: str, task: Task, backward: bool, **port_options: Any
    ) -> Verifier | None:
        """None for a gradient that the port declares it does not have.

        `port_options` are those of `PortVerifier`.
        """
        task = task.to_backward() if backward else task.to_forward()
        cache_name = None if self.user_calls else f"{name}.{'gradient' if backward else 'value'}"
        if not self.port:
            return Verifier(task, cache_name)
        if backward and self.port.grad == "none":
            return None
        if self.convention and self.convention.returns.roles and task.signature.is_transport:
            if not (output := self.port.select_output(self.convention.returns.roles, backward)):
                return None
            task = replace(task, output=output)
        return PortVerifier(task, cache_name and f"port.{cache_name}", **port_options)

    def check_port(
        self, framework: str, device: str, progress: ProgressCallback | None = None
    ) -> CheckResults:
        """Runs the core cases, as `sinkspec check` does in the working directory."""
        source = self.port.source if self.port else ""
        try:
            port = Port(source, self.op or "", framework, self.intent, self.convention)
            return run_port_check(port, CaseSelection("core", device=device), progress=progress)
        except CannotRunError as error:  # a worker would shorten its message
            raise MeasurementError(str(error)) from None

    def _adapt_call(self, call: OperationCall) -> OperationCall:
        """A standard workload with this eps and dtype, and within the convention's domain."""
        convention = self.convention
        dtype = self.dtype or (convention and convention.domain.dtype) or call.dtype
        call = replace(call, dtype=dtype).replace_arrays(**call.arrays)
        if self.eps is not None and call.signature.is_transport:
            call = replace(call, options={**call.options, "eps": self.eps})
        if not convention:
            return call
        if self.eps is not None and convention.has_fixed_eps and self.eps != convention.eps:
            raise MeasurementError(f"the port solves only at eps {convention.eps:g}")
        if not (adapted := adapt_call(convention, call.replace_traits(wrt=()))):
            raise MeasurementError(f"the port accepts only {convention.domain.dtype}, not {dtype}")
        if call.op != "sinkhorn" or not (batch_shape := batches.get_batch_shape(adapted)):
            return adapted
        # Problems that became square are larger, and fewer of them keep the workload's size.
        count = batch_shape[0] * call.arrays["cost"].size // adapted.arrays["cost"].size
        count = min(max(count, convention.domain.min_batch_size or 1), batch_shape[0])
        return batches.resize_batch(adapted, count)

    def _build_task(self, call: OperationCall) -> Task:
        if self.port:
            return Task.from_call(self._prepare_port_call(call))
        if call.signature.is_transport:
            defaults = vars(PortOptions())
            given = {name: x for name, x in vars(self.intent).items() if x != defaults[name]}
            call = replace(call, options={**call.options, **given})
        return Task.from_call(call)

    def _prepare_port_call(self, call: OperationCall) -> OperationCall:
        """With the port's options, every array that it receives, and at most one batch axis."""
        convention = self.convention
        if convention:
            _require_domain(convention, call, check_batch=False)
            call = apply_convention(convention, call)
            if set(get_array_names(convention)) - set(call.arrays):
                call = _add_weights(call)
        else:
            call = self.intent.apply_options(call, "core")
        batch_kind = convention.domain.batch if convention else "any"
        is_batchable = has_optional_batch_axis(call.signature)
        if is_batchable and (batches.get_batch_shape(call) or batch_kind == "one_axis"):
            call = batches.flatten_batch(call)
        if convention and not (is_batchable and batch_kind == "none"):  # that one is looped over
            _require_domain(convention, call, check_batch=True)
        return call


def _require_domain(convention: Convention, call: OperationCall, check_batch: bool) -> None:
    if violation := domain.find_domain_violation(convention, call, check_batch):
        raise MeasurementError(f"the problem is outside the convention's domain: {violation}")


def _add_weights(call: OperationCall) -> OperationCall:
    task = Task.from_call(call)
    weights = fill_weights(task.problem_shape, *map(call.arrays.get, WEIGHT_NAMES))
    return call.replace_arrays(
        **{
            name: np.broadcast_to(x, (*task.batch_shape, x.shape[-1]))
            for name, x in zip(WEIGHT_NAMES, weights, strict=True)
        }
    )
