"""Checks a port, and times it beside its replacement on each backend.

`recommend --impl` does this for one problem, and `bench --impl` for several.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.baselines.catalog import has_baselines
from sinkspec.asv_benches.commands.recommend import replacement
from sinkspec.asv_benches.commands.recommend.ranking import select_fastest
from sinkspec.asv_benches.commands.recommend.results import PortSummary
from sinkspec.asv_benches.commands.recommend.session import (
    PORT_WORKER,
    Candidate,
    Session,
    import_backend,
)
from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
from sinkspec.asv_benches.errors import MeasurementError, select_names
from sinkspec.asv_benches.measurement import frameworks, timing
from sinkspec.asv_benches.measurement.implementation import ENGINES, get_default_mode
from sinkspec.asv_benches.measurement.pipeline import Benchmark
from sinkspec.asv_benches.measurement.ports.call import create_port_implementation
from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.asv_benches.measurement.statistics import estimate_ratio
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import supervise_workers
from sinkspec.asv_benches.measurement.worker_process import FrameworkInfo
from sinkspec.conformance.execution.environment import DEVICES
from sinkspec.conformance.runner import ProgressCallback

# On a GPU the default call uses the native engine, which is the slower one.
_DEFAULT_ENGINES = {"cpu": ("auto",), "cuda": ("auto", "fused")}
_LOAD_SAMPLE_SECONDS = 0.3


@dataclass(frozen=True)
class ComparisonOptions:
    backends: Sequence[str] = ()
    """By default all. The port's framework is always included."""
    engines: Sequence[str] = ()
    baseline_backends: Sequence[str] = ()
    device: str = "cpu"
    time_limit: float = 110.0
    """Seconds for each problem, after the check."""


class TaskMeasurements(NamedTuple):
    workload: str
    task: Task
    measurements: list[Measurement]


class PortComparison(NamedTuple):
    summary: PortSummary
    rows: list[TaskMeasurements]
    """Each problem forward and then, if the port has a gradient, backward."""
    infos: dict[str, FrameworkInfo]


def build_default_task(selection: WorkloadSelection) -> dict[str, Task]:
    """The user's problem, or else the one standard workload that best suits the port."""
    name, convention = selection.op or "", selection.convention
    if name == "sinkhorn" and convention and convention.domain.batch == "none":
        name = "sinkhorn-dense"
    return selection.build_tasks({name: workloads.get_tracked_workloads()[name]})


def _create_baseline_verifier(task: Task) -> Verifier | None:
    """For the nearest forward task that the baselines can attempt, if there is one."""
    weights = {k: x for k, x in task.weights.items() if not np.allclose(x, 1 / x.shape[-1], atol=0)}
    options = {key: task.options[key] for key in ("eps", "sweeps") if task.options.get(key)}
    is_plain = not task.options.keys() & {"distance", "reduction"}
    plain = Task(task.op, task.arrays, options, weights=weights)
    return Verifier(plain) if is_plain and has_baselines(plain) else None


def _set_port_speedups(measurements: Sequence[Measurement]) -> None:
    if timed_ports := [each for each in measurements if each.kind == "port" and each.samples]:
        port = min(timed_ports, key=lambda each: each.median_seconds)
        for each in measurements:
            if each.samples and each is not port:
                each.port_speedup = estimate_ratio(port.samples, each.samples)


def _measure_background_load() -> float:
    """While the workers are idle, since the meter would count them as other processes."""
    meter = timing.BackgroundLoadMeter()
    time.sleep(_LOAD_SAMPLE_SECONDS)
    return meter.get_busy_cores()


