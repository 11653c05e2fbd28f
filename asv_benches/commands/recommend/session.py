"""Measures several implementations within a time limit, in worker processes.

Each backend has its own process, and so has a port. Import times are then real, and an
implementation that crashes or times out does not end the run.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from sinkspec.asv_benches.baselines.catalog import list_baselines
from sinkspec.asv_benches.baselines.selection import CallLimits, select_baselines
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import frameworks, timing, worker_process
from sinkspec.asv_benches.measurement.executor import LocalExecutor, NotTimedError
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.pipeline import (
    Benchmark,
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import (
    CallTimeoutError,
    MeasurementWorker,
    WorkerCall,
    WorkerExecutor,
)
from sinkspec.asv_benches.measurement.worker_process import FrameworkInfo
from sinkspec.conformance.execution.worker import WorkerSupervisor

VerifierT = TypeVar("VerifierT", bound=Verifier)
Workers = WorkerSupervisor[MeasurementWorker]

PORT_WORKER = "port"
# Fractions of the time limit at which each phase must end.
_REFERENCE_END, _PREPARATION_END, _TIMING_END = 0.5, 0.72, 0.9
_MAX_FIRST_CALL_FRACTION = 0.3
_IMPORT_TIMEOUT = 60.0
_NO_TIME_LEFT = "no time was left; increase --time-limit"


class _Deadline(NamedTuple):
    start: float
    time_limit: float

    def get_remaining(self, fraction: float = 1) -> float:
        """The seconds until this fraction of the time limit has passed."""
        return self.start + fraction * self.time_limit - time.perf_counter()

    def get_first_call_timeout(self, phase_end: float) -> float:
        return round(
            min(self.get_remaining(phase_end), _MAX_FIRST_CALL_FRACTION * self.time_limit), 1
        )


@dataclass
class Candidate:
    """One of sinkspec's implementations or a port, on one device and one task."""

    implementation: Implementation
    device: str
    verifier: Verifier
    import_seconds: float | None = None
    benchmark: Benchmark = field(init=False)

    def __post_init__(self) -> None:
        self.benchmark = Benchmark.from_implementation(self.implementation)

    @property
    def uses_inductor(self) -> bool:
        return (self.implementation.backend, self.implementation.mode) == ("torch", "compiled")

    @property
    def worker_name(self) -> str:
        """Inductor may time out and a port may crash, which must not lose the others' calls."""
        if self.implementation.kind == "port":
            return PORT_WORKER
        return "inductor" if self.uses_inductor else self.implementation.backend


def import_backend(
    workers: Workers, backend: str, worker_name: str = ""
) -> FrameworkInfo | Measurement:
    """Returns a failed measurement if the backend cannot be imported."""
    try:
        return workers.get_worker(worker_name or backend).describe_framework(
            backend, _IMPORT_TIMEOUT
        )
    except NotTimedError as error:
        return Measurement(name=backend, status=Status.FAILED, note=error.note)


def _select_baselines_in_worker(verifier: Verifier, backend: str, device: str) -> list[Measurement]:
    """Stores each selected baseline's call under its name and device."""
    frameworks.restrict_pot_imports([backend])
    frameworks.load_framework(backend)
    baselines = list_baselines(verifier.task, backend, device)
    limits = CallLimits(max_seconds=1.0, max_seconds_if_fastest=2.0)
    benchmarks = select_baselines(baselines, verifier, LocalExecutor(device), limits)
    for benchmark in benchmarks:
        benchmark.measurement.device = device
        if benchmark.call:
            worker_process.PREPARED_CALLS[benchmark.measurement.name, device] = benchmark.call
    timing.wait_until_idle()
    return [benchmark.measurement for benchmark in benchmarks]


def _has_lost_worker(benchmark: Benchmark) -> bool:
    return isinstance(benchmark.call, WorkerCall) and not benchmark.call.worker.is_alive


def _load_references(verifiers: Sequence[VerifierT]) -> list[VerifierT]:
    return [verifier.load_references() for verifier in verifiers]


