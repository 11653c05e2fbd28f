"""A port that crashes, times out or has a side effect fails that test, and the run continues."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

LOSS = ("--op", "distance_ratio_loss", "--dtype", "float64")


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("the condition was still false after 120 s")


def has_exited(pid):
    """A killed process whose parent also died may stay listed as a zombie."""
    listing = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    return listing.stdout.strip()[:1] in ("", "Z")


@pytest.mark.parametrize(
    ("framework", "name", "outcome", "failed_check", "message"),
    [
        ("numpy", "raise_error", "fail", "raised", "RuntimeError: [bold]no</b> \\x1b[31m tables"),
        ("numpy", "exit_process", "crashed", "crashed", "exited with status 3"),
        (
            "numpy",
            "cause_segfault",
            "crashed",
            "crashed",
            "Segmentation fault, in string_at (ctypes/",
        ),
        ("numpy", "exceed_timeout", "crashed", "hung", "timed out after 2 s"),
        ("numpy", "print_text", "fail", "printed", "printed 'debugging\\n'"),
        ("numpy", "overwrite_input", "fail", "changed its inputs", "wrote to x"),
        ("numpy", "skip_reduction", "fail", "wrong shape", "loss has shape (6, 5), not ()"),
        ("numpy", "return_none", "fail", "wrong shape", "returned no loss"),
        ("numpy", "return_text", "fail", "wrong type", "not an array of real numbers"),
        ("torch", "disable_grad_mode", "fail", "changed global state", "changed grad mode"),
    ],
)
def test_execution_failure_affects_only_its_case(
    run_command, get_port_source, framework, name, outcome, failed_check, message
):
    port = ("--impl", get_port_source(framework, name), "--framework", framework, "--grad", "none")
    timeout = ("--timeout", 2) if name == "exceed_timeout" else ()
    Path("a-file").touch()  # nothing can be saved under it, which must not change the results
    files = ("--json", "r.json", "--junit", "r.xml", "--save", "a-file")
    result = run_command("check", *port, *LOSS, *timeout, *files)

    tests = json.loads(Path("r.json").read_text())["verdicts"]
    actual = [(test["outcome"], test["faults"]) for test in tests]
    assert actual == [("pass", []), (outcome, [failed_check]), ("pass", [])]
    assert result.exit_code == 1
    assert message in result.output
    assert "The failing input was not saved" in result.output
    suite = ElementTree.parse("r.xml").find("testsuite").attrib
    assert (suite["tests"], suite["errors" if outcome == "crashed" else "failures"]) == ("3", "1")
    if timeout:
        wait_until(lambda: all(map(has_exited, Path("pids").read_text().split())))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_kills_workers_and_keeps_earlier_results(tmp_path, get_port_source, signal_number):
    (tmp_path / "r.json").write_text("an earlier result")
    program = "from sinkspec.cli import main; main()"
    port = ("--impl", get_port_source("numpy", "exceed_timeout"), "--framework", "numpy")
    command = [sys.executable, "-c", program, "check", *port, *LOSS, "--json", "r.json"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        wait_until((tmp_path / "pids").exists)
        os.kill(process.pid, signal_number)
        assert "Traceback" not in process.communicate()[1]

    wait_until(lambda: all(map(has_exited, (tmp_path / "pids").read_text().split())))
    assert (tmp_path / "r.json").read_text() == "an earlier result"
    if signal_number == signal.SIGINT:
        partial = json.loads((tmp_path / "r.partial.json").read_text())
        assert (partial["complete"], partial["subjects"][0]["outcome"]) == (False, "unfinished")
        assert [test["outcome"] for test in partial["verdicts"]] == ["pass"]
