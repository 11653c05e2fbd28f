"""`sinkspec vectors export` and `sinkspec vectors judge`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from sinkspec.cli import checking

vectors_app = typer.Typer(no_args_is_help=True, help="Test vectors for ports in other languages.")
DirectoryArgument = Annotated[Path, typer.Argument(help="The directory of test vectors.")]


@vectors_app.command("export")
def run_export(
    directory: DirectoryArgument,
    op: checking.OpOption = None,
    level: checking.LevelOption = "core",
    patterns: checking.CasesOption = None,
    dtypes: checking.DtypesOption = None,
    batched: Annotated[bool, typer.Option("--batched", help="Give inputs a batch axis.")] = False,
    tol: checking.TolOption = None,
    sweeps: checking.SweepsOption = None,
    grad: checking.GradOption = "exact",
    array_format: Annotated[str, typer.Option("--format", help="npy or json.")] = "npy",
) -> None:
    """Write inputs and expected values as .npy or JSON files, with a manifest."""
    from sinkspec.conformance.port_inputs import PortOptions
    from sinkspec.conformance.selection import CaseSelection
    from sinkspec.conformance.storage.vector_files import MANIFEST_NAME
    from sinkspec.conformance.vectors import export_vectors

    with checking.guard_run(directory / MANIFEST_NAME):
        selection = CaseSelection(level, op, patterns or (), dtypes or ())
        options = PortOptions(tol, sweeps, grad)
        count = export_vectors(directory, selection, options, batched, cast("Any", array_format))
    checking.print_line(f"Wrote {count} test vectors; {directory / MANIFEST_NAME} lists them.")


@vectors_app.command("judge")
def run_judge(
    directory: DirectoryArgument,
    answers: Annotated[Path, typer.Argument(help="Your outputs, in the same subdirectories.")],
    op: checking.OpOption = None,
    patterns: checking.CasesOption = None,
    dtypes: checking.DtypesOption = None,
    known_failures_path: checking.KnownFailuresOption = None,
    json_path: checking.JsonOption = None,
    junit_path: checking.JunitOption = None,
) -> None:
    """Check a directory of outputs. Exit status: 0 conforms, 1 does not, 2 could not run."""
    from sinkspec.conformance.cases import CASES
    from sinkspec.conformance.selection import CaseSelection
    from sinkspec.conformance.storage.known_failures import read_known_failures
    from sinkspec.conformance.vectors import check_saved_outputs

    with checking.guard_run(junit_path):
        selection = CaseSelection("full", op, patterns or (), dtypes or ())
        known_failures = read_known_failures(known_failures_path, CASES)
        results = check_saved_outputs(directory, answers, selection, known_failures, json_path)
        checking.report_and_exit(results, junit_path)
