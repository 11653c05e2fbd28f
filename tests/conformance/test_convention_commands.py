"""`identify`, and conventions and the user's data in `check` and `compare`, end to end."""

import json
import shlex
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from sinkspec.cli import common
from sinkspec.conformance.storage.check_results import CHECK_FORMAT, Outcome

NUMPY = ("--framework", "numpy")
IMPL = ("--impl", "styles.py:assign_clusters")
CONVENTION = """\
format = "sinkspec-convention"
version = 1
op = "sinkhorn"
framework = "numpy"
eps = 0.05
arguments = {out = "scores", epsilon = "eps", iterations = "sweeps"}
returns.scale = "rows"
domain.batch = "none"
iteration = {sweeps = 3, first = "columns"}
"""


@pytest.fixture(autouse=True)
def _write_user_files(run_command):
    shutil.copy(Path(__file__).parent / "ports/numpy_styles.py", "styles.py")
    Path("swav.toml").write_text(CONVENTION)


def find_printed_arguments(output, word):
    (command,) = [line for line in output.splitlines() if "sinkspec " in line and word in line]
    return shlex.split(command)[1:]


def test_identify_prints_the_command_that_gives_the_verdict(run_command):
    Path("my $package/models").mkdir(parents=True)
    shutil.move("styles.py", "my $package")
    Path("my $package/models/head.py").write_text("from ..styles import assign_clusters")
    arguments = ("identify", "--impl", "my $package/models/head.py:assign_clusters", *NUMPY)
    identified = run_command(*arguments)
    assert identified.exit_code == 0
    assert "sinkspec.sinkhorn(-out.mT, eps=epsilon, sweeps=3)" in identified.output

    check_arguments = find_printed_arguments(identified.output, "--convention")
    checked = run_command(*check_arguments, "--json", "r.json", "--junit", "r.xml")
    (summary,) = CHECK_FORMAT.read_record(Path("r.json")).implementations
    assert (checked.exit_code, summary.convention.iteration.first) == (0, "columns")
    for text in (checked.output, Path("r.xml").read_text(), summary.convention_description[0]):
        assert "It computes 3 Sinkhorn sweeps, columns first." in text

    edited = Path("assign_clusters.toml").read_text().replace("sweeps = 3", "sweeps = 4")
    Path("assign_clusters.toml").write_text(edited)
    refused = run_command(*arguments)
    assert (refused.exit_code, Path("assign_clusters.toml").read_text()) == (2, edited)


def test_misfit_prints_the_cause_and_writes_no_convention(run_command):
    result = run_command("identify", "--impl", "styles.py:add_constant", *NUMPY, "--out", "c.toml")
    assert (result.exit_code, Path("c.toml").exists()) == (1, False)
    assert "Cause: the constant 1e-06" in result.output
    assert "--out c.toml --declare deviations.added_constant=1e-06" in result.output


def test_probe_that_never_returns_is_stopped(assert_rejected):
    Path("loop.py").write_text("def solve(cost):\n    while True: pass")
    arguments = ["identify", "--impl", "loop.py:solve", *NUMPY, "--timeout", "0.2"]
    assert_rejected(arguments, "timed out after 0.2 s")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["check", *IMPL, "--op", "sinkhorn", *NUMPY],
            "cannot call assign_clusters(out, epsilon=0.05, iterations=3) with (cost, a, b, eps)",
        ),
        (
            ["identify", "--impl", "styles.py:require_model", *NUMPY, "--op", "sinkhorn"],
            "Use --declare to give arguments.cost, arguments.model a role",
        ),
        (["identify", *IMPL, *NUMPY, "--declare", "domain.sqare=true"], "unknown key domain.sqare"),
        (["identify", *IMPL, *NUMPY, "--declare", "square"], "--declare must be KEY=VALUE"),
        (["identify", *IMPL, *NUMPY, "--declare", "arguments.out=score"], "got 'score'"),
        (["check", "--convention", "swav.toml"], "--convention describes a port; add --impl"),
        (["check", *IMPL, "--convention", "none.toml"], "cannot read none.toml"),
        (["check", *IMPL, "--convention", "swav.toml", "--op", "align"], "--op align contradicts"),
        (["check", *IMPL, "--convention", "swav.toml", "--eps", "1"], "add --shape or --data"),
        (["check", *IMPL, "--convention", "swav.toml", "--data", "w.npz"], "uniform row weights"),
    ],
)
def test_unusable_port_or_option_exits_with_one_line(assert_rejected, arguments, message):
    np.savez("w.npz", cost=np.eye(2), a=[0.2, 0.8])
    assert_rejected(arguments, message)


def test_every_problem_of_the_users_batch_counts_and_replays(run_command):
    cost = np.random.default_rng(0).random((3, 5, 4), np.float32)
    cost[2] += 100  # the kernel underflows
    np.savez("batch.npz", cost=cost)
    options = ("--convention", "swav.toml", "--data", "batch.npz", "--sweeps", "2")
    failed = run_command("check", *IMPL, *options)
    assert (failed.exit_code, "It computes 2 Sinkhorn sweeps" in failed.output) == (1, True)
    assert run_command(*find_printed_arguments(failed.output, "--replay")).exit_code == 1


def test_backend_is_compared_under_the_ports_convention(run_command):
    options = ("--convention", "swav.toml", "--shape", "30x7", "--dtype", "float64")
    result = run_command("compare", IMPL[1], "numpy", *options, "--json", "r.json")
    stored = json.loads(Path("r.json").read_text())
    assert (result.exit_code, stored["conventions"][1]) == (0, None)
    assert [row["differences"]["plan"] < 1e-12 for row in stored["rows"]] == [True]


@pytest.mark.parametrize("name", ["return_value_first", "return_value_alone", "require_square"])
def test_batched_port_with_another_convention_is_pointed_to_identify(
    load_port, run_port_cases, name
):
    _, summary = run_port_cases(load_port(f"numpy_styles:{name}")[0], patterns=["batch"])
    assert summary.accepts_batches
    assert "sinkspec identify --impl" in summary.notes[-1]
    assert ("only square problems" in summary.notes[0]) == (name == "require_square")


def test_loss_is_not_failed_on_a_shape_that_it_never_claimed(load_port, run_port_cases):
    port, _ = load_port("numpy_styles:compute_mean_triplet_loss", "triplet_loss")
    tests, summary = run_port_cases(port)
    assert {test.outcome for test in tests} == {Outcome.PASS}
    assert summary.notes == [
        "The loss is written for one batch axis, so it was checked only with one."
    ]


def test_log_shows_progress_during_one_slow_case(monkeypatch, capsys):
    seconds = count(0, 0.5)
    monkeypatch.setattr(common.error_console, "get_time", lambda: next(seconds))
    with common.show_progress("Checking") as update_progress:
        for _ in range(100):
            update_progress(0, 8, "")
    assert capsys.readouterr().err.count("Checking: 0/8\n") >= 2
