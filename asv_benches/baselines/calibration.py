"""Finds the smallest sweep count at which a baseline is correct, and stops early on slow ones."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sinkspec.asv_benches.measurement import cache, framework_functions, timing
from sinkspec.asv_benches.measurement.executor import LocalExecutor, NotTimedError
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.pipeline import Benchmark, prepare_benchmark
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.verification import Verifier, describe_error_ratio
from sinkspec.conformance.storage import provenance
from sinkspec.spec.arrays import divide_or_zero
from sinkspec.spec.problem import Problem

# A baseline is not timed if a call takes this many times as long as the best comparable one.
SLOWDOWN_LIMIT = 1.6
# An extrapolated time is trusted only to within this factor.
EXTRAPOLATION_MARGIN = 2.0
SLOWER_IN_CALIBRATION = "in its calibration call"
_MAX_SWEEPS = 20_000
_MAX_WORK = 1e10  # sweeps times elements of the cost
# Below this much work, running a compiled baseline is cheaper than compiling its short probes.
_MIN_WORK_TO_EXTRAPOLATE = 1e8
# Above this error ratio, no smaller count can pass within the resolution of the search.
_NEAR_BOUND = 0.95
_PROBE_PROBLEM_COUNT = 8


def count_plain_sweeps(problem: Problem, tol: float, columns_first: bool = False) -> np.ndarray:
    """The number of unaccelerated float64 sweeps that brings each problem's residual to `tol`."""
    cost, a, b, eps = (
        array.reshape(-1, *array.shape[problem.eps.ndim :])
        for array in (problem.cost, problem.a, problem.b, problem.eps)
    )
    row_min = cost.min(-1, keepdims=True)
    row_min[np.isinf(row_min)] = 0
    gibbs_kernel = np.exp((row_min - cost) / eps[:, None, None])
    gibbs_kernel[gibbs_kernel < 1e-250] = 0  # subnormal products are slow
    v = np.ones_like(b)
    if columns_first:  # starts from u = 1 on the Gibbs kernel without the row minima subtracted
        u = np.exp((row_min.min(1, keepdims=True) - row_min)[..., 0] / eps[:, None])
        gibbs_kernel, a, b, v = gibbs_kernel.mT, b, a, u
    counts, active, work = np.ones(len(a), int), np.arange(len(a)), 0
    row_sums = (gibbs_kernel @ v[..., None])[..., 0]
    while len(active) and work < _MAX_WORK and counts[active[0]] < _MAX_SWEEPS:
        u = divide_or_zero(a, row_sums)
        v = divide_or_zero(b, (u[:, None] @ gibbs_kernel)[:, 0])
        row_sums = (gibbs_kernel @ v[..., None])[..., 0]
        is_active = abs(u * row_sums - a).sum(-1) > tol * a.sum(-1)
        if not is_active.all():
            active, gibbs_kernel, a, b, row_sums = (
                array[is_active] for array in (active, gibbs_kernel, a, b, row_sums)
            )
        counts[active] += 1
        work += gibbs_kernel.size
    return counts


