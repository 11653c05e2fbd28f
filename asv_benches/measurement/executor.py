"""Where a call runs: the interface, and its implementation for the current process."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import frameworks, memory, timing
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.ports import caching
from sinkspec.asv_benches.measurement.ports.call import PortCall
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.task import BoundCall, DeviceInputs, Output, Task
from sinkspec.backends.algorithms.autograph import unwrap_autograph_error


class NotTimedError(Exception):
    """An implementation gets no time, for the reason in `status` and `note`."""

    def __init__(self, status: Status, note: str) -> None:
        super().__init__(status, note)
        self.status, self.note = status, note

    def __str__(self) -> str:
        return self.note

    @classmethod
    def from_exception(cls, error: BaseException) -> "NotTimedError":
        if isinstance(error, NotTimedError):
            return error
        if isinstance(error, MeasurementError):
            return cls(Status.FAILED, str(error))
        message = _summarize_message(error)
        if isinstance(error, NotImplementedError):
            return cls(Status.UNSUPPORTED, message)
        return cls(Status.FAILED, f"{type(error).__name__}: {message}")


def _summarize_message(error: BaseException) -> str:
    return str(unwrap_autograph_error(error)).strip().partition("\n")[0][:200]


class PreparedCall(Protocol):
    """A call that has been built, and can be repeated."""

    def measure_sample(self, duration: float, use_minimum: bool) -> float:
        """See `timing.measure_sample`."""

    def measure_memory(self) -> int | None:
        """See `memory.measure_memory`."""

    def probe_caching(self, changed_task: Task) -> caching.CachingProbe:
        """For a port; see `caching.probe_caching`."""


class FirstCall(NamedTuple):
    output: Output
    seconds: float
    """Including any compilation."""
    transfer_seconds: float


class Executor(Protocol):
    def prepare_call(
        self, task: Task, implementation: Implementation
    ) -> tuple[PreparedCall, FirstCall]:
        """Builds the call, and runs it once."""


@contextmanager
def _enter_call_context(task: Task, backend: str) -> Iterator[None]:
    driver = frameworks.load_framework(backend).driver
    # Warnings are irrelevant, because outputs are verified.
    with driver.precision(task.dtype), warnings.catch_warnings(action="ignore"):
        yield


class LocalCall:
    def __init__(self, inputs: DeviceInputs, call: BoundCall) -> None:
        self._inputs, self._call = inputs, call
        self._task, self._backend = inputs.task, inputs.driver.name
        self._setup = call.bound.reset_instances if isinstance(call, PortCall) else lambda: None

    def run_once(self) -> FirstCall:
        with _enter_call_context(self._task, self._backend):
            if isinstance(self._call, PortCall):
                output, seconds = self._call.run_first_call()
            else:
                start = time.perf_counter()
                returned = self._call()
                seconds = time.perf_counter() - start
                output = self._inputs.fetch_output(returned)
        return FirstCall(output, seconds, self._inputs.transfer_seconds)

    def time_once(self) -> float:
        with _enter_call_context(self._task, self._backend):
            return timing.time_call(self._call)

    def measure_sample(self, duration: float, use_minimum: bool) -> float:
        with _enter_call_context(self._task, self._backend):
            return timing.measure_sample(self._call, duration, use_minimum, self._setup)

    def measure_memory(self) -> int | None:
        with _enter_call_context(self._task, self._backend):
            return memory.measure_memory(self._call, self._backend, self._inputs.device)

    def probe_caching(self, changed_task: Task) -> caching.CachingProbe:
        if not isinstance(self._call, PortCall):
            raise TypeError("only the call of a port can be given other inputs")
        with _enter_call_context(self._task, self._backend):
            return caching.probe_caching(self._call.bound, changed_task)


class LocalExecutor:
    """Runs calls in this process. Those of one task and backend share their device arrays."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self._inputs: dict[tuple[Task, str], DeviceInputs] = {}

    def build_call(self, task: Task, implementation: Implementation) -> LocalCall:
        backend = implementation.backend
        with _enter_call_context(task, backend):
            if (task, backend) not in self._inputs:
                driver = frameworks.load_framework(backend).driver
                self._inputs[task, backend] = DeviceInputs(task, driver, self.device)
            inputs = self._inputs[task, backend]
            return LocalCall(inputs, implementation.build_call(inputs))

    def prepare_call(
        self, task: Task, implementation: Implementation
    ) -> tuple[LocalCall, FirstCall]:
        call = self.build_call(task, implementation)
        return call, call.run_once()
