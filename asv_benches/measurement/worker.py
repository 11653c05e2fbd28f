"""Runs calls in worker processes, each on the installed sinkspec or on a revision."""

import os
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sinkspec.asv_benches.measurement import worker_process
from sinkspec.asv_benches.measurement.executor import FirstCall, NotTimedError
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.ports.caching import CachingProbe
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.conformance.execution.worker import (
    Worker,
    WorkerError,
    WorkerSupervisor,
    WorkerTimeoutError,
)

ResultT = TypeVar("ResultT")

_THREAD_COUNT_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "PJRT_NPROC"),
)


class CallTimeoutError(NotTimedError):
    """The worker was killed because a call exceeded its timeout."""


def build_stable_environment(thread_count: int = 1) -> dict[str, str]:
    """The variables with which times repeat best from one process to the next."""
    # By default, whether glibc returns freed arrays to the system depends on each heap's history.
    heap = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    return dict.fromkeys(_THREAD_COUNT_VARIABLES, str(thread_count)) | heap


class MeasurementWorker(Worker):
    """With a `revision`, the process imports that instead of the installed code."""

    def __init__(
        self, revision: Revision | None = None, environment: Mapping[str, str] | None = None
    ) -> None:
        self.revision, variables = revision, os.environ | dict(environment or {})
        if revision and not revision.is_sinkspec:  # for sinkspec itself, see `isolation`
            inherited = filter(None, [variables.get("PYTHONPATH")])
            variables["PYTHONPATH"] = os.pathsep.join(map(str, [*revision.import_path, *inherited]))
        super().__init__(variables, revision.source_tree if revision else None)

    def run_function(
        self, function: Callable[..., ResultT], *arguments: Any, timeout: float
    ) -> ResultT:
        """Like `call_function`, but every failure is raised as a `NotTimedError`."""
        try:
            result = self.call_function(
                worker_process.return_failure, function, *arguments, timeout=timeout
            )
        except WorkerError as error:
            error_type = (
                CallTimeoutError if isinstance(error, WorkerTimeoutError) else NotTimedError
            )
            raise error_type(Status.FAILED, str(error)) from None
        if isinstance(result, NotTimedError):
            raise result
        return result

    def describe_framework(self, backend: str, timeout: float) -> worker_process.FrameworkInfo:
        return self.run_function(worker_process.describe_framework, backend, timeout=timeout)


def supervise_workers(
    revision: Revision | None = None, environment: Mapping[str, str] | None = None
) -> WorkerSupervisor[MeasurementWorker]:
    return WorkerSupervisor(partial(MeasurementWorker, revision, environment))


class WorkerCall(NamedTuple):
    """A `PreparedCall` that a worker stores under `key`."""

    worker: MeasurementWorker
    key: Hashable
    timeout: float

    def measure_sample(self, duration: float, use_minimum: bool) -> float:
        return self.worker.run_function(
            worker_process.measure_sample, self.key, duration, use_minimum, timeout=self.timeout
        )

    def measure_memory(self) -> int | None:
        return self.worker.run_function(
            worker_process.measure_memory, self.key, timeout=self.timeout
        )

    def probe_caching(self, changed_task: Task) -> CachingProbe:
        return self.worker.run_function(
            worker_process.probe_caching, self.key, changed_task, timeout=self.timeout
        )


class WorkerExecutor(NamedTuple):
    """An `Executor`. Its call replaces any that the worker stores under the same `key`."""

    worker: MeasurementWorker
    device: str
    timeout: float
    key: Hashable = None
    first_call_timeout: float | None = None
    """By default `timeout`."""

    def prepare_call(
        self, task: Task, implementation: Implementation
    ) -> tuple[WorkerCall, FirstCall]:
        arguments = self.key, task, implementation, self.device, self.worker.revision
        first_call = self.worker.run_function(
            worker_process.prepare_call, *arguments, timeout=self.first_call_timeout or self.timeout
        )
        return WorkerCall(self.worker, self.key, self.timeout), first_call
