"""What all the commands share: the consoles, tables, progress display and error exit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

COULD_NOT_RUN = 2
_PROGRESS_LOG_DELAY_SECONDS = 5
_MAX_LOG_SILENCE_SECONDS = 20
DeviceOption = Annotated[str, typer.Option(help="cpu or cuda.")]

# Markup is off so that users' text is printed literally. Use `rich.text.Text` or `style=`.
console = Console(markup=False, emoji=False, highlight=False)
error_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def exit_with_error(message: object) -> NoReturn:
    """Ends the command with one line on stderr and exit status 2."""
    line = " ".join(str(message).splitlines())
    error_console.print(f"error: {line}", style="red", soft_wrap=True)
    raise typer.Exit(COULD_NOT_RUN)


@contextmanager
def exit_on_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Calls `exit_with_error` for these exceptions, a file error or a missing backend."""
    from sinkspec.backends.registry import BackendUnavailableError
    from sinkspec.conformance.storage.files import StorageError

    handled_types: tuple[type[Exception], ...] = (StorageError, BackendUnavailableError, OSError)
    try:
        yield
    except BrokenPipeError:  # the reader has closed the pipe, and Typer exits without a message
        raise
    except error_types + handled_types as error:
        exit_with_error(error)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[int, int, str], None]]:
    """Yields `update_progress`. A terminal gets a bar, and a log a line for each 10% or 20 s."""
    bar = Progress(
        TextColumn(title, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
    )
    task_id = bar.add_task("", total=None)
    logged_decile, logged_seconds = -1, 0.0

    def update_progress(finished_count: int, total_count: int, label: str = "") -> None:
        nonlocal logged_decile, logged_seconds
        bar.update(task_id, completed=finished_count, total=total_count, description=label)
        elapsed_seconds = bar.tasks[0].elapsed or 0
        if not error_console.is_terminal and elapsed_seconds > _PROGRESS_LOG_DELAY_SECONDS:
            decile = 10 * finished_count // max(total_count, 1)
            if (
                decile > logged_decile
                or elapsed_seconds > logged_seconds + _MAX_LOG_SILENCE_SECONDS
            ):
                logged_seconds = elapsed_seconds
                error_console.print(f"{title}: {finished_count}/{total_count}")
            logged_decile = decile

    with bar:
        yield update_progress


def build_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """In a narrow terminal the cells wrap, so that no digit is truncated."""
    table = Table(
        *(Column(Text(column), overflow="fold") for column in columns),
        title=Text(title, "bold") if title else None,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table
