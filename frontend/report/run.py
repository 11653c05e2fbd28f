"""Runs a quick check and bench of the installed backends, and saves the report's JSON files."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from sinkspec.asv_benches.commands.bench.run import BenchOptions, run_benchmarks
from sinkspec.conformance.cases import CASES, Case
from sinkspec.conformance.execution.environment import raise_gc_threshold
from sinkspec.conformance.runner import ProgressCallback, run_backend_check
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import ConformanceStatus, Outcome
from sinkspec.report import plan_results, plans

_FILE_NAMES = _CHECK_FILE, _BENCH_FILE, _PLANS_FILE = "check.json", "bench.json", "plans.json"


class _ReportCases(CaseSelection):
    """The quick level, and the hardest real problem at its full size."""

    def select_cases(self) -> list[Case]:
        return [*super().select_cases(), CASES["sinkhorn/colours-sharp-large"]]


def create_staging_directory(output_directory: Path) -> Path:
    """A run writes here, so that an interrupted one replaces no earlier result."""
    prefix = time.strftime("unfinished-%Y%m%d-%H%M-")
    return Path(tempfile.mkdtemp(prefix=prefix, dir=output_directory))


@contextmanager
def _skip_jax_optimisation() -> Iterator[None]:
    """For worker processes. A check runs each compiled program about once, so optimising is waste.

    The benchmarks verify and time optimised programs, as `sinkspec check` verifies them.
    """
    variable = "JAX_DISABLE_MOST_OPTIMIZATIONS"
    is_user_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if not is_user_set:
            del os.environ[variable]


def write_results(
    directory: Path,
    backends: Sequence[str],
    device: str,
    show_progress: Callable[[str], AbstractContextManager[ProgressCallback]],
) -> None:
    raise_gc_threshold()  # the benchmarks import and trace in this process
    with show_progress("check") as progress, _skip_jax_optimisation():
        selection, path = _ReportCases(device=device), directory / _CHECK_FILE
        check = run_backend_check(backends, selection, progress=progress, output_path=path)
    # The rest runs in this process, which a backend that crashes would end.
    usable_backends = [
        each.name
        for each in check.implementations
        if each.outcome_counts.get(Outcome.PASS) and not each.outcome_counts.get(Outcome.CRASHED)
    ]
    if usable_backends:
        with show_progress("bench") as progress:
            options = BenchOptions(usable_backends, device=device, quick=True)
            run_benchmarks(options, directory / _BENCH_FILE, progress)
    statuses = {each.name: each.status for each in check.implementations}
    if statuses.get("numpy") is ConformanceStatus.CONFORMS:
        plan_results.FORMAT.write_record(directory / _PLANS_FILE, plans.compute_plans())


def publish_results(staging_directory: Path, output_directory: Path) -> list[Path]:
    """Replaces the previous run's files with those of a finished run, and returns their paths."""
    paths = []
    for name in _FILE_NAMES:
        if (staging_directory / name).exists():
            paths.append((staging_directory / name).replace(output_directory / name))
        else:
            (output_directory / name).unlink(missing_ok=True)
    return paths
