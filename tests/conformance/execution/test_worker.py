import os

import pytest

from sinkspec.conformance.execution.worker import (
    Worker,
    WorkerCallError,
    WorkerDiedError,
    WorkerSupervisor,
)


def test_supervisor_replaces_only_dead_workers():
    with WorkerSupervisor(Worker) as supervisor:
        worker = supervisor.get_worker()
        with pytest.raises(WorkerCallError, match="ValueError: invalid literal"):
            worker.call_function(int, "text", timeout=60)
        assert supervisor.get_worker() is worker
        with pytest.raises(WorkerDiedError, match="exited with status 5"):
            worker.call_function(os._exit, 5, timeout=60)
        replacement = supervisor.get_worker()
        assert replacement.call_function(abs, -3, timeout=60) == 3
    assert not replacement.is_alive
    with pytest.raises(KeyboardInterrupt):
        supervisor.get_worker()
