"""`sinkspec identify`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sinkspec.cli import checking
from sinkspec.cli.common import exit_with_error, show_progress

if TYPE_CHECKING:
    from sinkspec.conformance.identification.run import Identification
    from sinkspec.conformance.storage.convention import Convention

_MAX_PRINTED_CAUSES = 5


def run_identify(
    impl: Annotated[
        str, typer.Option(help="Your own function or class, as FILE.py:NAME or MODULE:NAME.")
    ],
    framework: Annotated[str, typer.Option(help="The framework of --impl.")],
    op: Annotated[
        str | None, typer.Option(help="The operation; by default, each one is tried.")
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The file to write; by default, NAME.toml.")
    ] = None,
    declarations: Annotated[
        list[str] | None,
        typer.Option("--declare", help="KEY=VALUE states a part of the convention. Repeatable."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a different file at --out.")
    ] = False,
    timeout: checking.TimeoutOption = None,
) -> None:
    """Find out what your function computes, and write its convention.

    Exit status: 0 a convention fits, 1 none fits, 2 the function could not be called.
    """
    from sinkspec.conformance.identification.run import PROBE_TIMEOUT, identify_port

    path = output_path or Path(f"{impl.rpartition(':')[2]}.toml")
    with checking.guard_run(path, timeout=timeout):
        with show_progress("Identifying") as progress:
            identification = identify_port(
                impl, framework, op, declarations or (), timeout or PROBE_TIMEOUT, progress
            )
        _print_convention(impl, identification)
        if identification.causes:
            _report_misfit(impl, identification, path)
            options = ["--impl", impl, "--framework", framework, *(["--op", op] if op else [])]
            options += ["--out", str(output_path)] * bool(output_path)
            _print_declarations(options, declarations or [], identification.declarations)
            raise typer.Exit(1)
        _print_replacement(identification.convention)
        if not _write_convention(impl, identification.convention, path, force):
            exit_with_error(f"{path} exists with other contents; pass --force or another --out")
        _print_check_command(f"Wrote {path}. Check the port with:", impl, path)


def _print_convention(impl: str, identification: "Identification") -> None:
    from sinkspec.conformance.conventions.description import describe_convention

    heading = (
        "fits no convention. The nearest is" if identification.causes else "fits this convention"
    )
    checking.print_line(f"{impl} {heading}:", "bold")
    checking.print_indented(describe_convention(identification.convention))
    for cause in identification.causes[:_MAX_PRINTED_CAUSES]:
        checking.print_line(f"Cause: {cause}", "red")
    for note in identification.notes:
        checking.print_line(note)


def _print_replacement(convention: "Convention") -> None:
    from sinkspec.conformance.conventions.replacement import build_replacement

    checking.print_line("This sinkspec call replaces it:", "bold")
    checking.print_indented(build_replacement(convention).source.splitlines())


def _report_misfit(impl: str, identification: "Identification", path: Path) -> None:
    nearest_path = path.parent / f"{path.stem}.nearest.toml"
    if path.exists() and not path.is_file():  # a device or a pipe has no directory to write in
        return
    if _write_convention(impl, identification.convention, nearest_path, force=False):
        _print_check_command(
            "To list the failures under the nearest convention:", impl, nearest_path
        )
    else:
        checking.print_line(f"{nearest_path} exists with other contents, and was left unchanged.")


def _print_declarations(options: list[str], given: list[str], suggested: list[str]) -> None:
    if suggested:
        flags = [word for each in given + suggested for word in ("--declare", each)]
        checking.print_line("If that is intended, declare it:", "bold")
        checking.print_indented([shlex.join(["sinkspec", "identify", *options, *flags])])


def _print_check_command(heading: str, impl: str, path: Path) -> None:
    checking.print_line(heading, "bold")
    arguments = ["sinkspec", "check", "--impl", impl, "--convention", str(path)]
    checking.print_indented([shlex.join(arguments)])


def _write_convention(impl: str, convention: "Convention", path: Path, force: bool) -> bool:
    """Returns False if `path` holds anything else, which its owner may have edited."""
    from sinkspec.conformance.storage.convention_file import format_convention, read_convention
    from sinkspec.conformance.storage.files import StorageError, write_text

    if path.is_file() and path.stat().st_size and not force:
        try:
            return read_convention(path) == convention
        except StorageError:
            return False
    write_text(path, format_convention(convention, [f"The convention of {impl}."]))
    return True
