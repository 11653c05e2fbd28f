import os
import signal

import pytest
from typer.testing import CliRunner

from sinkspec.cli import app
from sinkspec.conformance.execution.environment import raise_gc_threshold

# For the test processes and their children. A test runs each XLA program about once, so optimising
# it is waste. With a worker on each core, a thread that spins while it waits slows the other.
ENVIRONMENT = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
}


def pytest_configure():
    os.environ.update(ENVIRONMENT | dict(os.environ))
    raise_gc_threshold()
    # A background job starts with SIGINT ignored, which the commands under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def cli():
    """Runs the command in this process. The result's `words` are its output, unwrapped."""

    def run_command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.words = " ".join(result.output.split())
        return result

    return run_command
