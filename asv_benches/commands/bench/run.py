"""Plans the steps of a benchmark run, runs them, and saves the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.baselines.catalog import list_baselines
from sinkspec.asv_benches.baselines.libraries import list_missing_libraries
from sinkspec.asv_benches.baselines.selection import CallLimits
from sinkspec.asv_benches.commands.bench import scaling, startup, targets
from sinkspec.asv_benches.commands.bench.comparison import run_comparison
from sinkspec.asv_benches.commands.bench.results import (
    FORMAT,
    BenchResults,
    CurvePoint,
    WorkloadComparison,
)
from sinkspec.asv_benches.commands.recommend.port_comparison import (
    ComparisonOptions,
    build_default_task,
    compare_port,
)
from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
from sinkspec.asv_benches.errors import MeasurementError, select_names
from sinkspec.asv_benches.measurement import frameworks, timing
from sinkspec.asv_benches.measurement.implementation import (
    ENGINES,
    Implementation,
    create_sinkspec_implementation,
    get_default_mode,
)
from sinkspec.asv_benches.measurement.pipeline import TimingConfig
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.conformance.execution.environment import DEVICES
from sinkspec.conformance.runner import ProgressCallback
from sinkspec.conformance.storage import files
from sinkspec.conformance.storage.checkpoints import save_with_checkpoints

_WORKLOADS = workloads.SPEED | workloads.TRAINING
_PARTS = ("speed", "curves", "backward-memory", "growth", "startup")
# On a GPU the default call uses the native engine, and a quick run measures the GPU targets.
_QUICK_WORKLOADS = {"cpu": ("prompts", "loss"), "cuda": (*targets.HEADLINE_GOALS["cuda"], "loss")}
_QUICK_ENGINES = {"cpu": ("auto", "native"), "cuda": ("auto", "fused")}
_PORT_TIME_LIMIT = 600.0

ReportProgress = Callable[[str], None]


@dataclass(frozen=True)
class BenchOptions:
    """What to run. An empty list selects all of its kind."""

    backends: Sequence[str] = ()
    workloads: Sequence[str] = ()
    engines: Sequence[str] = ()
    parts: Sequence[str] = ()
    """By default only "speed", if `workloads` are named."""
    baseline_backends: Sequence[str] | None = None
    """By default `backends`; none if empty."""
    device: str = "cpu"
    quick: bool = False
    selection: WorkloadSelection = field(default_factory=WorkloadSelection)


def _list_workloads(op: str | None) -> workloads.Workloads:
    """With `op`, the smaller workloads that the gate tracks, which exist for every operation."""
    return workloads.get_tracked_workloads(op) if op else _WORKLOADS


def _require_speed_part(parts: Sequence[str]) -> list[str]:
    if set(parts) - {"speed"}:
        raise MeasurementError("only --part speed can measure your own function or problem")
    return ["speed"]


class _Step(NamedTuple):
    label: str
    add_results: Callable[[ReportProgress], None]


class _BenchRun:
    """Validates the options, imports the frameworks, and accumulates `results` step by step."""

    def __init__(self, options: BenchOptions, report_progress: ReportProgress) -> None:
        self._is_quick = quick = options.quick
        (device,) = select_names("device", [options.device], DEVICES)
        self._selection = selection = options.selection
        default_parts = ["speed"] if options.workloads else ["speed", "curves"] if quick else []
        if selection.op or not selection.is_standard:
            default_parts = _require_speed_part(options.parts)
        self._parts = select_names("part", options.parts or default_parts, _PARTS)
        requested = options.workloads or (_QUICK_WORKLOADS[device] if quick else ())
        known = _list_workloads(selection.op)
        self._workloads = selection.select_workloads(
            options.workloads if selection.op else requested, known
        )
        requested = options.engines or (_QUICK_ENGINES[device] if quick else ())
        self._engines = select_names("engine", requested, ENGINES)
        self.results = _load_frameworks(options, report_progress)

    def iterate_steps(self) -> Iterator[_Step]:
        if "speed" in self._parts:
            yield from self._iterate_speed_steps()
        if "curves" in self._parts:
            for curve, points in workloads.CURVES.items():
                for x in points:
                    yield _Step(f"{curve} {x:g}", partial(self._add_curve_point, curve, x))
        if "backward-memory" in self._parts:
            engines = [engine for engine in self._engines if engine != "auto"] or self._engines
            for implementation in self._list_implementations(engines):
                label = f"backward memory, {implementation.backend} {implementation.variant}"
                yield _Step(label, partial(self._add_backward_memory, implementation))
        if "growth" in self._parts:
            for name in self._workloads:
                if name in workloads.SPEED:
                    yield _Step(f"{name} at ten times the size", partial(self._add_growth, name))
        if "startup" in self._parts and self.results.device == "cpu":
            yield _Step("start-up", self._add_startup)

    def _iterate_speed_steps(self) -> Iterator[_Step]:
        """A standard workload is built only when its step runs, since some are large."""
        if self._selection.user_calls:
            ((name, task),) = self._selection.build_tasks({}).items()
            for label, each in ((name, task), (f"{name} with gradient", task.to_backward())):
                yield _Step(label, partial(self._add_comparison, label, Verifier(each)))
        else:
            for name in self._workloads:
                yield _Step(name, partial(self._add_standard_comparison, name))

    def _list_implementations(
        self, engines: Sequence[str], op: str = "sinkhorn"
    ) -> list[Implementation]:
        implementations = []
        for backend in self.results.backends:
            for engine in engines:
                if engine in ("auto", *frameworks.load_framework(backend).driver.engines):
                    mode = get_default_mode(backend, engine, op)
                    # A compiled call pays for each output, and the baselines return only one.
                    implementations.append(
                        create_sinkspec_implementation(backend, engine, mode, mode == "eager")
                    )
        return implementations

    def _list_baselines(self, task: Task, backends: Sequence[str]) -> list[Implementation]:
        device = self.results.device
        return [baseline for name in backends for baseline in list_baselines(task, name, device)]

    def _add_standard_comparison(self, workload: str, report_progress: ReportProgress) -> None:
        task = self._selection.build_tasks({workload: self._workloads[workload]})[workload]
        self._add_comparison(workload, Verifier(task, workload), report_progress)

    def _add_comparison(
        self, workload: str, verifier: Verifier, report_progress: ReportProgress
    ) -> None:
        task = verifier.task
        measurements = run_comparison(
            verifier,
            self._list_implementations(self._engines, task.op),
            self._list_baselines(task, self.results.baseline_backends),
            self.results.device,
            TimingConfig(round_count=7) if self._is_quick else TimingConfig(),
            CallLimits(max_seconds=1.0) if self._is_quick else CallLimits(),
            report_progress,
        )
        self.results.comparisons.append(
            WorkloadComparison.from_task(task, workload=workload, measurements=measurements)
        )

    def _add_curve_point(self, curve: str, x: float, report_progress: ReportProgress) -> None:
        """Uses one engine and one framework's baselines: compiling all would take minutes."""
        task = workloads.CURVES[curve][x]()
        measurements = run_comparison(
            Verifier(task, f"{curve}-{x}"),
            self._list_implementations(self._engines[:1]),
            self._list_baselines(task, self.results.baseline_backends[:1]),
            self.results.device,
            TimingConfig(round_count=3),
            CallLimits(max_seconds=0.3, max_seconds_if_fastest=2.0),
            report_progress,
        )
        self.results.curve_points.append(
            CurvePoint.from_task(task, curve=curve, x=x, measurements=measurements)
        )

    def _add_backward_memory(self, implementation: Implementation, _: ReportProgress) -> None:
        backend, engine = implementation.backend, implementation.variant
        measured = scaling.measure_backward_memory(backend, engine, self.results.device)
        self.results.backward_memory.append(measured)

    def _add_growth(self, workload: str, _: ReportProgress) -> None:
        verifier = Verifier(_WORKLOADS[workload](), workload)
        implementation = self._list_implementations(self._engines)[0]
        growth = scaling.measure_growth(workload, verifier, implementation, self.results.device)
        self.results.growth.append(growth)

    def _add_startup(self, report_progress: ReportProgress) -> None:
        self.results.startup = startup.measure_startup(report_progress)