class _PortRun(ExitStack):
    """Owns the workers, which all the problems share."""

    def __init__(
        self, selection: WorkloadSelection, options: ComparisonOptions, progress: ProgressCallback
    ) -> None:
        super().__init__()
        if not (selection.port and selection.framework):
            raise MeasurementError("--impl is missing")
        self._selection, self._options, self._progress = selection, options, progress
        self._port, self._framework = selection.port, selection.framework
        (device,) = select_names("device", [options.device], DEVICES)
        self._engines = select_names("engine", options.engines or _DEFAULT_ENGINES[device], ENGINES)
        requested = [*frameworks.select_backends(options.backends), *options.baseline_backends]
        self._backends = list(dict.fromkeys([self._framework, *requested]))
        self.infos: dict[str, FrameworkInfo] = {}
        self.background_load: dict[str, float] = {}
        self._import_failures: list[Measurement] = []
        # Entered first so that it exits last: its threads return only when the workers end.
        self._threads = self.enter_context(ThreadPoolExecutor(2))
        self._workers = self.enter_context(supervise_workers())

    def check_port(self) -> PortVerdict:
        """Meanwhile the backends are imported, since neither is timed."""
        imports = self._threads.map(
            lambda name: import_backend(self._workers, name), self._backends
        )
        port_import = self._threads.submit(
            import_backend, self._workers, self._framework, PORT_WORKER
        )
        results = self._selection.check_port(self._framework, self._options.device, self._progress)
        for backend, imported in zip(self._backends, imports, strict=True):
            if isinstance(imported, Measurement):
                self._import_failures.append(imported)
            elif self._options.device in imported.device_names:
                self.infos[backend] = imported
        port_import.result()  # a failure shows when the port is prepared
        if self._framework not in self.infos:
            raise MeasurementError(f"cannot load {self._framework} on {self._options.device}")
        return PortVerdict.from_results(results)

    def _iterate_candidates(
        self, port_verifier: Verifier, own_verifier: Verifier
    ) -> Iterator[Candidate]:
        device, framework = self._options.device, self._framework
        for mode in dict.fromkeys(["eager", get_default_mode(framework, "auto")]):
            implementation = create_port_implementation(self._port, framework, mode)
            yield Candidate(implementation, device, port_verifier)
        selected = [framework, *frameworks.select_backends(self._options.backends)]
        for backend, info in self.infos.items():
            for engine in self._engines:
                is_usable = engine in ("auto", *info.engines) and backend in selected
                if is_usable and (info.has_autodiff or not own_verifier.task.backward):
                    implementation = replacement.create_replacement_implementation(
                        self._selection, backend, engine
                    )
                    yield Candidate(implementation, device, own_verifier)

    def _load_candidates(self, session: Session, name: str, task: Task) -> list[list[Candidate]]:
        """For each direction. Those of the port's framework come first, before time runs out."""
        selection, verifiers = self._selection, []
        for backward in (False, True) if self.infos[self._framework].has_autodiff else (False,):
            if verifier := selection.create_verifier(name, task, backward):
                verifiers += [
                    verifier,
                    replacement.create_replacement_verifier(selection, verifier),
                ]
        loaded = session.load_references(verifiers)
        pairs = zip(loaded[::2], loaded[1::2], strict=True)
        return [list(self._iterate_candidates(*pair)) for pair in pairs]

    def measure_task(self, name: str, task: Task) -> list[TaskMeasurements]:
        session = Session(self._workers, self._options.time_limit)
        self._progress(0, 1, f"{name}: computing the reference")
        groups = self._load_candidates(session, name, task)
        candidates = sorted(
            (candidate for group in groups for candidate in group),
            key=lambda candidate: candidate.implementation.backend != self._framework,
        )
        for index, candidate in enumerate(candidates):
            self._progress(index, len(candidates) + 1, f"{name}: {candidate.implementation.name}")
            forward = next(
                c for c in groups[0] if c.implementation.name == candidate.implementation.name
            )
            if forward is candidate or forward.benchmark.call:
                session.prepare_candidate(candidate)
            else:
                candidate.benchmark.reject(Status.NOT_RUN, "its forward call was not timed")
        baselines = self._prepare_baselines(session, task)
        self._progress(len(candidates), len(candidates) + 1, f"{name}: timing")
        session.measure_all(candidates, baselines)
        self.background_load[name] = _measure_background_load()
        rows = []
        for group in groups:
            measurements = [candidate.benchmark.measurement for candidate in group]
            if not (directed_task := group[0].verifier.task).backward:
                measurements += [each.measurement for each in baselines] + self._import_failures
            _set_port_speedups(measurements)
            label = f"{name} with gradient" if directed_task.backward else name
            rows.append(TaskMeasurements(label, directed_task, measurements))
        return rows

    def _prepare_baselines(self, session: Session, task: Task) -> list[Benchmark]:
        backends = [name for name in self._options.baseline_backends if name in self.infos]
        if not backends or not (verifier := _create_baseline_verifier(task)):
            return []
        (verifier,), device = session.load_references([verifier]), self._options.device
        return [
            each for name in backends for each in session.prepare_baselines(verifier, name, device)
        ]

    def select_replacement(self, rows: Sequence[TaskMeasurements]) -> str | None:
        """The code of the fastest engine in the port's own framework, on the first problem."""
        timed = [
            each
            for each in rows[0].measurements
            if each.is_sinkspec and each.samples and each.backend == self._framework
        ]
        if not timed:
            return None
        engine = select_fastest(timed)[0].variant
        return replacement.build_replacement_spec(self._selection, self._framework, engine).code


def compare_port(
    selection: WorkloadSelection,
    tasks: Mapping[str, Task],
    options: ComparisonOptions,
    progress: ProgressCallback = lambda done, total, label: None,
) -> PortComparison:
    """Raises `MeasurementError` if the port cannot be checked or called."""
    with _PortRun(selection, options, progress) as run:
        verdict = run.check_port()
        rows = [row for name, task in tasks.items() for row in run.measure_task(name, task)]
    caveats = timing.list_load_caveats(run.background_load)
    summary = PortSummary(verdict, run.select_replacement(rows), caveats)
    return PortComparison(summary, rows, run.infos)
