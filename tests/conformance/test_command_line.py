"""Invalid arguments, missing backends and the replay command, through the command line."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from sinkspec.backends import registry
from sinkspec.backends.registry import load_driver
from sinkspec.conformance.storage import checkpoints

SINKHORN = ("--op", "sinkhorn", "--framework", "numpy")
LOSS = ("--op", "distance_ratio_loss", "--framework", "numpy")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--backend", "mxnet"], "no backend 'mxnet'; choose from numpy"),
        (["check", "--case", "nothing*"], "no case matches 'nothing*'"),
        (["check", "--level", "deep"], "level must be one of"),
        (["check", "--engine", "turbo"], "engine must be one of"),
        (["check", "--backend", "numpy", "--mode", "compiled"], "nothing was checked"),
        (["check", "--tol", "1e-3"], "add --impl"),
        (["check", "--timeout", "0"], "timeout must be above 0"),
        (["check", "--json", "."], "it is a directory"),
        (["check", "--known-failures", "none.toml"], "cannot read none.toml"),
        (["check", "--impl", "port.py:f"], "needs --op and --framework"),
        (["check", "--impl", "port.py", *LOSS], "expected FILE.py:FUNCTION"),
        (["check", "--impl", "missing.py:f", *LOSS], "no such file: missing.py"),
        (["check", "--impl", "missing:f", *LOSS], "No module named 'missing'"),
        (["check", "--impl", "port.py:g", *LOSS], "port.py has no function 'g'"),
        (["check", "--impl", "port.py:number", *LOSS], "is not a function"),
        (["check", "--impl", "broken.py:f", *LOSS], "cannot import broken.py: SyntaxError"),
        (["check", "--impl", "exits.py:f", *LOSS], "exited with status 7"),
        (["check", "--impl", "port.py:f", *LOSS, "--sweeps", "3"], "are for sinkhorn and align"),
        (["check", "--impl", "port.py:f", *SINKHORN, "--case", "exact"], "no case matches"),
        (["check", "--impl", "port.py:f", *SINKHORN, "--tol", "nan"], "tol must be between"),
        (["check", "--impl", "port.py:f", *SINKHORN, "--replay", "."], "cannot read manifest"),
        (["compare", "port.py:f", "numpy", "--op", "sinkhorn"], "give --framework"),
        (["rivals", "--rival", "mine"], "no rival matches 'mine'"),
        (["fuzz", "--engine", "turbo"], "numpy has no engine 'turbo'"),
        (["vectors", "export", "out", "--dtype", "bfloat16"], "no selected case"),
    ],
)
def test_invalid_arguments_exit_with_one_line(assert_rejected, arguments, message):
    Path("port.py").write_text("number = 1\ndef f(*arguments): pass")
    Path("broken.py").write_text("def f(:")
    Path("exits.py").write_text("import os; os._exit(7)")
    assert_rejected(arguments, message)


def test_cuda_is_used_or_rejected(run_command, assert_rejected):
    arguments = ["check", "--backend", "numpy", "--device", "cuda", "--case", "pairs"]
    if "cuda" in load_driver("numpy").devices():
        assert run_command(*arguments).exit_code == 0
    else:
        assert_rejected(arguments, "numpy finds no cuda device")


def test_empty_run_lists_every_reason_and_leaves_no_file(assert_rejected, monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(registry, "is_installed", lambda name: name == "numpy")
    assert_rejected(
        ["check", "--mode", "compiled", "--json", "r.json"],
        "pip install torch; not installed; run: pip install jax",
    )
    assert not list(Path().iterdir())


def test_missing_backend_is_not_run(run_command, assert_rejected, monkeypatch):
    monkeypatch.setattr(registry, "is_installed", lambda name: name == "numpy")
    assert_rejected(["check", "--backend", "jax"], "pip install jax")
    result = run_command("check", "--case", "pairs", "--json", "r.json")
    outcomes = [each["outcome"] for each in json.loads(Path("r.json").read_text())["subjects"]]
    assert outcomes[:4] == ["conforms", "not run", "not run", "not run"]
    assert "jax: not installed; run: pip install jax" in result.output


def test_printed_command_replays_smallest_failure(run_command, get_port_source):
    path, _ = get_port_source("numpy", "").rsplit(":", 1)
    port = Path(shutil.copy(path, "my $port's file.py"))
    result = run_command("check", "--impl", f"{port}:double_eps", *SINKHORN, "--dtype", "float64")
    assert "has cost (2, 2), a (2,), b (2,)" in result.output
    (command,) = [line for line in result.output.splitlines() if "--replay" in line]
    _, *arguments = shlex.split(command)

    replayed = run_command(*arguments)
    assert replayed.exit_code == 1
    assert "Likely cause: eps is 2× the one given" in replayed.output
    port.write_text(port.read_text().replace("2 * eps", "eps"))
    assert run_command(*arguments).exit_code == 0
