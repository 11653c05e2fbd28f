"""`sinkspec gate`, on real repositories and in real processes."""

import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from sinkspec.asv_benches.commands.gate import verdicts
from sinkspec.asv_benches.commands.gate.results import FORMAT, BenchmarkComparison, Verdict
from sinkspec.asv_benches.commands.gate.summary import format_markdown
from sinkspec.asv_benches.measurement.statistics import Estimate
from sinkspec.cli.common import console
from sinkspec.cli.gate import print_gate_results

PORT = ("--impl", "port.py:sinkhorn", "--op", "sinkhorn")
SINGLE = ("-w", "sinkhorn-single")
NUMPY_NATIVE = ("-b", "numpy", "-e", "native")


@pytest.fixture
def run_gate(cli, tmp_path):
    """Returns the results of a gate that includes the workload `sinkhorn-single`."""

    def run_and_read(*arguments):
        result = cli("gate", *arguments, *SINGLE, "--time-limit", 0, "--json", tmp_path / "out")
        results = FORMAT.read_record(tmp_path / "out")
        assert result.exit_code == results.exit_status
        return results

    return run_and_read


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_unchanged_code_is_timed_without_modifying_repository(port_repository, run_gate):
    port_repository.write_file("untracked.txt", "kept")
    before = get_modification_times(port_repository.directory)
    (benchmark,) = run_gate("HEAD", *PORT).benchmarks
    assert len(benchmark.round_ratios) == 3
    assert [outcome.error_ratio <= 1 for outcome in benchmark.outcomes] == [True, True]
    assert get_modification_times(port_repository.directory) == before


@pytest.mark.parametrize(
    ("change", "verdict", "exit_status"),
    [
        ({"sweeps": 90}, "more iterations", 1),
        ({"sweeps": 2}, "broken", 2),
        ({"extra": "raise ValueError('<b>|</b>')"}, "broken", 2),
        ({"extra": "os.abort()"}, "broken", 2),
        ({"extra": "("}, "broken", 2),
        ({"name": "renamed.py"}, "vanished", 2),
    ],
)
def test_verdict_on_uncommitted_change(port_repository, run_gate, change, verdict, exit_status):
    (port_repository.directory / "port.py").unlink()
    port_repository.write_port(**change)
    results = run_gate("HEAD", *PORT)
    assert (results.benchmarks[0].verdict, results.exit_status) == (verdict, exit_status)
    summary = format_markdown(results)
    assert f"| {verdict} |" in summary
    assert "<b>" not in summary


@pytest.fixture
def set_first_round_result(monkeypatch):
    """Ends the gate after one round, whose times get this verdict and interval."""

    def set_result(verdict, *ratio):
        monkeypatch.setattr(verdicts, "MIN_ROUND_COUNT", 1)
        monkeypatch.setattr(verdicts, "compare_times", lambda *_: (verdict, Estimate(*ratio)))

    return set_result


def test_fault_that_the_workloads_miss_is_found_by_the_core_cases(
    port_repository, run_gate, set_first_round_result
):
    """The timed workloads have uniform weights."""
    set_first_round_result(Verdict.SAME, 1, 1, 1)
    port_repository.write_port(extra="a = np.full_like(a, a.mean())")
    results = run_gate("HEAD", *PORT, "--sweeps", 60)
    conformance, timed = results.benchmarks
    assert (conformance.verdict, results.exit_status) == ("broken", 2)
    assert "Likely cause" in conformance.note
    assert timed.outcomes[1].error_ratio <= 1


def test_declared_batch_only_port_is_gated_on_own_shape(
    empty_repository, declare_port, cli, tmp_path, set_first_round_result
):
    source, convention = declare_port("numpy", "normalize_in_place")
    shutil.copy(source.rpartition(":")[0], "port.py")
    empty_repository.commit_all()
    set_first_round_result(Verdict.INCONCLUSIVE, 1.5, 1.2, 1.9)
    port = ("--impl", "port.py:normalize_in_place", "--convention", convention, "--shape", "6x6")
    result = cli("gate", "HEAD", *port, "--time-limit", 0, "--json", tmp_path / "out")
    results = FORMAT.read_record(tmp_path / "out")
    assert [(each.name, each.verdict) for each in results.benchmarks] == [
        ("shape 6x6, numpy port eager", "slower"),
        ("shape 6x6 with gradient, numpy port eager", "unsupported"),
    ]
    assert result.exit_code == 1
    assert "In the head, port.py:normalize_in_place conforms" in result.words


def test_table_has_one_line_for_each_benchmark_at_80_columns(
    extract_released_file, monkeypatch, capsys
):
    results = FORMAT.read_record(extract_released_file("gate.json"))
    results.benchmarks = [
        BenchmarkComparison(
            name="distance_ratio_loss with gradient, tensorflow native graph",
            verdict=verdict,
            note="a long note " * 10,
            seconds=[1.234e-3, 12.34e-6],
            ratio=Estimate(0.912, 0.857, 0.975),
        )
        for verdict in (Verdict.INCONCLUSIVE, Verdict.MORE_ITERATIONS)
    ]
    monkeypatch.setattr(console, "_width", 80)
    print_gate_results(results)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "distance_ratio_loss + grad inconclusive 1.23 ms 12.3 us 0.91 (0.86-0.97)" in lines


