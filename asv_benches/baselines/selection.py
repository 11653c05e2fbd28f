"""Calibrates a task's baselines, and keeps those that could be the fastest of their group."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sinkspec.asv_benches.baselines.calibration import (
    SLOWDOWN_LIMIT,
    SLOWER_IN_CALIBRATION,
    BaselineCalibrator,
    TimeLimits,
)
from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.pipeline import Benchmark
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.verification import Verifier

# These flush subnormal numbers to zero, so a loop underflows sooner on them.
_FLUSHING_BACKENDS = ("jax", "tensorflow")
# Calibration is accurate for a long call, and timing one is expensive.
_LONG_CALL_SLOWDOWN_LIMIT = 1.15

Calibrated = Mapping[Implementation, Benchmark]


class CallLimits(NamedTuple):
    """A baseline whose call would take longer is not run."""

    max_seconds: float = 3.0
    max_seconds_if_fastest: float = 12.0
    """For a baseline that might be the fastest of all."""


def _get_best_seconds(benchmarks: Iterable[Benchmark]) -> float:
    times = (b.measurement.calibration_seconds or math.inf for b in benchmarks if b.call)
    return min(times, default=math.inf)


def _get_best_comparable_seconds(baseline: Implementation, calibrated: Calibrated) -> float:
    """A library is compared only with libraries, because one target concerns those alone."""
    return _get_best_seconds(
        benchmark
        for other, benchmark in calibrated.items()
        if other.backend == baseline.backend and baseline.kind in ("loop", other.kind)
    )


def _reject_redundant_loop(baseline: Implementation, calibrated: Calibrated) -> Benchmark | None:
    """A rejected benchmark, if the loop's status follows from that of an earlier loop."""
    rejected = Benchmark.from_implementation(baseline)
    for other, benchmark in calibrated.items():
        if not (baseline.formulation and other.formulation):
            continue
        if other.formulation == baseline.formulation:
            flushes = {each.backend in _FLUSHING_BACKENDS for each in (baseline, other)}
            if benchmark.measurement.status is Status.WRONG and len(flushes) == 1:
                rejected.reject(Status.WRONG, f"the same arithmetic as {other.name}")
                return rejected
        elif benchmark.call and other.backend == baseline.backend:
            rejected.reject(Status.SLOWER, f"more arithmetic than {other.name}")
            return rejected
    return None


def select_baselines(
    baselines: Sequence[Implementation],
    verifier: Verifier,
    executor: LocalExecutor,
    limits: CallLimits,
    report_progress: Callable[[str], None] = lambda label: None,
) -> list[Benchmark]:
    """A benchmark for each baseline. Those with a call are correct, and near their group's best."""
    if not baselines:
        return []
    calibrator = BaselineCalibrator(verifier, executor)
    calibrated: dict[Implementation, Benchmark] = {}
    # Compiled loops are the likeliest to be fast, which tightens the limits for the rest.
    for baseline in sorted(baselines, key=lambda b: (b.kind != "loop", b.mode == "eager")):
        report_progress(baseline.name)
        competitive_seconds = SLOWDOWN_LIMIT * _get_best_seconds(calibrated.values())
        time_limits = TimeLimits(
            _get_best_comparable_seconds(baseline, calibrated),
            max(limits.max_seconds, min(competitive_seconds, limits.max_seconds_if_fastest)),
        )
        redundant = _reject_redundant_loop(baseline, calibrated)
        calibrated[baseline] = redundant or calibrator.calibrate_baseline(baseline, time_limits)
    for baseline, benchmark in calibrated.items():
        best_seconds = _get_best_comparable_seconds(baseline, calibrated)
        is_short = best_seconds < timing.LONG_CALL_SECONDS
        slowdown_limit = SLOWDOWN_LIMIT if is_short else _LONG_CALL_SLOWDOWN_LIMIT
        if benchmark.call and _get_best_seconds([benchmark]) > slowdown_limit * best_seconds:
            benchmark.reject(Status.SLOWER, SLOWER_IN_CALIBRATION)
    return list(calibrated.values())
