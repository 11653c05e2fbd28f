"""`sinkspec report`: a quick check and bench, or saved results, as one page."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sinkspec.cli.checking import print_line, print_summary
from sinkspec.cli.common import error_console, exit_on_errors, exit_with_error, show_progress
from sinkspec.cli.measuring import BackendsOption

if TYPE_CHECKING:
    from sinkspec.report.sources import MachineResults
    from sinkspec.report.summary import Summary

_OUTCOME_STYLES = {"pass": "bold green", "fail": "bold red", "not run": "bold yellow"}


def run_report(
    saved: Annotated[
        list[Path] | None,
        typer.Argument(help="JSON files, or directories of them, to show instead of running."),
    ] = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory to write to.")
    ] = Path("report"),
    backends: BackendsOption = None,
    device: Annotated[str | None, typer.Option(help="cpu (the default) or cuda.")] = None,
) -> None:
    """Check and time every installed backend, and write one page that works offline.

    Exit status: 0 no failure was found, 1 something does not conform, 2 could not run.
    """
    from sinkspec.conformance.storage import files
    from sinkspec.report import page, sources, summary

    if saved and (backends or device):
        exit_with_error("--backend and --device select what to run; saved results are shown whole")
    page_path = output_directory / "index.html"
    with exit_on_errors():
        files.require_writable(page_path)
        paths = saved or _produce_results(output_directory, backends or (), device or "cpu")
        records = sources.read_records(paths)
        files.write_text(page_path, page.render_page(records))
    has_failure = False
    for machine in sources.group_by_machine(records.values()):
        machine_summary = summary.summarize_machine(machine)
        _print_machine(machine, machine_summary)
        has_failure |= machine_summary.outcome.is_failure
    print_line(f"Wrote {page_path}")
    if has_failure:
        raise typer.Exit(1)


def _produce_results(output_directory: Path, backends: Sequence[str], device: str) -> list[Path]:
    from sinkspec.asv_benches.errors import MeasurementError
    from sinkspec.conformance.errors import CannotRunError
    from sinkspec.report import run

    staging_directory = run.create_staging_directory(output_directory)
    try:
        with exit_on_errors(CannotRunError, MeasurementError):
            run.write_results(staging_directory, backends, device, show_progress)
        return run.publish_results(staging_directory, output_directory)
    finally:
        if any(staging_directory.iterdir()):
            quoted = shlex.quote(str(staging_directory.absolute()))
            command = f"sinkspec report {quoted} --out {quoted}"
            error_console.print(f"To see the finished parts, run: {command}", soft_wrap=True)
        else:
            staging_directory.rmdir()


def _print_machine(machine: "MachineResults", summary: "Summary") -> None:
    print_line(f"{machine.label}: {summary.headline}.", _OUTCOME_STYLES[summary.outcome])
    for check in machine.checks:
        print_summary(check)
    for recommendation in summary.recommendations:
        print_line(f"{recommendation.workload} ({recommendation.task})", "bold")
        print_line(f"  Recommended: {recommendation.choice} {recommendation.time}")
        print_line(f"  {recommendation.comment}")
    for failure in summary.timing_failures:
        print_line(failure, "red")
    for caveat in summary.caveats:
        print_line(caveat, "yellow")