class Session:
    """The time limit starts when this is created."""

    def __init__(self, workers: Workers, time_limit: float) -> None:
        self.workers, self.deadline = workers, _Deadline(time.perf_counter(), time_limit)

    def load_references(self, verifiers: Sequence[VerifierT]) -> list[VerifierT]:
        """Returns copies of `verifiers` whose references a worker has computed."""
        try:
            with MeasurementWorker() as worker:
                timeout = round(self.deadline.get_remaining(_REFERENCE_END), 1)
                return worker.run_function(_load_references, verifiers, timeout=timeout)
        except CallTimeoutError as error:
            raise MeasurementError(
                f"float64 reference: {error}; increase --time-limit, or use part of the batch"
            ) from None
        except NotTimedError as error:
            raise MeasurementError(error.note) from None

    def prepare_candidate(self, candidate: Candidate, phase_end: float = _PREPARATION_END) -> None:
        implementation, device = candidate.implementation, candidate.device
        # A repeated preparation finds warm caches, so the first one's time is kept.
        first_call_seconds = candidate.benchmark.measurement.first_call_seconds
        if (timeout := self.deadline.get_first_call_timeout(phase_end)) < 1:
            candidate.benchmark.reject(Status.NOT_RUN, _NO_TIME_LEFT)
        else:
            worker = self.workers.get_worker(candidate.worker_name)
            backward = candidate.verifier.task.backward
            key = implementation.name, device, backward
            executor = WorkerExecutor(worker, device, self.deadline.time_limit, key, timeout)
            with candidate.benchmark.record_failure():
                # A new worker's import must not use up the first call's timeout.
                worker.describe_framework(implementation.backend, timeout)
                candidate.benchmark = prepare_benchmark(
                    implementation, candidate.verifier, executor, probes_caching=not backward
                )
            if isinstance(failure := candidate.benchmark.failure, CallTimeoutError):
                note = f"first call: {failure}; increase --time-limit"
                candidate.benchmark.reject(Status.NOT_RUN, note)
        measurement = candidate.benchmark.measurement
        measurement.device, measurement.import_seconds = device, candidate.import_seconds
        measurement.first_call_seconds = first_call_seconds or measurement.first_call_seconds

    def prepare_baselines(self, verifier: Verifier, backend: str, device: str) -> list[Benchmark]:
        note = _NO_TIME_LEFT
        if (timeout := self.deadline.get_first_call_timeout(_PREPARATION_END)) > 1:
            worker = self.workers.get_worker(f"{backend} baselines")
            try:
                measurements = worker.run_function(
                    _select_baselines_in_worker, verifier, backend, device, timeout=timeout
                )
            except NotTimedError as error:
                note = f"{error}; increase --time-limit"
            else:
                benchmarks = list(map(Benchmark, measurements))
                for benchmark in benchmarks:
                    if benchmark.measurement.status is Status.TIMED:
                        key = benchmark.measurement.name, device
                        benchmark.call = WorkerCall(worker, key, self.deadline.time_limit)
                return benchmarks
        name, status = f"baselines on {backend}", Status.NOT_RUN
        return [
            Benchmark(
                Measurement(name=name, backend=backend, device=device, status=status, note=note)
            )
        ]

    def _needs_sample(self, measurement: Measurement) -> bool:
        """After the timing phase, only the first sample, or the first few of a short call."""
        samples = measurement.samples
        is_essential = not samples or (
            len(samples) < timing.MIN_SAMPLE_COUNT and samples[0] < timing.LONG_CALL_SECONDS
        )
        return is_essential or self.deadline.get_remaining(_TIMING_END) > 0

    def _measure_memory(self, benchmark: Benchmark) -> None:
        """Only if there is time. A failure leaves the ranking as it is."""
        call, measurement = benchmark.call, benchmark.measurement
        remaining = self.deadline.get_remaining()
        if isinstance(call, WorkerCall) and remaining > 1 + 2 * max(measurement.samples):
            with suppress(NotTimedError):
                measurement.memory_bytes = call._replace(timeout=remaining).measure_memory()

    def measure_all(self, candidates: Sequence[Candidate], others: Sequence[Benchmark]) -> None:
        """Times the prepared candidates and the other benchmarks, then measures their memory."""
        for candidate in candidates:
            if _has_lost_worker(candidate.benchmark):  # a later call in the same process ended it
                self.prepare_candidate(candidate, _TIMING_END)
        benchmarks = [*(candidate.benchmark for candidate in candidates), *others]
        time_benchmarks(benchmarks, TimingConfig(round_count=15), self._needs_sample)
        for benchmark in benchmarks:
            self._measure_memory(benchmark)