@pytest.fixture
def sinkspec_repository(empty_repository):
    """A repository with the layout and the code of the sinkspec under test."""
    table = ["[tool.setuptools.package-dir]"]
    for package in ("", ".spec", ".backends", ".conformance"):
        source, directory = (
            import_module(f"sinkspec{package}").__path__[0],
            package[1:] or "frontend",
        )
        skipped = ("__pycache__", "spec", "backends", "conformance", "asv_benches")
        shutil.copytree(source, directory, ignore=shutil.ignore_patterns(*skipped))
        table.append(f'"sinkspec{package}" = "{directory}"')
    empty_repository.write_file("pyproject.toml", "\n".join(table))
    empty_repository.commit_all()
    return empty_repository


def test_base_and_head_import_their_own_sinkspec(sinkspec_repository, run_gate):
    with open("backends/numpy/__init__.py", "a") as module:
        module.write("\nraise RuntimeError('only in the second commit')\n")
    sinkspec_repository.commit_all()
    sinkspec_repository.run_git("checkout", "--quiet", "HEAD^", "--", ".")
    for names, statuses in ((["HEAD^", "HEAD"], ["ran", "failed"]), (["HEAD"], ["failed", "ran"])):
        outcomes = run_gate(*names, *NUMPY_NATIVE).benchmarks[0].outcomes
        assert [outcome.status for outcome in outcomes] == statuses
        assert "only in the second commit" in outcomes[statuses.index("failed")].note


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.usefixtures("sinkspec_repository")
def test_revision_needs_only_documented_names(run_gate, backend):
    """The head lacks the harness, and every module that it imports from the spec and backends."""
    shutil.rmtree("conformance")
    renamed = {"spec": ("result", "signatures", "rules"), "backends": ("registry", "driver")}
    for path in [*Path("backends").glob("*/driver.py"), *Path("spec").glob("*.py")]:
        if path.stem not in ("__init__", *renamed["spec"]):
            path.unlink()
    for package, names in renamed.items():
        for name in names:
            Path(package, f"{name}.py").rename(Path(package, f"moved_{name}.py"))
            for path in Path().rglob("*.py"):
                text = path.read_text().replace(f"{package}.{name}", f"{package}.moved_{name}")
                statement = rf"(from sinkspec\.{package} import .*)\b{name}\b"
                path.write_text(re.sub(statement, rf"\1moved_{name} as {name}", text))
    # With a second workload, a task is sent to a worker that has already switched revision.
    results = run_gate("HEAD", "-b", backend, "-e", "native", "-w", "sinkhorn-mixing")
    outcomes = [outcome for benchmark in results.benchmarks for outcome in benchmark.outcomes]
    assert [(x.status, x.note, x.error_ratio <= 1) for x in outcomes] == [("ran", "", True)] * 4


@pytest.mark.usefixtures("sinkspec_repository")
def test_missing_module_is_not_imported_from_installation(run_gate):
    Path("spec/result.py").unlink()
    assert run_gate("HEAD", *NUMPY_NATIVE).benchmarks[0].verdict == "broken"


def test_missing_module_is_not_imported_from_working_tree(empty_repository, run_gate, monkeypatch):
    empty_repository.write_port(extra="import utilities")
    empty_repository.commit_all()
    empty_repository.write_file("utilities.py", "")
    monkeypatch.setenv("PYTHONPATH", str(empty_repository.directory))
    (benchmark,) = run_gate("HEAD", "HEAD", *PORT).benchmarks
    assert "utilities is not in this revision" in benchmark.note


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", *PORT], "no commit 'nowhere'"),
        (["HEAD"], "is not sinkspec"),
        (["HEAD", "--impl", "port.py:sinkhorn"], "--impl needs --op"),
        (["HEAD", *PORT, "-w", "align"], "no workload 'align'"),
        (["HEAD", *PORT, "--markdown", "."], "it is a directory"),
        (["HEAD", *PORT, "--threshold", "nan"], "--threshold"),
        (["HEAD", "--impl", "/port.py:f", "--op", "sinkhorn"], "repository's root"),
        (["HEAD", "--impl", "port.py:f", "--op", "sinkhorn", *SINGLE], "Nothing measured"),
        (["HEAD", "--impl", "none.py:f", "--op", "sinkhorn"], "no such file: none.py"),
        (["HEAD", "--impl", "port.py:os.getcwd", *PORT[2:], *SINGLE], "cannot call os.getcwd()"),
    ],
)
@pytest.mark.usefixtures("port_repository")
def test_invalid_arguments(cli, arguments, message):
    result = cli("gate", *arguments)
    assert result.exit_code == 2
    assert message in result.words


def test_directory_outside_git_is_rejected(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "is not in a git repository" in cli("gate", "HEAD").words


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_the_command(empty_repository, tmp_path, signal_number):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    hang = f"p = open({str(pipe_path)!r}, 'w'); print(file=p, flush=True); os.system('sleep 600')"
    empty_repository.write_port(extra=hang)
    empty_repository.commit_all()
    command = [sys.executable, "-c", "from sinkspec.cli import main; main()", "gate", "HEAD", *PORT]
    (json_path := tmp_path / "gate.json").write_text("an earlier result")
    with (
        subprocess.Popen([*command, *SINGLE, "--json", json_path], stderr=subprocess.PIPE) as gate,
        pipe_path.open() as pipe,
    ):
        pipe.readline()
        gate.send_signal(signal_number)
        pipe.read()  # returns once every worker that opened the pipe has ended
        assert b"Traceback" not in gate.stderr.read()
    assert gate.returncode != 0
    assert json_path.read_text() == "an earlier result"
