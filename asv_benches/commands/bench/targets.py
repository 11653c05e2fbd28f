"""The speed and memory targets, and their evaluation on a run's results."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.bench.results import BenchResults, TargetResult, TargetStatus
from sinkspec.asv_benches.commands.bench.scaling import GROWTH_FACTOR
from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.results import ImplementationStatus, Measurement, Status
from sinkspec.asv_benches.measurement.statistics import Estimate, estimate_geometric_mean
from sinkspec.backends.registry import BUILT_IN

TITLES = {
    "headline": "Speedup of the default call relative to the fastest baseline in any framework",
    "framework": "Speedup of the default call relative to the fastest baseline in its framework",
    "native": "Speedup of the native engine relative to the fastest library in its framework",
    "training": "Speedup of an align step relative to PLOT's recipe, or to a library's gradient",
    "memory": "Memory divided by the cost's size; backward, at 1,000 iterations relative to 10",
    "startup": "Start-up, in seconds",
    "growth": "Growth of time and memory at ten times the size",
}
HEADLINE_GOALS = {
    "cpu": {
        **{"prompts": 15, "prompts-large": 15, "prompts-sharp": 100, "single": 2, "mixing": 10},
        **{"pairs": 8, "colours": 3, "colours-sharp": 30, "loss": 5},
    },
    "cuda": {"prompts": 5, "prompts-large": 5, "mixing": 5, "pairs": 2, "colours": 2},
}
_TRAINING_GOALS = {"align-fixed-plan": 2, "align-exact": 3}
_MEMORY_GOALS = {"fused": 1.5, "native": 5}
_STARTUP_GOALS = {"import": 0.2, "warm": 1.5, "cold": 10}
# Sizes within this factor count as equal: the resident size changes by pages and allocator blocks.
SIZE_TOLERANCE = 1.1
_MIN_MEASURABLE_BYTES = 2**20


class _Target(NamedTuple):
    group: str
    label: str
    backend: str
    goal: float
    is_goal_maximum: bool = False

    def evaluate_estimate(self, measured: Estimate | None, note: str = "") -> TargetResult:
        status = TargetStatus.NOT_MEASURED
        if measured:
            is_value_met, *are_limits_met = (
                x <= self.goal if self.is_goal_maximum else x >= self.goal for x in measured
            )
            status = TargetStatus.MET if all(are_limits_met) else TargetStatus.UNCLEAR
            status = status if is_value_met else TargetStatus.MISSED
        return TargetResult(
            **self._asdict(), measured=measured, is_lower_bound=False, status=status, note=note
        )

    def evaluate_untimed(self, untimed: ImplementationStatus) -> TargetResult:
        """A call that is wrong or raises misses its target."""
        result = self.evaluate_estimate(None, f"{untimed.status}: {untimed.note}")
        if untimed.status is not Status.UNSUPPORTED:
            result.status = TargetStatus.MISSED
        return result

    def evaluate_speedup(self, measurement: Measurement, baseline_group: str) -> TargetResult:
        """`baseline_group` is a field of `Speedups`."""
        if measurement.status is not Status.TIMED:
            return self.evaluate_untimed(measurement)
        if not (speedup := getattr(measurement.speedups, baseline_group)):
            return self.evaluate_estimate(None, "no correct baseline")
        result = self.evaluate_estimate(speedup.ratio, speedup.baseline)
        result.is_lower_bound = speedup.is_lower_bound
        if speedup.is_lower_bound and result.status is TargetStatus.MISSED:
            result.status = TargetStatus.UNCLEAR  # a lower bound cannot show a miss
        return result

    def evaluate_size_ratio(
        self, measured: ImplementationStatus, sizes: Sequence[int | None]
    ) -> TargetResult:
        """The second of `sizes` divided by the first."""
        if measured.status is not Status.TIMED:
            return self.evaluate_untimed(measured)
        base, size = sizes
        if base is None or size is None or min(base, size) < _MIN_MEASURABLE_BYTES / 2:
            return self.evaluate_estimate(None, "too small, or not measurable on this system")
        note = f"{size / 1e6:.1f} MB divided by {base / 1e6:.1f} MB"
        return self.evaluate_estimate(Estimate.from_exact(size / base), note)


def _iterate_measurements(
    results: BenchResults, engine: str, workload_names: Collection[str]
) -> Iterator[tuple[str, Measurement]]:
    for comparison in results.comparisons:
        for measurement in comparison.sinkspec_measurements:
            if comparison.workload in workload_names and measurement.variant == engine:
                yield comparison.workload, measurement


def _evaluate_headline(results: BenchResults) -> Iterator[TargetResult]:
    goals = HEADLINE_GOALS[results.device]
    for workload, measurement in _iterate_measurements(results, "auto", goals):
        backend = measurement.backend
        if backend == "numpy" or (backend == "torch" and workload != "single"):
            target = _Target("headline", workload, backend, goals[workload])
            yield target.evaluate_speedup(measurement, "any_baseline")
    if results.device != "cpu":  # the Triton kernels, which the default call does not select
        for workload, measurement in _iterate_measurements(results, "fused", goals):
            if measurement.backend == "torch":
                target = _Target("headline", f"{workload}, fused", "torch", goals[workload])
                yield target.evaluate_speedup(measurement, "any_baseline")


def _evaluate_frameworks(results: BenchResults) -> Iterator[TargetResult]:
    for workload, measurement in _iterate_measurements(results, "auto", workloads.SPEED):
        goal = 1 if workload == "single" else 2
        target = _Target("framework", workload, measurement.backend, goal)
        yield target.evaluate_speedup(measurement, "same_framework")


def _evaluate_native_engines(results: BenchResults) -> Iterator[TargetResult]:
    by_backend: dict[str, list[TargetResult]] = {}
    for workload, measurement in _iterate_measurements(results, "native", workloads.SPEED):
        target = _Target("native", workload, measurement.backend, goal=1)
        result = target.evaluate_speedup(measurement, "same_framework_library")
        by_backend.setdefault(measurement.backend, []).append(result)
        if workload != "single":
            yield result
    for backend, rows in by_backend.items():
        if ratios := [row.measured for row in rows if row.measured]:
            note = f"of {len(ratios)} of the {len(workloads.SPEED)} workloads"
            target = _Target("native", "geometric mean", backend, goal=2)
            mean = target.evaluate_estimate(estimate_geometric_mean(ratios), note)
            if any(row.status is TargetStatus.MISSED and not row.measured for row in rows):
                mean.status = TargetStatus.MISSED  # a call with no correct output has no speedup
            yield replace(mean, is_lower_bound=any(row.is_lower_bound for row in rows))


def _evaluate_training(results: BenchResults) -> Iterator[TargetResult]:
    for workload, measurement in _iterate_measurements(results, "auto", _TRAINING_GOALS):
        # No baseline differentiates on NumPy, so it is compared with the other frameworks'.
        baseline_group = "any_baseline" if measurement.backend == "numpy" else "same_framework"
        target = _Target("training", workload, measurement.backend, _TRAINING_GOALS[workload])
        yield target.evaluate_speedup(measurement, baseline_group)


def _evaluate_memory(results: BenchResults) -> Iterator[TargetResult]:
    cost_bytes = {
        comparison.workload: math.prod(comparison.shape) * np.dtype(comparison.dtype).itemsize
        for comparison in results.comparisons
        if comparison.op == "sinkhorn"
    }
    measurable = [name for name, size in cost_bytes.items() if size >= _MIN_MEASURABLE_BYTES]
    for engine, goal in _MEMORY_GOALS.items():
        for workload, measurement in _iterate_measurements(results, engine, measurable):
            target = _Target("memory", f"{workload}, {engine}", measurement.backend, goal, True)
            sizes = cost_bytes[workload], measurement.memory_bytes
            yield target.evaluate_size_ratio(measurement, sizes)
    for backward in results.backward_memory:
        label = f"backward, {backward.variant}"
        target = _Target("memory", label, backward.backend, SIZE_TOLERANCE, True)
        result = target.evaluate_size_ratio(backward, backward.memory_bytes)
        if result.measured:
            small_count, large_count = (count or 0 for count in backward.iterations)
            result.note += f", at {large_count:.0f} and {small_count:.0f} iterations"
            if large_count < 10 * small_count:  # the solver stopped early, which shows nothing
                result.status = TargetStatus.NOT_MEASURED
        yield result


def _evaluate_startup(results: BenchResults) -> Iterator[TargetResult]:
    for name, seconds in results.startup.items():
        label = "import" if name == "import" else f"first answer, {name} cache"
        target = _Target("startup", label, "numpy", _STARTUP_GOALS[name], True)
        yield target.evaluate_estimate(seconds)


def _evaluate_growth(results: BenchResults) -> Iterator[TargetResult]:
    for growth in results.growth:
        label = f"{growth.workload}, {growth.variant}"
        target = _Target("growth", label, growth.backend, GROWTH_FACTOR, True)
        if growth.status is not Status.TIMED:
            yield target.evaluate_untimed(growth)
            continue
        yield target._replace(label=f"{label}, time").evaluate_estimate(growth.time_ratio)
        memory_goal = round(GROWTH_FACTOR * SIZE_TOLERANCE)
        target = target._replace(label=f"{label}, memory", goal=memory_goal)
        yield target.evaluate_size_ratio(growth, growth.memory_bytes)


def evaluate_targets(results: BenchResults) -> list[TargetResult]:
    """A result for each target that the run's measurements concern."""
    if results.device != "cpu":  # a GPU has only the headline targets
        return list(_evaluate_headline(results))
    return [
        *_evaluate_headline(results),
        *_evaluate_frameworks(results),
        *_evaluate_native_engines(results),
        *_evaluate_training(results),
        *_evaluate_memory(results),
        *_evaluate_startup(results),
        *_evaluate_growth(results),
    ]


def list_caveats(results: BenchResults) -> list[str]:
    """The ways in which the run falls short of a full run on an idle machine."""
    caveats = []
    omitted = [name for name in BUILT_IN if name not in results.baseline_backends]
    if results.comparisons and omitted:
        caveats.append(f"No baselines were run on {', '.join(omitted)}.")
    if results.missing_libraries:
        caveats.append(f"Not installed, so not run: {', '.join(results.missing_libraries)}.")
    return caveats + timing.list_load_caveats(results.background_load)
