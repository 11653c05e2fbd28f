"""The code that the gate and the history follow from revision to revision."""

from collections.abc import Sequence
from typing import NamedTuple

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
from sinkspec.asv_benches.errors import MeasurementError, select_names
from sinkspec.asv_benches.measurement import frameworks
from sinkspec.asv_benches.measurement.executor import NotTimedError
from sinkspec.asv_benches.measurement.implementation import (
    Implementation,
    create_sinkspec_implementation,
)
from sinkspec.asv_benches.measurement.ports.call import create_port_implementation
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.worker import MeasurementWorker
from sinkspec.conformance.execution.environment import DEVICES

_IMPORT_TIMEOUT = 120.0


class TrackedCode(NamedTuple):
    """sinkspec's backends, or the user's function that `selection` has, on one framework."""

    backends: Sequence[str] = ()
    selection: WorkloadSelection = WorkloadSelection()
    device: str = "cpu"

    @property
    def impl(self) -> str | None:
        return self.selection.port and self.selection.port.source

    def create_implementation(self, backend: str, engine: str, mode: str) -> Implementation:
        if port := self.selection.port:
            return create_port_implementation(port, backend, mode)
        return create_sinkspec_implementation(backend, engine, mode)

    def build_tasks(self, names: Sequence[str] = ()) -> dict[str, Task]:
        """The tracked workloads with these `names`, by default all, or the user's own problem."""
        known = workloads.get_tracked_workloads(self.selection.op)
        return self.selection.build_tasks(self.selection.select_workloads(names, known))

    def resolve_backends(self, revisions: Sequence[Revision]) -> list[str]:
        """Returns the backends to measure, or raises if these revisions cannot be measured."""
        select_names("device", [self.device], DEVICES)
        if self.impl:
            _check_port_source(self.impl, revisions)
        elif others := [revision.label for revision in revisions if not revision.is_sinkspec]:
            raise MeasurementError(f"{others[0]} is not sinkspec; name your function with --impl")
        framework = self.selection.framework
        backends = frameworks.select_backends(self.backends or ([framework] if framework else ()))
        if self.device == "cpu":
            return backends
        usable = [backend for backend in backends if _has_device(backend, self.device)]
        unusable = [backend for backend in backends if backend not in usable]
        if not usable or (unusable and self.backends):
            raise frameworks.create_missing_device_error(self.device, unusable)
        return usable


def _check_port_source(source: str, revisions: Sequence[Revision]) -> None:
    if source.startswith(("/", "../")) or ":" not in source:
        raise MeasurementError(
            "--impl must be FILE.py:FUNC, with the path from the repository's root, "
            f"or module:func; got {source!r}"
        )
    file = source.rpartition(":")[0]
    if file.endswith(".py") and not any((r.source_tree / file).is_file() for r in revisions):
        labels = " or ".join(revision.label for revision in revisions)
        raise MeasurementError(f"no such file: {file}, in {labels}")


def _has_device(backend: str, device: str) -> bool:
    try:
        with MeasurementWorker() as worker:
            info = worker.describe_framework(backend, _IMPORT_TIMEOUT)
    except NotTimedError as error:
        raise MeasurementError(f"cannot load {backend}: {error}") from None
    return device in info.device_names
