"""The `sinkspec` command. Each subcommand has its own module, which imports its work lazily."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from sinkspec.cli.bench import run_bench
from sinkspec.cli.check import run_check
from sinkspec.cli.compare import run_compare
from sinkspec.cli.fuzz import run_fuzz
from sinkspec.cli.gate import run_gate
from sinkspec.cli.identify import run_identify
from sinkspec.cli.recommend import RecommendCommand, run_recommend
from sinkspec.cli.record import run_record
from sinkspec.cli.report import run_report
from sinkspec.cli.rivals import run_rivals
from sinkspec.cli.vectors import vectors_app

_EXIT_INTERRUPTED = 130  # Typer's exit status after Ctrl-C
_EXIT_BROKEN_PIPE = 141  # as after SIGPIPE; Typer's and Rich's 1 would mean a failed check

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("report")(run_report)
app.command("identify")(run_identify)
app.command("check")(run_check)
app.command("compare")(run_compare)
app.command("rivals")(run_rivals)
app.command("fuzz")(run_fuzz)
app.add_typer(vectors_app, name="vectors")
app.command("bench")(run_bench)
app.command("gate")(run_gate)
app.command("recommend", cls=RecommendCommand)(run_recommend)
app.command("record")(run_record)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"sinkspec {version('sinkspec')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Check and benchmark Sinkhorn transport and the distance-ratio loss."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack × and ÷
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except SystemExit as system_exit:
        if isinstance(system_exit.__context__, BrokenPipeError):
            sys.exit(_EXIT_BROKEN_PIPE)
        if system_exit.code == _EXIT_INTERRUPTED:
            typer.echo("Interrupted.", err=True)
        raise
