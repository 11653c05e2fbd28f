"""`sinkspec record`: adds commits to the asv history."""

from pathlib import Path
from typing import Annotated

import typer

from sinkspec.cli import measuring, port_options, problem_options
from sinkspec.cli.common import DeviceOption, console, exit_with_error


def run_record(
    commits: Annotated[list[str] | None, typer.Argument(help="By default, HEAD.")] = None,
    backends: measuring.TrackedBackendsOption = None,
    patterns: Annotated[
        list[str] | None,
        typer.Option("--bench", help="asv's regular expression of benchmarks; repeatable."),
    ] = None,
    impl: port_options.ImplOption = None,
    op: measuring.OpOption = None,
    convention_path: port_options.ConventionOption = None,
    tol: measuring.TolOption = None,
    sweeps: measuring.SweepsOption = None,
    grad: port_options.PortGradOption = None,
    shape: problem_options.ShapeOption = None,
    data_path: problem_options.DataOption = None,
    array_assignments: problem_options.ArrayOption = None,
    eps: problem_options.EpsOption = None,
    dtype: problem_options.DataDtypeOption = None,
    device: DeviceOption = "cpu",
    machine: Annotated[
        str | None, typer.Option(help="This machine's name in the history; by default, its own.")
    ] = None,
) -> None:
    """Measure commits with asv, in this environment, and rebuild the history site.

    Exit status: 0 recorded, 2 could not run, or some benchmark failed.
    """
    from sinkspec.asv_benches.commands.record.run import build_preview_command, record_commits
    from sinkspec.asv_benches.commands.tracking import TrackedCode

    flags = measuring.WorkloadFlags.from_arguments(locals())
    with measuring.exit_on_measurement_errors():
        tracked = TrackedCode(backends or (), flags.build_selection(backends, "numpy"), device)
        site_directory, failed_labels = record_commits(
            Path.cwd(), commits or ["HEAD"], tracked, patterns or (), machine
        )
    command = build_preview_command(site_directory)
    console.print(f"The site is in {site_directory}; to see it, run: {command}", soft_wrap=True)
    if failed_labels:
        exit_with_error(f"benchmarks failed on {', '.join(failed_labels)}; see asv's output above")