def _load_frameworks(options: BenchOptions, report_progress: ReportProgress) -> BenchResults:
    """Imports the frameworks, and returns empty results for those that have the device."""
    backends = baseline_backends = frameworks.select_backends(options.backends)
    if (requested := options.baseline_backends) is not None:
        baseline_backends = frameworks.select_backends(requested) if requested else []
    names, device = list(dict.fromkeys([*backends, *baseline_backends])), options.device
    frameworks.restrict_pot_imports(names)
    drivers, import_seconds = {}, {}
    for name in names:
        report_progress(f"importing {name}")
        driver, import_seconds[name] = frameworks.load_framework(name)
        if device in driver.devices():
            drivers[name] = driver
        elif name in (*options.backends, *(requested or ())):
            raise frameworks.create_missing_device_error(device, [name])
    if not drivers:
        raise frameworks.create_missing_device_error(device, names)
    baseline_backends = [name for name in baseline_backends if name in drivers]
    first_driver = next(iter(drivers.values()))
    return BenchResults(
        device=device,
        device_name=None if device == "cpu" else first_driver.describe_device(device),
        backends=[name for name in backends if name in drivers],
        baseline_backends=baseline_backends,
        missing_libraries=list_missing_libraries(baseline_backends),
        import_seconds=import_seconds,
        comparisons=[],
        curve_points=[],
        targets=[],
        caveats=[],
        complete=False,
    )


