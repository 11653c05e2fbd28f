"""Ranks the installed backends on a user's task, or a port beside them."""

from collections.abc import Sequence
from dataclasses import replace

from sinkspec.asv_benches.baselines.catalog import has_baselines
from sinkspec.asv_benches.commands.recommend.port_comparison import (
    ComparisonOptions,
    build_default_task,
    compare_port,
)
from sinkspec.asv_benches.commands.recommend.ranking import rank_measurements
from sinkspec.asv_benches.commands.recommend.results import RecommendResults
from sinkspec.asv_benches.commands.recommend.session import Candidate, Session, import_backend
from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
from sinkspec.asv_benches.errors import select_names
from sinkspec.asv_benches.measurement import frameworks
from sinkspec.asv_benches.measurement.implementation import create_sinkspec_implementation
from sinkspec.asv_benches.measurement.pipeline import Benchmark
from sinkspec.asv_benches.measurement.results import Measurement
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import supervise_workers
from sinkspec.asv_benches.measurement.worker_process import FrameworkInfo
from sinkspec.conformance.execution.environment import DEVICES
from sinkspec.conformance.runner import ProgressCallback


def _list_candidates(
    verifier: Verifier, infos: dict[str, FrameworkInfo], device: str | None
) -> list[Candidate]:
    """The likely fastest come first, so that the time limit cuts off the others."""
    candidates = [
        Candidate(implementation, usable_device, verifier, info.import_seconds)
        for backend, info in infos.items()
        for usable_device in info.device_names
        for engine in info.engines
        for mode in info.modes
        for implementation in [create_sinkspec_implementation(backend, engine, mode)]
        if device in (None, usable_device)
    ]
    return sorted(candidates, key=lambda c: (c.uses_inductor, c.implementation.variant != "fused"))


def recommend_backend(
    task: Task,
    backends: Sequence[str] = (),
    device: str | None = None,
    with_baselines: bool = False,
    time_limit: float = 110.0,
    progress: ProgressCallback = lambda done, total, label: None,
) -> RecommendResults:
    select_names("device", [device] if device else (), DEVICES)
    backends = frameworks.select_backends(backends)
    infos: dict[str, FrameworkInfo] = {}
    other_benchmarks = []
    with supervise_workers() as workers:
        session = Session(workers, time_limit)
        progress(0, 1, "computing the reference")
        (verifier,) = session.load_references([Verifier(task)])
        for backend in backends:
            progress(0, 1, f"importing {backend}")
            if isinstance(imported := import_backend(workers, backend), Measurement):
                other_benchmarks.append(Benchmark(imported))
            else:
                infos[backend] = imported
        if not (candidates := _list_candidates(verifier, infos, device)) and device and infos:
            raise frameworks.create_missing_device_error(device, backends)
        baseline_groups = dict.fromkeys((c.implementation.backend, c.device) for c in candidates)
        steps: list[Candidate | tuple[str, str]] = [
            *(candidate for candidate in candidates if not candidate.uses_inductor),
            *(baseline_groups if with_baselines and has_baselines(task) else ()),
            *(candidate for candidate in candidates if candidate.uses_inductor),
        ]
        for index, step in enumerate(steps):
            if isinstance(step, Candidate):
                progress(index, len(steps) + 1, step.implementation.name)
                session.prepare_candidate(step)
            else:
                progress(index, len(steps) + 1, f"the baselines on {step[0]}")
                other_benchmarks += session.prepare_baselines(verifier, *step)
        progress(len(steps), len(steps) + 1, "timing")
        session.measure_all(candidates, other_benchmarks)
    benchmarks = [candidate.benchmark for candidate in candidates] + other_benchmarks
    device_names = {k: name for info in infos.values() for k, name in info.device_names.items()}
    return rank_measurements(task, [each.measurement for each in benchmarks], device_names)


def recommend_replacement(
    selection: WorkloadSelection,
    options: ComparisonOptions,
    progress: ProgressCallback = lambda done, total, label: None,
) -> RecommendResults:
    """Ranks a port beside its replacement on each backend. The choice is in its own framework."""
    comparison = compare_port(selection, build_default_task(selection), options, progress)
    device_names = {
        options.device: comparison.infos[selection.framework or ""].device_names[options.device]
    }
    forward, *backward = (
        rank_measurements(
            row.task,
            row.measurements,
            device_names,
            selection.framework,
            comparison.summary.replacement,
        )
        for row in comparison.rows
    )
    return replace(forward, port=comparison.summary, backward=next(iter(backward), None))