def find_minimum_count(compute_error: Callable[[int], float], start: int) -> int | None:
    """The smallest count whose error is at most 1, to within 2%; None if none near `start` is."""
    resolution = step = max(1, start // 50)
    failing, passing = 0, start
    if _NEAR_BOUND < (error := compute_error(start)) <= 1:
        return start
    if error <= 1:
        while passing > step and compute_error(passing - step) <= 1:
            passing, step = passing - step, 2 * step
        failing = max(0, passing - step)
    while error > 1:
        if math.isinf(error) or step > 64 * resolution:
            return None
        previous_error, failing, passing = error, passing, passing + step
        error = compute_error(passing)
        if step > resolution and error > max(1, 0.97 * previous_error):  # no longer converging
            return None
        step *= 4
    while passing - failing > resolution:
        middle = (passing + failing) // 2
        failing, passing = (failing, middle) if compute_error(middle) <= 1 else (middle, passing)
    return passing


class TimeLimits(NamedTuple):
    best_seconds: float
    """The best time so far among the comparable baselines."""
    max_seconds: float
    """The longest call that is acceptable."""


class BaselineCalibrator:
    """Calibrates the baselines of one task. Counts are cached, but every output is verified."""

    def __init__(self, verifier: Verifier, executor: LocalExecutor) -> None:
        self._verifier, self._task, self._executor = verifier, verifier.task, executor
        sources = *Path(__file__).parent.glob("*.py"), Path(framework_functions.__file__)
        machine = provenance.describe_machine(), provenance.describe_versions(), executor.device
        self._cache_key = f"{verifier.cache_key} {cache.hash_source_files(*sources)} {machine}"
        self._cache_name = verifier.cache_name and f"{verifier.cache_name}.sweeps"
        self._counts = cache.read_entry(self._cache_name, self._cache_key)

    def calibrate_baseline(self, baseline: Implementation, limits: TimeLimits) -> Benchmark:
        """Returns a benchmark that has a verified call, or the reason why it has none."""
        if sweeps := self._task.options.get("sweeps"):  # there is no count to search for
            if baseline.columns_first:
                rejected = Benchmark.from_implementation(baseline)
                rejected.reject(Status.UNSUPPORTED, "its sweeps update the columns first")
                return rejected
            baseline = baseline.with_sweeps(np.full(math.prod(self._task.batch_shape), sweeps))
        if sweeps or not self._task.signature.is_transport:
            benchmark = prepare_benchmark(baseline, self._verifier, self._executor)
            with benchmark.record_failure():
                if benchmark.call:
                    _check_call_time(benchmark, limits._replace(max_seconds=math.inf))
            return benchmark
        benchmark = Benchmark.from_implementation(baseline)
        with benchmark.record_failure():
            self._search_sweep_count(benchmark, baseline, limits)
        return benchmark

    def store_count(self, name: str, count: np.ndarray | int) -> None:
        self._counts[name] = np.asarray(count)
        cache.write_entry(self._cache_name, self._cache_key, self._counts)

    @cached_property
    def _plan_verifier(self) -> Verifier:
        if not self._task.backward:
            return self._verifier
        cache_name = self._verifier.cache_name and f"{self._verifier.cache_name}.forward"
        return Verifier(self._task.to_forward(), cache_name)

    def _get_plain_counts(self, columns_first: bool) -> np.ndarray:
        name = "columns first" if columns_first else "rows first"
        if name not in self._counts:
            tol = float(np.asarray(self._plan_verifier.load_reference().residual_bound).min())
            with np.errstate(all="ignore"):
                counts = count_plain_sweeps(self._verifier.problem, tol, columns_first)
            self.store_count(name, counts)
        return self._counts[name]

    def _search_sweep_count(
        self, benchmark: Benchmark, baseline: Implementation, limits: TimeLimits
    ) -> None:
        """Leaves the call with the smallest passing count in `benchmark`, or raises."""
        plain_counts = self._get_plain_counts(baseline.columns_first)
        if self._counts.get(baseline.name) == 0:
            raise NotTimedError(
                Status.WRONG, "no sweep count passed on this data in an earlier run"
            )
        work = plain_counts.max() * math.prod(self._task.problem_shape)
        if baseline.mode == "eager" or work > _MIN_WORK_TO_EXTRAPOLATE:
            self._check_extrapolated_time(benchmark, baseline, plain_counts, limits)
        errors: dict[int, float] = {}

        def compute_error(count: int) -> float:
            has_passed = min(errors.values(), default=math.inf) <= 1
            sweeps = np.maximum(1, plain_counts + count - plain_counts.max())
            attempt, error = self._attempt_sweeps(baseline, sweeps)
            errors[count] = error
            if error <= 1 or not has_passed:  # each passing count is below the previous one
                benchmark.call = attempt.call
                benchmark.measurement = replace(
                    attempt.measurement,
                    error_ratio=error,
                    iterations=float(sweeps.max() if baseline.is_batched else sweeps.mean()),
                    calibration_seconds=benchmark.measurement.calibration_seconds,
                )
            if not has_passed and error < math.inf:
                # With a large error the baseline needs many more sweeps, so it gets no margin.
                best_seconds = limits.best_seconds / (SLOWDOWN_LIMIT if error > 10 else 1)
                max_seconds = EXTRAPOLATION_MARGIN * limits.max_seconds
                _check_call_time(benchmark, TimeLimits(best_seconds, max_seconds))
            return error

        count: int | None = int(self._counts.get(baseline.name, 0))
        if not count or compute_error(count) > 1:
            count = find_minimum_count(compute_error, int(plain_counts.max()))
            self.store_count(baseline.name, count or 0)
        if not count:
            note = f"{describe_error_ratio(errors[max(errors)])} at {max(errors)} sweeps"
            raise NotTimedError(Status.WRONG, note)

    def _attempt_sweeps(
        self, baseline: Implementation, sweeps: np.ndarray
    ) -> tuple[Benchmark, float]:
        """Returns the prepared benchmark and its error ratio."""
        baseline = baseline.with_sweeps(sweeps)
        # A backward call does not return its plan, which must be as accurate as any other.
        verifiers = dict.fromkeys([self._verifier, self._plan_verifier])
        attempts = [prepare_benchmark(baseline, v, self._executor, math.inf) for v in verifiers]
        for attempt in attempts:
            if attempt.failure:
                raise attempt.failure
        return attempts[0], max(attempt.measurement.error_ratio or 0 for attempt in attempts)

    def _check_extrapolated_time(
        self, benchmark: Benchmark, baseline: Implementation, counts: np.ndarray, limits: TimeLimits
    ) -> None:
        cutoff = EXTRAPOLATION_MARGIN * limits.best_seconds
        seconds = self._extrapolate_seconds(baseline, counts, cutoff)
        benchmark.measurement.calibration_seconds = seconds
        if seconds > cutoff:
            raise NotTimedError(Status.SLOWER, "by extrapolation from its first sweeps")
        if seconds > limits.max_seconds:
            note = f"a call would take more than {limits.max_seconds:.2g} s; not run"
            raise NotTimedError(Status.TOO_SLOW, note)

    def _extrapolate_seconds(
        self, baseline: Implementation, counts: np.ndarray, cutoff: float
    ) -> float:
        """The time for `counts` sweeps, from a few; or any lower bound that exceeds `cutoff`."""
        task, sweep_count = self._task, float(counts.max())
        if not baseline.is_batched:  # a Python loop over the problems: the first few suffice
            sweep_count = float(counts.mean())
            if len(counts) > _PROBE_PROBLEM_COUNT:
                first, *others = task.arrays
                first = first.reshape(-1, *first.shape[-2:])[:_PROBE_PROBLEM_COUNT]
                task = replace(task, arrays=(first, *(array[:1] for array in others)), weights={})
        problem_count = math.prod(task.batch_shape)
        scale = len(counts) / problem_count

        def time_sweeps(count: int) -> float:
            probe = baseline.with_sweeps(np.full(problem_count, count))
            call = self._executor.build_call(task, probe)
            first_seconds = call.time_once()
            if first_seconds > timing.LONG_CALL_SECONDS and baseline.backend == "numpy":
                return scale * first_seconds
            repeat_count = 1 if first_seconds > timing.SAMPLE_SECONDS else 3
            return scale * min(call.time_once() for _ in range(repeat_count))

        timing.wait_until_idle()
        if (one_sweep_seconds := time_sweeps(1)) > cutoff:
            return one_sweep_seconds
        # The slope needs enough sweeps to exceed the noise in the fixed cost.
        probe_count = int(np.clip(sweep_count // 30, 3, 9))
        slope = max(0, time_sweeps(probe_count) - one_sweep_seconds) / (probe_count - 1)
        return one_sweep_seconds + slope * (sweep_count - 1)


def _check_call_time(benchmark: Benchmark, limits: TimeLimits) -> None:
    """Sets `calibration_seconds` from the prepared call, and raises if it exceeds `limits`."""
    call, measurement = benchmark.call, benchmark.measurement
    assert call is not None
    seconds = measurement.first_call_seconds or 0
    # The probes warm an eager baseline up, and show when compilation was a small part of a call.
    is_warm = measurement.mode == "eager" or seconds < 1.15 * (measurement.calibration_seconds or 0)
    if not (is_warm and seconds > 1):
        timing.wait_until_idle()
        seconds = call.measure_sample(timing.SAMPLE_SECONDS, use_minimum=True)
        if seconds < min(2 * SLOWDOWN_LIMIT * limits.best_seconds, timing.LONG_CALL_SECONDS):
            seconds = min(seconds, call.measure_sample(timing.SAMPLE_SECONDS, use_minimum=True))
    measurement.calibration_seconds = seconds
    if seconds > SLOWDOWN_LIMIT * limits.best_seconds:
        raise NotTimedError(Status.SLOWER, SLOWER_IN_CALIBRATION)
    if seconds > limits.max_seconds:
        raise NotTimedError(Status.TOO_SLOW, f"a call takes more than {limits.max_seconds:.2g} s")
