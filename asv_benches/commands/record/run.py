"""Records commits with asv in the running environment, and publishes the site."""

import json
import os
import pickle
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sinkspec.asv_benches.commands.record import series
from sinkspec.asv_benches.commands.record.suite_parameters import SuiteConfig
from sinkspec.asv_benches.commands.record.suite_runner import RecordPlan
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import revisions
from sinkspec.conformance.storage import files

_ASV_DIRECTORY = ".asv"
_ASV_BENCHMARK_FAILED = 2  # the exit status of `asv run`


def _prepare_configuration(repository: Path, tracked: TrackedCode) -> Path:
    """sinkspec has its own file. For a user's function, one is written for the installed suites."""
    if not tracked.impl:
        return repository / "asv.conf.json"
    path = repository / _ASV_DIRECTORY / "asv.conf.json"
    content = {
        **{"version": 1, "project": repository.name, "repo": "..", "branches": ["HEAD"]},
        "benchmark_dir": str(Path(__file__).parents[2] / "suites"),
        "environment_type": "existing",
        "launch_method": "spawn",
    }
    files.write_text(path, json.dumps(content, indent=1) + "\n")
    files.write_text(path.with_name(".gitignore"), "*\n")
    return path


def _get_site_branches(repository: Path, branches: Sequence[str]) -> list[str]:
    """`branches`, and enough recorded commits for every result to be on one of them.

    asv leaves out, with only a warning, a commit that is no branch's first-parent ancestor.
    """

    def list_commits(*arguments: str) -> list[str]:
        return revisions.run_git(repository, "rev-list", *arguments, "--").decode().split()

    recorded = {
        path.name.partition("-")[0] for path in (repository / _ASV_DIRECTORY).glob("results/*/*-*")
    }
    selected, shown = list(branches), set(list_commits("--first-parent", *branches))
    for commit in list_commits("--all", "--topo-order"):
        if commit[:8] in recorded and commit not in shown:
            selected.append(commit[:12])
            shown.update(list_commits("--first-parent", commit))
    return selected


def _write_site_configuration(repository: Path, config: Path) -> Path:
    content = json.loads(config.read_text(encoding="utf-8"))
    content |= {"repo": "..", "results_dir": "results", "html_dir": "html", "env_dir": "env"}
    content["branches"] = _get_site_branches(repository, content["branches"])
    path = repository / _ASV_DIRECTORY / "site.conf.json"
    files.write_text(path, json.dumps(content, indent=1) + "\n")
    return path


def _run_asv(config: Path, *arguments: str, environment: Mapping[str, str] | None = None) -> int:
    """Returns asv's exit status. Its output is relayed, to omit its tracebacks after Ctrl-C."""
    command = [sys.executable, "-P", "-u", "-m", "asv", *arguments, "--config", str(config)]
    with subprocess.Popen(
        command,
        cwd=config.parent,
        env=os.environ | dict(environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                print(line, end="", flush=True)
            return process.wait()
        except BaseException:
            process.send_signal(signal.SIGINT)  # asv then terminates its own children
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=5)
            process.kill()
            raise


def _register_machine(machine: str | None, device: str) -> str:
    """Returns the machine's name. Unlike `asv machine --yes`, it keeps an existing description."""
    from asv.machine import Machine, MachineCollection
    from asv.util import UserError

    description = Machine.get_defaults()
    name = machine or description["machine"]
    if device != "cpu":  # a separate series from the CPU's
        name += f"-{device}"
    if Path(name).name != name or name.startswith((".", "-")):
        raise MeasurementError(f"--machine must be usable as a directory name, got {machine!r}")
    with suppress(UserError):
        if MachineCollection.load(name)["machine"] == name:
            return name
    MachineCollection.save(name, description | {"machine": name})
    return name


def _build_selection(
    tracked: TrackedCode, workload_names: Sequence[str], patterns: Sequence[str]
) -> list[str]:
    """asv's `--bench` options.

    The suites list every backend and every recorded workload, so that the site keeps those that
    this run leaves out.
    """
    names = "|".join(re.escape(repr(name)) for name in workload_names)
    workload_pattern = rf"ops\.Operations\.\w+\((?:{names}), "
    if tracked.selection.is_standard and not tracked.selection.op:
        workload_pattern += r"|ops\.Workloads\."
    prefix = rf"^(?={workload_pattern})(?=.*, '({'|'.join(tracked.backends)}) )"
    return [f"--bench={prefix}.*(?:{pattern})" for pattern in patterns or [""]]


def record_commits(
    directory: Path,
    names: Sequence[str],
    tracked: TrackedCode,
    patterns: Sequence[str],
    machine: str | None,
) -> tuple[Path, list[str]]:
    """Returns the site's directory, and the commits on which a benchmark failed.

    Each commit is measured from a copy of it, so nothing uncommitted enters the history.
    """
    if not find_spec("asv"):
        raise MeasurementError("asv is not installed; run: pip install asv")
    for pattern in patterns:
        try:
            re.compile(f"(?:{pattern})")
        except re.error as error:
            raise MeasurementError(
                f"{pattern!r} is not a regular expression: {error.msg}"
            ) from None
    repository = revisions.find_repository(directory)
    commits = [revisions.resolve_commit(repository, name) for name in names]
    for name, commit in zip(names, commits, strict=True):
        if revisions.run_git(repository, "rev-list", "--max-count=1", commit, "--not", "--all"):
            raise MeasurementError(
                f"{name} is on no branch or tag, so asv cannot show it; "
                f"run: git branch NAME {commit[:8]}"
            )
    copies = [revisions.export_revision(repository, commit) for commit in commits]
    tracked = tracked._replace(backends=tracked.resolve_backends(copies))
    tasks = series.build_named_tasks(tracked)
    recorded_names = series.list_recorded_names(repository / _ASV_DIRECTORY / "results")
    workload_names = list(dict.fromkeys([*recorded_names, *tasks]))
    config = _prepare_configuration(repository, tracked)
    machine = _register_machine(machine, tracked.device)
    failed_labels = []
    selection = _build_selection(tracked, list(tasks), patterns)
    with tempfile.TemporaryDirectory() as temporary_directory:
        plan_path = Path(temporary_directory, "plan.pickle")
        plan_path.write_bytes(pickle.dumps(RecordPlan(tracked, tasks)))
        for commit, revision in zip(commits, copies, strict=True):
            options = ["--python=same", "--record-samples", "--show-stderr", "--no-pull"]
            options += [f"--set-commit-hash={commit}", f"--machine={machine}", *selection]
            suite_config = SuiteConfig(
                tracked.impl,
                workload_names,
                str(plan_path),
                str(revision.directory),
                str(repository),
            )
            status = _run_asv(config, "run", *options, environment=suite_config.to_environment())
            if status == _ASV_BENCHMARK_FAILED:
                failed_labels.append(revision.label)
            elif status:
                raise MeasurementError(
                    f"asv could not record {revision.label}; see its output above"
                )
    if _run_asv(_write_site_configuration(repository, config), "publish", "--no-pull"):
        raise MeasurementError("the results are recorded, but asv could not publish them")
    return repository / _ASV_DIRECTORY / "html", failed_labels


def build_preview_command(site: Path) -> str:
    return shlex.join(["python", "-m", "http.server", "--bind", "127.0.0.1", "-d", str(site)])
