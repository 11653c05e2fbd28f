"""`sinkspec gate`: detects regressions in time, iteration count and error between two revisions."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from sinkspec.cli import measuring, port_options, problem_options
from sinkspec.cli.common import DeviceOption, build_table, console, show_progress

if TYPE_CHECKING:
    from sinkspec.asv_benches.commands.gate.results import GateResults


def run_gate(
    base: Annotated[str, typer.Argument(help="The revision to compare with.")],
    head: Annotated[
        str | None,
        typer.Argument(help="By default the working tree, uncommitted changes included."),
    ] = None,
    backends: measuring.TrackedBackendsOption = None,
    workloads: measuring.WorkloadsOption = None,
    engines: measuring.EnginesOption = None,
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
    threshold: Annotated[
        float, typer.Option(min=1, max=1000, help="The smallest change that counts, in percent.")
    ] = 7,
    threads: Annotated[int, typer.Option(min=1, max=1024, help="One has the least noise.")] = 1,
    time_limit: Annotated[
        float, typer.Option(min=0, help="Seconds per backend, after which sampling stops.")
    ] = 150,
    markdown_path: Annotated[
        Path | None, typer.Option("--markdown", help="Write a pull-request summary to this file.")
    ] = None,
    json_path: measuring.JsonOption = None,
) -> None:
    """Compare two revisions in time, iteration count and error.

    Exit status: 0 no regression, 1 a regression, 2 a broken or removed call, or nothing measured.
    """
    from sinkspec.asv_benches.commands.gate.run import GateOptions, compare_revisions
    from sinkspec.asv_benches.commands.gate.summary import format_markdown
    from sinkspec.asv_benches.commands.tracking import TrackedCode
    from sinkspec.conformance.storage import files

    flags = measuring.WorkloadFlags.from_arguments(locals())
    with measuring.exit_on_measurement_errors():
        options = GateOptions(
            TrackedCode(backends or (), flags.build_selection(backends, "numpy"), device),
            workloads=workloads or (),
            engines=engines or (),
            threshold=threshold / 100,
            thread_count=threads,
            time_limit=time_limit,
        )
        for path in filter(None, (markdown_path, json_path)):
            files.require_writable(path)
        with show_progress("decided") as progress:
            results = compare_revisions(Path.cwd(), base, head, options, progress, json_path)
        print_gate_results(results)
        if markdown_path:
            files.write_text(markdown_path, format_markdown(results))
    raise typer.Exit(results.exit_status)


def print_gate_results(results: "GateResults") -> None:
    from sinkspec.asv_benches.commands.gate import summary
    from sinkspec.asv_benches.commands.gate.results import FAILURES, REGRESSIONS

    highlighted = (*FAILURES, *REGRESSIONS)
    console.print(summary.format_revisions(results), style="bold")
    for variant, rows in summary.group_terminal_rows(results).items():
        styled = [[Text(x, "bold red" if x in highlighted else "") for x in row] for row in rows]
        table = build_table("", (variant, *summary.COLUMNS[1:5]), styled)
        table.show_edge = False
        console.print("", table, "")
    for note in summary.list_notes(results):
        console.print(note)
    console.print(summary.format_headline(results), style="bold")