def _benchmark_port(options: BenchOptions, progress: ProgressCallback) -> BenchResults:
    selection = options.selection
    _require_speed_part(options.parts)
    known = _list_workloads(selection.op)
    tasks = selection.build_tasks(selection.select_workloads(options.workloads, known))
    if options.quick and not options.workloads:
        tasks = build_default_task(selection)
    baseline_backends = options.baseline_backends and frameworks.select_backends(
        options.baseline_backends
    )
    comparison_options = ComparisonOptions(
        options.backends, options.engines, baseline_backends or (), options.device, _PORT_TIME_LIMIT
    )
    summary, rows, infos = compare_port(selection, tasks, comparison_options, progress)
    device_name = infos[selection.framework or ""].device_names[options.device]
    return BenchResults(
        device=options.device,
        device_name=None if options.device == "cpu" else device_name,
        backends=list(infos),
        baseline_backends=list(baseline_backends or ()),
        missing_libraries=list_missing_libraries(baseline_backends or ()),
        import_seconds={},
        comparisons=[
            WorkloadComparison.from_task(task, workload=workload, measurements=measurements)
            for workload, task, measurements in rows
        ],
        curve_points=[],
        targets=[],
        caveats=summary.caveats,
        port=summary,
        complete=True,
    )


def run_benchmarks(
    options: BenchOptions,
    output_path: Path | None = None,
    progress: ProgressCallback = lambda done, total, label: None,
) -> BenchResults:
    """Measures, and writes `output_path`. Without a port, every call runs in this process.

    Raises:
        MeasurementError, BackendUnavailableError: The options select something unavailable.
        StorageError: `output_path` cannot be written.
    """
    if output_path:
        files.require_writable(output_path)
    if options.selection.port:
        results = _benchmark_port(options, progress)
        if output_path:
            FORMAT.write_record(output_path, results)
        return results
    run = _BenchRun(options, partial(progress, 0, 1))
    results, steps = run.results, list(run.iterate_steps())
    if not steps:
        raise MeasurementError("the selected parts and workloads leave nothing to measure")

    def report_progress(step_index: int, detail: str) -> None:
        progress(step_index, len(steps), f"{steps[step_index].label}: {detail}")

    with save_with_checkpoints(
        output_path, FORMAT, lambda done: replace(results, complete=done)
    ) as checkpoint:
        for step_index, step in enumerate(steps):
            report_progress(step_index, "preparing")
            load_meter = timing.BackgroundLoadMeter()
            step.add_results(partial(report_progress, step_index))
            results.background_load[step.label] = load_meter.get_busy_cores()
            if options.selection.is_standard:  # the targets are set for those problems only
                results.targets = targets.evaluate_targets(results)
            results.caveats = targets.list_caveats(results)
            checkpoint()
    return replace(results, complete=True)
