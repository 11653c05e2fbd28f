"""Every operation on every backend, engine and mode, and the full-size workloads.

asv starts a process for each value, and a framework takes seconds to import and to compile. So
the first process of a variant measures all of its values, and the others read them from a file.
Times are therefore `track_` benchmarks, which return their samples to asv.
"""

import math
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.record.suite_parameters import SuiteConfig, list_parameters
from sinkspec.asv_benches.measurement.results import Measurement, Status

# asv cannot plot infinity.
_MAX_ERROR_RATIO = 1e9


def _set_unit(unit: str) -> Callable[[Any], Any]:
    def decorate_benchmark(benchmark: Any) -> Any:
        benchmark.unit = unit
        return benchmark

    return decorate_benchmark


def _load_measurements(directory: Path, suite: str, variant: str) -> Any:
    path = directory / f"{suite} {variant}.pickle"
    if not path.exists():
        # Slow to import, and needed only by a variant's first process.
        from sinkspec.asv_benches.commands.record.suite_runner import measure_variant

        path.write_bytes(pickle.dumps(measure_variant(directory, suite, variant)))
    return pickle.loads(path.read_bytes())


def _replace_none(value: float | None) -> float:
    return math.nan if value is None else value


class _Suite:
    param_names = ("workload", "variant")
    version = workloads.VERSION
    timeout = 1800
    suite: str

    def setup_cache(self) -> str:
        """Returns a directory that exists for the duration of this run."""
        return os.getcwd()

    def setup(self, directory: str, workload: str, variant: str) -> None:
        self._measurements = _load_measurements(Path(directory), self.suite, variant)[workload]
        if (forward := self._measurements["forward"]).status is Status.UNSUPPORTED:
            raise NotImplementedError(forward.note)

    def _get_measurement(
        self, direction: str = "forward", allow_wrong: bool = False
    ) -> Measurement:
        measurement = self._measurements[direction]
        status = measurement.status
        if status is Status.FAILED or (status is Status.WRONG and not allow_wrong):
            raise RuntimeError(f"{status}: {measurement.note}")
        return measurement

    def _get_samples(self, direction: str) -> Any:
        samples = self._get_measurement(direction).samples
        return {"samples": samples, "number": 1} if samples else math.nan

    def _get_error_ratio(self, direction: str) -> float:
        error_ratio = self._get_measurement(direction, allow_wrong=True).error_ratio
        return math.nan if error_ratio is None else min(error_ratio, _MAX_ERROR_RATIO)

    @_set_unit("seconds")
    def track_time(self, *_: str) -> Any:
        return self._get_samples("forward")

    @_set_unit("seconds")
    def track_first_call(self, *_: str) -> float:
        return _replace_none(self._get_measurement().first_call_seconds)

    @_set_unit("bytes")
    def track_memory(self, *_: str) -> float:
        return _replace_none(self._get_measurement().memory_bytes)

    @_set_unit("iterations")
    def track_iterations(self, *_: str) -> float:
        return _replace_none(self._get_measurement(allow_wrong=True).iterations)

    @_set_unit("error/bound")
    def track_error(self, *_: str) -> float:
        return self._get_error_ratio("forward")


class Operations(_Suite):
    suite = "operations"
    params = list_parameters(suite)

    @_set_unit("seconds")
    def track_time_with_gradient(self, *_: str) -> Any:
        return self._get_samples("backward")

    @_set_unit("error/bound")
    def track_gradient_error(self, *_: str) -> float:
        return self._get_error_ratio("backward")


if not SuiteConfig.from_environment().impl:  # an unoptimised port would take hours

    class Workloads(_Suite):
        suite = "workloads"
        params = list_parameters(suite)
