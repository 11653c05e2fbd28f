"""Times sinkspec and the baselines on one task, in one interleaved run."""

from collections.abc import Callable, Sequence

from sinkspec.asv_benches.baselines.calibration import EXTRAPOLATION_MARGIN
from sinkspec.asv_benches.baselines.selection import CallLimits, select_baselines
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.pipeline import (
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.results import Measurement, Speedup, Speedups, Status
from sinkspec.asv_benches.measurement.statistics import estimate_ratio
from sinkspec.asv_benches.measurement.verification import Verifier


def _compute_speedup(measurement: Measurement, baselines: Sequence[Measurement]) -> Speedup | None:
    """Relative to the fastest correct one of `baselines`."""
    if timed := [baseline for baseline in baselines if baseline.samples]:
        fastest = min(timed, key=lambda baseline: baseline.median_seconds)
        ratio = estimate_ratio(fastest.samples, measurement.samples)
        return Speedup(baseline=fastest.name, ratio=ratio, is_lower_bound=False)
    extrapolated = {
        baseline.name: baseline.calibration_seconds
        for baseline in baselines
        if baseline.status is Status.TOO_SLOW and baseline.calibration_seconds
    }
    if extrapolated:
        name = min(extrapolated, key=extrapolated.__getitem__)
        ratio = estimate_ratio([extrapolated[name] / EXTRAPOLATION_MARGIN], measurement.samples)
        return Speedup(baseline=name, ratio=ratio, is_lower_bound=True)
    return None


def compute_speedups(measurement: Measurement, baselines: Sequence[Measurement]) -> Speedups:
    def filter_libraries(group: Sequence[Measurement]) -> list[Measurement]:
        return [baseline for baseline in group if baseline.kind == "library"]

    same_framework = [baseline for baseline in baselines if baseline.backend == measurement.backend]
    return Speedups(
        any_baseline=_compute_speedup(measurement, baselines),
        any_library=_compute_speedup(measurement, filter_libraries(baselines)),
        same_framework=_compute_speedup(measurement, same_framework),
        same_framework_library=_compute_speedup(measurement, filter_libraries(same_framework)),
    )


def run_comparison(
    verifier: Verifier,
    implementations: Sequence[Implementation],
    baselines: Sequence[Implementation],
    device: str,
    config: TimingConfig,
    limits: CallLimits,
    report_progress: Callable[[str], None],
) -> list[Measurement]:
    """Returns the measurements of sinkspec's `implementations`, then those of `baselines`."""
    executor, benchmarks = LocalExecutor(device), []
    for implementation in implementations:
        report_progress(implementation.name)
        benchmarks.append(prepare_benchmark(implementation, verifier, executor))
    selected = select_baselines(baselines, verifier, executor, limits, report_progress)
    report_progress("timing")
    time_benchmarks(benchmarks + selected, config)
    baseline_measurements = [benchmark.measurement for benchmark in selected]
    for benchmark in benchmarks:
        benchmark.measure_memory()
        if (measurement := benchmark.measurement).samples:
            measurement.speedups = compute_speedups(measurement, baseline_measurements)
    return [benchmark.measurement for benchmark in benchmarks] + baseline_measurements
