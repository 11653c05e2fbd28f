"""Hosts an implementation in a worker process, so that a crash or a timeout is only a result."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from sinkspec.conformance.errors import CannotRunError, StartError
from sinkspec.conformance.execution import environment, port_loading
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.execution.protocol import (
    Capabilities,
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
)
from sinkspec.conformance.execution.worker import (
    Worker,
    WorkerError,
    WorkerSupervisor,
    WorkerTimeoutError,
)
from sinkspec.conformance.storage.check_results import CheckName
from sinkspec.conformance.storage.convention import Convention

ResultT = TypeVar("ResultT")
_MIN_START_TIMEOUT = 120.0
_WORKER_LIFETIME_SECONDS = 90.0
_QUOTED_STDOUT_BYTES = 200
# Workers run concurrently, so idle threads must sleep and not spin.
_PASSIVE_WAIT_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


def _start_worker(framework: str, port_source: str | None) -> Worker:
    defaults = environment.GPU_SHARING_ENVIRONMENT | _PASSIVE_WAIT_ENVIRONMENT
    # A user's port may pass POT the arrays of any framework.
    if port_source is None or port_source.startswith("sinkspec."):
        defaults |= environment.build_pot_environment([framework])
    return Worker(defaults | dict(os.environ))


class ImplementationProcess(ImplementationHost):
    """A backend, or a port written in that backend's framework. A dead worker is replaced."""

    def __init__(
        self,
        framework: str,
        device: str,
        timeout: float,
        port_source: str | None = None,
        convention: Convention | None = None,
    ) -> None:
        self.convention = convention
        """It is sent with each call, and so may be replaced between calls."""
        self._framework, self._device, self._port_source = framework, device, port_source
        self._timeout = timeout
        self._supervisor = WorkerSupervisor(partial(_start_worker, framework, port_source))
        self._loaded_worker: Worker | None = None

    def get_capabilities(self) -> Capabilities:
        self._get_loaded_worker()
        return self._capabilities

    def execute_request(self, request: ExecutionRequest) -> ExecutionResult:
        try:
            result = self.call_with_executor(_execute_in_worker, request)
        except (WorkerError, CannotRunError) as error:
            self._supervisor.interrupt_if_closed()
            is_timeout = isinstance(error, WorkerTimeoutError)
            check_name = CheckName.TIMED_OUT if is_timeout else CheckName.CRASHED
            result = ExecutionResult(violations={check_name: str(error)})
        # Later cases must not inherit the state that either of these leaves.
        needs_restart = {CheckName.CHANGED_GLOBAL_STATE, CheckName.CRASHED} & set(result.violations)
        if needs_restart and self._loaded_worker:
            self._loaded_worker.close()
        return result

    def call_with_executor(self, function: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Returns `function(executor, *arguments)` from the worker, or raises `WorkerError`."""
        call = partial(_call_in_worker, function, self.convention)
        return self._get_loaded_worker().call_function(call, *arguments, timeout=self._timeout)

    def format_port_signature(self) -> str:
        name = str(self._port_source).rpartition(":")[2]
        return self.call_with_executor(_format_signature_in_worker, name)

    def restart_if_expired(self) -> None:
        """Compiled code is never freed, so a long run would exhaust the memory mappings."""
        self._supervisor.close_expired_workers(_WORKER_LIFETIME_SECONDS)

    def close(self) -> None:
        """Another thread that is waiting for the worker gets `KeyboardInterrupt`."""
        self._supervisor.close()

    def _get_loaded_worker(self) -> Worker:
        worker = self._supervisor.get_worker()
        if worker is not self._loaded_worker:
            try:
                self._capabilities = self._load_implementation(worker)
            except CannotRunError:
                worker.close()
                raise
            self._loaded_worker = worker
        return worker

    def _load_implementation(self, worker: Worker) -> Capabilities:
        load = partial(_load_in_worker, self._framework, self._device, self._port_source)
        try:
            reply = worker.call_function(load, timeout=max(_MIN_START_TIMEOUT, self._timeout))
        except WorkerError as error:
            self._supervisor.interrupt_if_closed()
            name = self._port_source or self._framework
            raise StartError(f"cannot load {name}: {error}") from None
        if isinstance(reply, CannotRunError):
            raise reply
        return reply


# The rest of this module runs in the worker.
_executor: Executor
_captured_stdout: IO[bytes]


def _load_in_worker(
    framework: str, device: str, port_source: str | None
) -> Capabilities | CannotRunError:
    global _executor, _captured_stdout
    environment.raise_gc_threshold()
    try:
        _executor = Executor(framework, device, port_source)
    except CannotRunError as error:
        return error
    # Only standard output counts as printing, since frameworks log to standard error.
    _captured_stdout = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (open until exit)
    os.dup2(_captured_stdout.fileno(), 1)
    return _executor.get_capabilities()


def _call_in_worker(
    function: Callable[..., ResultT], convention: Convention | None, *arguments: Any
) -> ResultT:
    _executor.convention = convention
    return function(_executor, *arguments)


def _format_signature_in_worker(executor: Executor, name: str) -> str:
    assert executor.port_target is not None
    return port_loading.format_signature(name, executor.port_target)


def _execute_in_worker(executor: Executor, request: ExecutionRequest) -> ExecutionResult:
    _captured_stdout.seek(0)
    _captured_stdout.truncate()
    result = executor.execute_request(request)
    _captured_stdout.seek(0)
    if text := _captured_stdout.read(_QUOTED_STDOUT_BYTES).decode("utf-8", "replace"):
        result.violations[CheckName.PRINTED] = f"the implementation printed {text!r}"
    return result
