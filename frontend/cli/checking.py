"""The options and the output that the conformance commands share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from sinkspec.cli.common import build_table, console, exit_on_errors

if TYPE_CHECKING:
    from sinkspec.conformance.storage.check_results import (
        CheckResults,
        ImplementationSummary,
        TestResult,
    )

_MAX_PRINTED_FAILURES = 8
_MAX_PRINTED_CAUSES = 5

OpOption = Annotated[
    str | None, typer.Option(help="An operation, such as sinkhorn.", show_default=False)
]
LevelOption = Annotated[str, typer.Option(help="core: ordinary inputs. full: edge cases too.")]
CasesOption = Annotated[
    list[str] | None, typer.Option("--case", help="Only these cases; * is a wildcard. Repeatable.")
]
DtypesOption = Annotated[
    list[str] | None, typer.Option("--dtype", help="Only this dtype. Repeatable.")
]
EnginesOption = Annotated[
    list[str] | None, typer.Option("--engine", help="native, fused or auto. Repeatable.")
]
TolOption = Annotated[float | None, typer.Option(help="The residual at which the port stops.")]
SweepsOption = Annotated[int | None, typer.Option(help="The port runs exactly this many sweeps.")]
GradOption = Annotated[
    str, typer.Option(help="The port's gradient: exact, fixed_plan, objective or none.")
]
TimeoutOption = Annotated[float | None, typer.Option(help="The timeout of each call, in seconds.")]
JsonOption = Annotated[Path | None, typer.Option("--json", help="Write the results to this file.")]
JunitOption = Annotated[Path | None, typer.Option("--junit", help="Write JUnit XML to this file.")]
KnownFailuresOption = Annotated[
    Path | None, typer.Option("--known-failures", help="A TOML file of expected failures.")
]


@contextmanager
def guard_run(*output_paths: Path | None, timeout: float | None = None) -> Iterator[None]:
    """Validates these arguments first, and exits with status 2 if the block cannot run."""
    from sinkspec.conformance.errors import CannotRunError
    from sinkspec.conformance.storage.files import require_writable

    with exit_on_errors(CannotRunError):
        if timeout is not None and not 0 < timeout <= 1e6:
            raise CannotRunError(f"timeout must be above 0 and at most 1e6 seconds, got {timeout}")
        for output_path in filter(None, output_paths):
            require_writable(output_path)
        yield


def print_line(text: str, style: str | None = None) -> None:
    """Does not wrap. Control characters, such as those in a port's messages, are escaped."""
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    console.print(printable, style=style, soft_wrap=True)


def print_indented(lines: Sequence[str]) -> None:
    for line in lines:
        print_line(f"  {line}".rstrip())


def print_table(rows: Sequence[Sequence[str]]) -> None:
    header, *body = rows
    console.print(build_table("", header, body))


def print_summary(results: "CheckResults") -> None:
    """Prints the first failures with their likely causes, then a row for each implementation."""
    from sinkspec.conformance.storage.check_results import Outcome

    summaries = results.implementations
    for summary in summaries:
        _print_failures(summary, results.get_tests(summary.name))
    outcomes = [each for each in Outcome if any(each in s.outcome_counts for s in summaries)]
    rows = [["", "verdict", *outcomes]]
    for summary in summaries:
        counts = [str(summary.outcome_counts.get(outcome, 0)) for outcome in outcomes]
        rows.append([summary.name, summary.status, *counts])
    print_table(rows)
    for summary in summaries:
        if summary.skip_reason is not None:
            print_line(f"{summary.name}: {summary.skip_reason}")
        if summary.convention_description:
            print_line("The verdict holds under this convention:", "bold")
            print_indented(summary.convention_description)
        elif summary.accepts_batches is False:
            print_line("The port does not accept a batch, so it was given one problem at a time.")
        if summary.derivatives_checked is False:
            print_line("Only values were checked, and no gradients.")
        for note in summary.notes or ():
            print_line(note)


def _print_failures(summary: "ImplementationSummary", tests: Sequence["TestResult"]) -> None:
    failures = [test for test in tests if test.outcome.is_failure]
    for test in failures[:_MAX_PRINTED_FAILURES]:
        print_line(f"{test.outcome.upper()} {summary.name} {test.format_label()}", "red")
        print_line(f"  {test.reason}")
    if len(failures) > _MAX_PRINTED_FAILURES:
        print_line(f"and {len(failures) - _MAX_PRINTED_FAILURES} more; --json writes them all")
    print_causes(failures)
    if summary.replay_command is not None:
        shapes = (summary.smallest_failure_shapes or {}).items()
        description = ", ".join(f"{name} {shape}" for name, shape in shapes) or "unknown shapes"
        print_line(f"The smallest failing input found has {description}. Replay it with:")
        print_line(f"  {summary.replay_command}")
    elif summary.save_error is not None:
        print_line(f"The failing input was not saved: {summary.save_error}")
    elif failures and summary.name == summary.framework:
        print_line("Repeat the first failure with:")
        print_line(f"  {failures[0].format_rerun_command()}")


def print_causes(failures: Sequence["TestResult"]) -> None:
    from sinkspec.conformance.diagnosis import count_causes

    for cause, count in count_causes(test.causes for test in failures)[:_MAX_PRINTED_CAUSES]:
        print_line(f"Likely cause: {cause} (fits {count} of {len(failures)} failures)", "bold")


def report_and_exit(results: "CheckResults", junit_path: Path | None) -> NoReturn:
    """Exits with status 0 if everything that ran conforms, and otherwise with status 1."""
    from sinkspec.conformance.storage.files import write_text
    from sinkspec.conformance.storage.junit import format_junit_xml

    if junit_path:
        write_text(junit_path, format_junit_xml(results))
    print_summary(results)
    raise typer.Exit(0 if results.is_conforming else 1)
