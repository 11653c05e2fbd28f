"""`sinkspec record`, with asv itself."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sinkspec.asv_benches.commands.record import run
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection

PORT = ("--impl", "port.py:sinkhorn", "--op", "sinkhorn")
BENCHMARK = "ops.Operations.track_iterations"


@pytest.fixture(autouse=True)
def isolate_home(tmp_path, monkeypatch):
    """asv keeps its description of the machine there."""
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no commit 'nowhere'"),
        (["--machine", "../up"], "--machine"),
        (["--bench", "("], "not a regular expression"),
    ],
)
@pytest.mark.usefixtures("port_repository")
def test_invalid_arguments(cli, arguments, message):
    result = cli("record", *PORT, *arguments)
    assert result.exit_code == 2
    assert message in result.words


def test_unreachable_commit_is_rejected(port_repository, cli):
    unreachable = port_repository.commit_all()
    port_repository.run_git("reset", "--hard", "HEAD^")
    result = cli("record", unreachable, *PORT)
    assert result.exit_code == 2
    assert "is on no branch or tag" in result.words


@pytest.mark.usefixtures("port_repository")
def test_closed_stdout_exits_141_without_traceback():
    command = [sys.executable, "-c", "from sinkspec.cli import main; main()", "record", *PORT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


@pytest.fixture
def released_history(empty_repository, released_directory, tmp_path, monkeypatch):
    """A repository with one commit of a port with 20 sweeps, which version 0.2.0 recorded."""
    empty_repository.write_file("port.py", (released_directory / "port.py.txt").read_text())
    with monkeypatch.context() as patch:  # these dates reproduce the recorded commit's hash
        patch.setenv("GIT_AUTHOR_DATE", "2027-01-01T00:00:00Z")
        patch.setenv("GIT_COMMITTER_DATE", "2027-01-01T00:00:00Z")
        assert empty_repository.commit_all().startswith("2aa346c9")
    environment_name = "existing-py" + sys.executable.replace("/", "_")
    for path in released_directory.glob("asv_results/here/*"):
        name, text = (
            each.replace("ENVIRONMENT_NAME", environment_name).replace(
                "PYTHON_PATH", sys.executable
            )
            for each in (path.name, path.read_text())
        )
        empty_repository.write_file(f".asv/results/here/{name}", text)
    empty_repository.write_file(".asv/.gitignore", "*\n")
    machine = json.loads(Path(".asv/results/here/machine.json").read_text())
    machines = {"version": machine.pop("version"), "here": machine}
    (tmp_path / ".asv-machine.json").write_text(json.dumps(machines))
    return empty_repository


def test_recorded_commits_extend_series_of_version_0_2_0(released_history, cli):
    repository = released_history
    expected, new_commits = {repository.run_git("rev-parse", "HEAD"): 20}, []
    for sweep_count in (25, 30):
        repository.write_port(sweep_count)
        new_commits.append(repository.commit_all())
        expected[new_commits[-1]] = sweep_count
    repository.run_git("branch", "unmerged")
    repository.run_git("checkout", "--quiet", "HEAD^")
    repository.write_port(extra="raise ValueError")  # uncommitted, so not recorded
    options = ("--bench", "track_iterations.*single", "--machine", "here")
    assert cli("record", *new_commits, *PORT, *options).exit_code == 0
    own_problem = ("--shape", "6x5", "--eps", 0.1, "--sweeps", 30, "--bench", "track_error")
    assert cli("record", new_commits[1], *PORT, *own_problem, "--machine", "here").exit_code == 0
    stored = json.loads(next(Path(".asv/results/here").glob(f"{new_commits[1][:8]}-*")).read_text())
    errors, (names, _) = stored["results"]["ops.Operations.track_error"][:2]
    assert names[-1] == repr("shape 6x5: 6 x 5, float32, eps 0.1, 30 sweeps")
    assert [error <= 1 for error in errors if error and error > 0] == [True]
    recorded = {}
    for path in Path(".asv/results/here").glob("*-*.json"):
        stored = json.loads(path.read_text())
        values = stored["results"][BENCHMARK][0]
        recorded[stored["commit_hash"]] = next(value for value in values if value and value > 0)
    assert recorded == expected
    series = [
        sorted(value for _, values in json.loads(path.read_text()) for value in values if value)
        for path in Path(".asv/html/graphs").glob(f"arch-*/**/{BENCHMARK}.json")
    ]
    assert sorted(filter(None, series)) == [[20, 25], [20, 25, 30]]  # one for each branch
    assert repository.run_git("status", "--porcelain") == "M port.py"


@pytest.mark.parametrize(("op", "selects_both_suites"), [(None, True), ("sinkhorn", False)])
def test_selection_leaves_out_other_series(op, selects_both_suites):
    tracked = TrackedCode(["numpy"], WorkloadSelection(op))
    (option,) = run._build_selection(tracked, ["sinkhorn"], [])
    expected = {
        "ops.Operations.track_time('sinkhorn', 'numpy fused eager')": True,
        "ops.Operations.track_time('sinkhorn', 'torch fused eager')": False,
        "ops.Operations.track_time('sinkhorn: 3 sweeps', 'numpy fused eager')": False,
        "ops.Workloads.track_time('prompts', 'numpy fused eager')": selects_both_suites,
    }
    pattern = option.removeprefix("--bench=")
    assert {name: bool(re.search(pattern, name)) for name in expected} == expected
