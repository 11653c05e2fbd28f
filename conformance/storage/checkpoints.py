"""Saves a long run's results periodically, without replacing those of a finished run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sinkspec.conformance.errors import NothingCheckedError
from sinkspec.conformance.storage.files import StorageError, require_writable
from sinkspec.conformance.storage.formats import Format, RecordT

CHECKPOINT_INTERVAL_SECONDS = 10


def get_checkpoint_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.stem}.partial{output_path.suffix}")


@contextmanager
def save_with_checkpoints(
    output_path: Path | None, file_format: Format[RecordT], build_record: Callable[[bool], RecordT]
) -> Iterator[Callable[[], None]]:
    """Writes `build_record(True)` to `output_path`, if there is one, when the block finishes.

    Yields a function to call often, which writes `build_record(False)` to the checkpoint path at
    intervals. A `KeyboardInterrupt` writes a checkpoint too.
    """
    if output_path is None:
        yield lambda: None
        return
    require_writable(output_path)
    checkpoint_path = get_checkpoint_path(output_path)
    start_time = save_time = time.monotonic()

    def save_checkpoint() -> None:
        with suppress(StorageError):
            file_format.write_record(checkpoint_path, build_record(False))

    def save_checkpoint_if_due() -> None:
        nonlocal save_time
        if time.monotonic() - save_time > CHECKPOINT_INTERVAL_SECONDS:
            save_checkpoint()
            save_time = time.monotonic()

    def remove_checkpoint() -> None:
        with suppress(OSError):
            checkpoint_path.unlink()

    try:
        yield save_checkpoint_if_due
    except KeyboardInterrupt:
        save_checkpoint()
        raise
    except NothingCheckedError:
        if save_time != start_time:  # otherwise the checkpoint is an earlier run's
            remove_checkpoint()
        raise
    file_format.write_record(output_path, build_record(True))
    remove_checkpoint()
