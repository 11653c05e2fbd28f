"""Worker processes, for the conformance suite and the benchmarks. None outlives its parent."""

import faulthandler
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

ResultT = TypeVar("ResultT")
_POLL_INTERVAL_SECONDS = 0.1
# Enough for the stacks of all threads, which `faulthandler` writes at a crash.
_STDERR_TAIL_BYTES = 1 << 16
_CRASHED_FRAME = re.compile(r'^Current thread .*\n  File "(.*)", line (\d+) in (.*)', re.MULTILINE)


class WorkerError(Exception):
    """A call in a worker process returned no result."""


class WorkerCallError(WorkerError):
    """The function raised an exception, whose type and text are the message. The worker lives."""


class WorkerDiedError(WorkerError):
    """The process has ended. The message gives its signal or exit status."""


class WorkerTimeoutError(WorkerDiedError):
    """The process was killed because a call exceeded its timeout."""


class Worker:
    """A new Python process that runs functions for this one."""

    def __init__(
        self, environment: Mapping[str, str] | None = None, working_directory: Path | None = None
    ) -> None:
        """`environment` replaces this process's variables, if it is given."""
        self.start_time = time.monotonic()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (open until `close`)
        program = f"from {__name__} import serve_calls; serve_calls()"
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            cwd=working_directory,
            env=environment,
            start_new_session=True,  # so that its descendants can be killed with it
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return not self._stderr.closed

    def call_function(
        self, function: Callable[..., ResultT], *arguments: Any, timeout: float
    ) -> ResultT:
        """Returns `function(*arguments)`. The function, arguments and result must be picklable.

        Raises:
            WorkerError: The function raised, the process died, or `timeout` seconds passed.
        """
        finished, timed_out = threading.Event(), threading.Event()

        def enforce_timeout() -> None:
            # Counting intervals excludes any time for which the whole run was suspended.
            for _ in range(max(1, round(timeout / _POLL_INTERVAL_SECONDS))):
                if finished.wait(_POLL_INTERVAL_SECONDS):
                    return
                if self._process.poll() is not None:
                    break  # a process that it forked may still hold the pipe open
            else:
                timed_out.set()
            self._kill_processes()

        threading.Thread(target=enforce_timeout, daemon=True).start()
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            description = self._describe_exit()
            self.close()
            if timed_out.is_set():
                raise WorkerTimeoutError(f"the call timed out after {timeout:g} s") from None
            raise WorkerDiedError(description) from None
        finally:
            finished.set()
        if isinstance(result, _RaisedException):
            raise WorkerCallError(result.description)
        return result

    def close(self) -> None:
        """Kills the process and its descendants. Any thread may call this."""
        if self.is_alive:
            self._kill_processes()
            self._process.wait()
            for file in (self._stderr, self._process.stdin, self._process.stdout):
                with suppress(OSError):
                    file.close()

    def _kill_processes(self) -> None:
        with suppress(OSError):
            _kill_process_group(self._process.pid)

    def _describe_exit(self) -> str:
        exit_code = self._process.wait()
        if not self.is_alive:
            return "the worker process was closed"
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES))
        stderr_tail = self._stderr.read().decode("utf-8", "replace")
        if exit_code < 0:
            location = _find_crash_location(stderr_tail)
            return f"the worker process was killed: {signal.strsignal(-exit_code)}{location}"
        last_line = stderr_tail[-300:].strip().splitlines()[-1:]
        return ": ".join([f"the worker process exited with status {exit_code}", *last_line])


WorkerT = TypeVar("WorkerT", bound=Worker)


class WorkerSupervisor(Generic[WorkerT]):
    """Keeps workers by name, and replaces one that has died, so that only its state is lost."""

    def __init__(self, start_worker: Callable[[], WorkerT]) -> None:
        self._start_worker = start_worker
        self._workers: dict[str, WorkerT] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_worker(self, name: str = "") -> WorkerT:
        with self._lock:
            self.interrupt_if_closed()
            if name not in self._workers or not self._workers[name].is_alive:
                self._workers[name] = self._start_worker()
            return self._workers[name]

    def close_expired_workers(self, lifetime_seconds: float) -> None:
        for worker in self._workers.values():
            if time.monotonic() - worker.start_time > lifetime_seconds:
                worker.close()

    def close(self) -> None:
        """Kills the workers and prevents new ones. Any thread may call this."""
        with self._lock:
            self._is_closed = True
        for worker in self._workers.values():
            worker.close()

    def interrupt_if_closed(self) -> None:
        """Raises `KeyboardInterrupt` in a thread that is still working after `close`."""
        if self._is_closed:
            raise KeyboardInterrupt


class _RaisedException:
    """Sent instead of the exception, which could need a framework to be unpickled."""

    def __init__(self, error: Exception) -> None:
        self.description = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _find_crash_location(stderr_tail: str) -> str:
    """The innermost Python call. There is none for a framework's own thread or an outside kill."""
    if not (frame := _CRASHED_FRAME.search(stderr_tail)):
        return ""
    file, line, function = frame.groups()
    return f", in {function} ({Path(*Path(file).parts[-2:])}, line {line})"


def _kill_process_group(leader_pid: int) -> None:
    if sys.platform == "win32":
        os.kill(leader_pid, signal.SIGTERM)
    else:
        os.killpg(leader_pid, signal.SIGKILL)


def serve_calls() -> None:
    """The main loop of a worker process."""
    # The pipes move to private descriptors, which `input` and `print` do not use.
    call_pipe, result_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()
    pending_calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive_calls() -> None:
        """Runs in a thread, so that it detects the parent's exit even during a call."""
        try:
            while True:
                pending_calls.put(pickle.load(call_pipe))
        except (EOFError, pickle.UnpicklingError):
            _kill_process_group(os.getpid())
        except Exception as error:  # a module that the call needs cannot be imported
            pending_calls.put((sys.exit, (repr(error),)))

    threading.Thread(target=receive_calls, daemon=True).start()
    while True:
        function, arguments = pending_calls.get()
        try:
            result = function(*arguments)
        except Exception as error:
            result = _RaisedException(error)
        pickle.dump(result, result_pipe)
        result_pipe.flush()
        del result  # it must not count towards the memory of the next call
