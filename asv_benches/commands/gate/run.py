"""Compares two revisions in rounds, each with a new pair of processes whose samples alternate.

Alternation cancels the machine's drift. Rounds average out what differs between processes, such
as memory placement, and their spread is the noise that a change must exceed.
"""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.gate import verdicts
from sinkspec.asv_benches.commands.gate.conformance import compare_conformance
from sinkspec.asv_benches.commands.gate.results import (
    FAILURES,
    FORMAT,
    BenchmarkComparison,
    GateResults,
    Outcome,
    Verdict,
)
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.errors import select_names
from sinkspec.asv_benches.measurement import revisions
from sinkspec.asv_benches.measurement.executor import NotTimedError
from sinkspec.asv_benches.measurement.implementation import Implementation, get_default_mode
from sinkspec.asv_benches.measurement.pipeline import Benchmark, prepare_benchmark
from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import (
    WorkerExecutor,
    build_stable_environment,
    supervise_workers,
)
from sinkspec.conformance.runner import ProgressCallback
from sinkspec.conformance.storage.checkpoints import save_with_checkpoints
from sinkspec.conformance.storage.provenance import Provenance

MAX_ROUND_COUNT = 20
_SAMPLE_SECONDS = 0.005
_SECONDS_PER_ROUND = 0.25
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 2, 8
# For a first call with its compilation, and for a sample.
_CALL_TIMEOUT = 120.0


@dataclass(frozen=True)
class GateOptions:
    tracked: TrackedCode
    workloads: Sequence[str] = ()
    engines: Sequence[str] = ()
    threshold: float = 0.07
    thread_count: int = 1
    time_limit: float = 150.0
    """Seconds for each backend, after which no further round starts."""


class _RoundTimes(NamedTuple):
    base_seconds: float
    head_seconds: float
    ratio: float
    """The median ratio within pairs of consecutive samples."""


@dataclass
class _Comparison:
    implementation: Implementation
    verifier: Verifier
    result: BenchmarkComparison
    rounds: list[_RoundTimes] = field(default_factory=list)

    def add_round(self, times: _RoundTimes, threshold: float, benchmark_count: int) -> None:
        result = self.result
        self.rounds.append(times)
        result.seconds = [
            statistics.median(each.base_seconds for each in self.rounds),
            statistics.median(each.head_seconds for each in self.rounds),
        ]
        result.round_ratios = ratios = [each.ratio for each in self.rounds]
        result.noise = verdicts.compute_noise(ratios) if len(ratios) > 1 else None
        result.verdict, result.ratio = verdicts.compare_times(ratios, threshold, benchmark_count)
        _, head = result.outcomes
        result.note = "" if head.error_ratio <= 1 else "neither revision is within the error bound"


def _iterate_verifiers(options: GateOptions) -> Iterator[tuple[str, Verifier]]:
    """Each operation with its gradient. Transport and ports are also measured without it."""
    selection = options.tracked.selection
    for name, task in options.tracked.build_tasks(options.workloads).items():
        directions = {
            name: bool(selection.port or selection.user_calls) or task.signature.is_transport,
            f"{name} with gradient": name not in workloads.SOLVER_PATHS,
        }
        for backward, (label, is_measured) in zip((False, True), directions.items(), strict=True):
            verifier = selection.create_verifier(name, task, backward, checks_optimality=True)
            if is_measured and verifier:
                yield label, verifier


def _iterate_comparisons(options: GateOptions, backends: Sequence[str]) -> Iterator[_Comparison]:
    tracked, verifiers = options.tracked, list(_iterate_verifiers(options))
    engines = ["port"]
    if not tracked.impl:
        engines = select_names("engine", options.engines, ("fused", "native"))
    for backend in backends:
        for engine in engines:
            mode = "eager" if tracked.impl else get_default_mode(backend, engine)
            implementation = tracked.create_implementation(backend, engine, mode)
            for label, verifier in verifiers:
                result = BenchmarkComparison(name=f"{label}, {backend} {engine} {mode}")
                yield _Comparison(implementation, verifier, result)


def _get_outcome(benchmark: Benchmark) -> Outcome:
    measurement = benchmark.measurement
    if measurement.status is Status.TIMED:
        return Outcome(
            error_ratio=measurement.error_ratio or 0.0,
            iterations=measurement.iterations,
            error_ratios=benchmark.error_ratios,
        )
    is_unsupported = measurement.status is Status.UNSUPPORTED
    return Outcome("unsupported" if is_unsupported else "failed", measurement.note)


def _time_pair(base: Benchmark, head: Benchmark) -> _RoundTimes:
    """Raises the `NotTimedError` of a sample that fails."""
    deadline = time.perf_counter() + _SECONDS_PER_ROUND
    for pair_index in range(_MAX_PAIR_COUNT):
        if pair_index >= _MIN_PAIR_COUNT and time.perf_counter() >= deadline:
            break
        for benchmark in (base, head) if pair_index % 2 else (head, base):
            benchmark.measure_sample(_SAMPLE_SECONDS, use_minimum=True)
            if benchmark.failure:
                raise benchmark.failure
    base_samples, head_samples = base.measurement.samples, head.measurement.samples
    log_ratios = [math.log(h / b) for b, h in zip(base_samples, head_samples, strict=True)]
    ratio = math.exp(statistics.median(log_ratios))
    return _RoundTimes(statistics.median(base_samples), statistics.median(head_samples), ratio)


