"""The pipeline of every measuring command and of the asv suites.

1. Prepare: `prepare_benchmark` has an executor build the call and run it once.
2. Verify: it compares that output with the reference. An incorrect one is never timed, and
   neither is a port that returns a cached result.
3. Time: `time_benchmarks` interleaves the samples of several benchmarks.

An exception in any step becomes the measurement's status, and the other benchmarks continue.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.executor import Executor, NotTimedError, PreparedCall
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.ports.verification import PortVerifier
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.asv_benches.measurement.statistics import estimate_median
from sinkspec.asv_benches.measurement.verification import Verifier, describe_error_ratio


class TimingConfig(NamedTuple):
    round_count: int = 11
    seconds_per_benchmark: float = 0.4
    """A benchmark with slow calls gets fewer samples; see `timing.interleave_samples`."""
    use_minimum: bool = False


class Benchmark:
    """A measurement in progress. `call` is set only while the implementation may be timed."""

    def __init__(self, measurement: Measurement, call: PreparedCall | None = None) -> None:
        self.measurement, self.call = measurement, call
        self.failure: NotTimedError | None = None
        self.error_ratios: dict[str, float] = {}
        """The first call's, by the name of each check."""

    @classmethod
    def from_implementation(cls, implementation: Implementation) -> "Benchmark":
        return cls(Measurement.from_implementation(implementation))

    def reject(self, status: Status, note: str) -> None:
        self.call, measurement = None, self.measurement
        measurement.status, measurement.note = status, note
        measurement.samples, measurement.seconds = [], None

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The traceback would keep the call's arrays alive.
            self.failure = NotTimedError.from_exception(error).with_traceback(None)
            self.reject(self.failure.status, self.failure.note)

    def measure_sample(
        self, duration: float = timing.SAMPLE_SECONDS, use_minimum: bool = False
    ) -> float:
        """Adds a sample and returns it, or returns infinity if there is none."""
        with self.record_failure():
            if self.call:
                self.measurement.samples.append(self.call.measure_sample(duration, use_minimum))
                return self.measurement.samples[-1]
        return math.inf

    def measure_memory(self) -> None:
        with self.record_failure():
            if self.call:
                self.measurement.memory_bytes = self.call.measure_memory()


def prepare_benchmark(
    implementation: Implementation,
    verifier: Verifier,
    executor: Executor,
    max_error: float = 1,
    probes_caching: bool = True,
) -> Benchmark:
    """Makes the first call, and rejects it if its error exceeds `max_error` times the bound."""
    benchmark = Benchmark.from_implementation(implementation)
    measurement = benchmark.measurement
    with benchmark.record_failure():
        benchmark.call, first_call = executor.prepare_call(verifier.task, implementation)
        measurement.first_call_seconds = first_call.seconds
        measurement.transfer_seconds = first_call.transfer_seconds
        measurement.iterations = first_call.output.iterations
        benchmark.error_ratios = verifier.compute_error_ratios(first_call.output)
        measurement.error_ratio = max(benchmark.error_ratios.values())
        if probes_caching and implementation.kind == "port" and isinstance(verifier, PortVerifier):
            probe = benchmark.call.probe_caching(verifier.changed_verifier.task)
            if note := verifier.describe_caching(probe):
                raise NotTimedError(Status.WRONG, note)
        if measurement.error_ratio > max_error:
            raise NotTimedError(Status.WRONG, describe_error_ratio(measurement.error_ratio))
    return benchmark


def time_benchmarks(
    benchmarks: Sequence[Benchmark],
    config: TimingConfig,
    needs_sample: Callable[[Measurement], bool] = lambda measurement: True,
) -> None:
    """Sets `samples` and `seconds` for those of `benchmarks` that have a call."""

    def take_sample(benchmark: Benchmark) -> float:
        if not needs_sample(benchmark.measurement):
            return math.inf
        return benchmark.measure_sample(use_minimum=config.use_minimum)

    timing.wait_until_idle()
    samplers = [partial(take_sample, benchmark) for benchmark in benchmarks if benchmark.call]
    timing.interleave_samples(samplers, config.round_count, config.seconds_per_benchmark)
    for benchmark in benchmarks:
        if benchmark.measurement.samples:
            benchmark.measurement.seconds = estimate_median(benchmark.measurement.samples)
