"""Devices are set up before a framework starts, so most of these tests run a script beside them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import pytest


@pytest.fixture(scope="session")
def run_scripts():
    """Runs commands `(script, *arguments)` concurrently, and returns the JSON that each printed."""

    def run_commands(*commands, **environment):
        with ExitStack() as stack:
            logs = [stack.enter_context(TemporaryFile("w+")) for _ in commands]
            processes = []
            for (script, *arguments), log in zip(commands, logs, strict=True):
                command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
                env = os.environ | {"OMP_NUM_THREADS": "1"} | environment
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=env))
                stack.callback(processes[-1].kill)
            codes = [process.wait() for process in processes]
            texts = [log.read() for log in logs if log.seek(0) == 0]
        assert not any(codes), "\n".join(texts)
        return [json.loads(text.rpartition("findings: ")[2].splitlines()[0]) for text in texts]

    return run_commands