class _Round(ExitStack):
    """Owns a worker process for each revision."""

    def __init__(self, base_and_head: Sequence[Revision], options: GateOptions) -> None:
        super().__init__()
        self._options, environment = options, build_stable_environment(options.thread_count)
        # Entered first so that it exits last: its threads return only when the workers end.
        self._threads = self.enter_context(ThreadPoolExecutor(2))
        self._supervisors = [
            self.enter_context(supervise_workers(each, environment)) for each in base_and_head
        ]

    def measure_comparison(self, comparison: _Comparison, benchmark_count: int) -> None:
        result, verifier = comparison.result, comparison.verifier
        verifier.load_references()  # once, rather than in both threads
        executors = [
            WorkerExecutor(supervisor.get_worker(), self._options.tracked.device, _CALL_TIMEOUT)
            for supervisor in self._supervisors
        ]
        prepare = partial(
            prepare_benchmark,
            comparison.implementation,
            verifier,
            max_error=math.inf,
            probes_caching=not comparison.rounds,
        )
        # Both revisions prepare concurrently, since first calls are not compared.
        base, head = self._threads.map(prepare, executors)
        result.outcomes = [_get_outcome(base), _get_outcome(head)]
        if decision := verdicts.compare_outcomes(*result.outcomes):
            result.verdict, result.note = decision
            return
        try:
            comparison.add_round(_time_pair(base, head), self._options.threshold, benchmark_count)
        except NotTimedError as error:
            result.verdict, result.note = Verdict.BROKEN, f"on a repeated call: {error}"


def _is_check_redundant(results: Sequence[BenchmarkComparison]) -> bool:
    """Whether the change has already broken a benchmark, or the head has no port."""
    is_broken = any(r.verdict in FAILURES and r.outcomes[0].status == "ran" for r in results)
    return is_broken or all(r.verdict is Verdict.UNSUPPORTED for r in results)


def compare_revisions(
    directory: Path,
    base: str,
    head: str | None,
    options: GateOptions,
    progress: ProgressCallback = lambda done, total, label: None,
    output_path: Path | None = None,
) -> GateResults:
    """Compares `head`, or the working tree if it is None, with `base`."""
    repository, tracked = revisions.find_repository(directory), options.tracked
    base_and_head = [revisions.export_revision(repository, name) for name in (base, head)]
    backends = tracked.resolve_backends(base_and_head)
    comparisons = list(_iterate_comparisons(options, backends))
    provenance, port_verdicts = Provenance(), list[PortVerdict]()
    conformance_failures: list[BenchmarkComparison] = []

    def build_results(complete: bool) -> GateResults:
        benchmarks = conformance_failures + [comparison.result for comparison in comparisons]
        return GateResults(
            **vars(provenance),
            base=base_and_head[0].label,
            head=base_and_head[1].label,
            backends=list(tracked.backends),
            impl=tracked.impl,
            op=tracked.selection.op,
            device=tracked.device,
            threshold=options.threshold,
            thread_count=options.thread_count,
            benchmarks=benchmarks,
            port_verdicts=port_verdicts,
            exit_status=verdicts.get_exit_status([each.verdict for each in benchmarks]),
            complete=complete,
        )

    def list_undecided() -> list[_Comparison]:
        return [each for each in comparisons if each.result.verdict is Verdict.INCONCLUSIVE]

    def run_round(backend: str, number: int, deadline: float) -> None:
        with _Round(base_and_head, options) as current_round:
            for comparison in list_undecided():
                # No verdict on time is possible before the minimum number of rounds.
                has_time = number <= verdicts.MIN_ROUND_COUNT or time.perf_counter() < deadline
                if has_time and comparison.implementation.backend == backend:
                    label = f"round {number}: {comparison.result.name}"
                    progress(len(comparisons) - len(list_undecided()), len(comparisons), label)
                    current_round.measure_comparison(comparison, len(comparisons))

    def check_conformance(backend: str, results: Sequence[BenchmarkComparison]) -> None:
        if _is_check_redundant(results):
            return
        progress(len(comparisons) - len(list_undecided()), len(comparisons), "the core cases")
        verdict, regression = compare_conformance(
            base_and_head[0], base_and_head[1], tracked, backend
        )
        port_verdicts.extend(filter(None, [verdict]))
        if regression:
            name = f"conformance, {backend} port eager"
            failure = BenchmarkComparison(name=name, verdict=Verdict.BROKEN, note=regression)
            conformance_failures.append(failure)
        elif verdict and verdict.is_conforming:
            # The workload is outside what this port can do, and was before the change.
            for result in results:
                if [outcome.status for outcome in result.outcomes] == ["failed", "failed"]:
                    result.verdict = Verdict.UNSUPPORTED

    with save_with_checkpoints(output_path, FORMAT, build_results) as checkpoint:
        for backend in backends:
            deadline = time.perf_counter() + options.time_limit
            for number in range(1, MAX_ROUND_COUNT + 1):
                run_round(backend, number, deadline)
                checkpoint()
            results = [
                each.result for each in comparisons if each.implementation.backend == backend
            ]
            for result in results:
                if result.verdict is Verdict.INCONCLUSIVE:
                    result.verdict = verdicts.decide_final_verdict(result.ratio, options.threshold)
            if tracked.impl:
                check_conformance(backend, results)
    return build_results(complete=True)
