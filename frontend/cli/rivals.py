"""`sinkspec rivals`."""

from pathlib import Path
from typing import Annotated

import typer

from sinkspec.cli import checking
from sinkspec.cli.common import DeviceOption, show_progress


def run_rivals(
    solver_patterns: Annotated[
        list[str] | None,
        typer.Option("--rival", help="Only these solvers, such as 'pot.*/jax'. Repeatable."),
    ] = None,
    level: checking.LevelOption = "core",
    case_patterns: checking.CasesOption = None,
    dtypes: checking.DtypesOption = None,
    device: DeviceOption = "cpu",
    json_path: checking.JsonOption = None,
    markdown_path: Annotated[
        Path | None, typer.Option("--markdown", help="Write the table to this file.")
    ] = None,
) -> None:
    """Check POT, OTT and GeomLoss: correct, a reported failure, or silently wrong."""
    from sinkspec.conformance.rivals import LIBRARIES, build_library_table, check_libraries
    from sinkspec.conformance.selection import CaseSelection
    from sinkspec.conformance.storage.files import write_text
    from sinkspec.conformance.storage.markdown import format_table

    with checking.guard_run(markdown_path):
        selection = CaseSelection(level, None, case_patterns or (), dtypes or (), device=device)
        with show_progress("Checking") as progress:
            results = check_libraries(solver_patterns or (), selection, progress, json_path)
        rows = build_library_table(results)
        if markdown_path:
            write_text(markdown_path, format_table(rows))
    checking.print_table(rows)
    for summary in results.implementations:
        if summary.skip_reason is not None:
            checking.print_line(f"{summary.name}: {summary.skip_reason}")
    packages = [each.package_name for each in LIBRARIES if each.package_name in results.versions]
    checking.print_line(", ".join(f"{name} {results.versions[name]}" for name in packages))
