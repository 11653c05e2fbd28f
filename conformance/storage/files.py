"""Reads files, and writes them atomically."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class StorageError(ValueError):
    """A file cannot be read or written. The message names the file and the cause."""


@contextmanager
def translate_os_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action} {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        with translate_os_errors("read", path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StorageError(f"cannot read {path}: it is not UTF-8 text") from None


@contextmanager
def _reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yields an unused path in the directory of `path`, and removes it afterwards."""
    temporary_path = path.parent / f".{uuid.uuid4().hex}.tmp"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _is_special_file(path: Path) -> bool:
    return path.exists() and not path.is_file()


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file atomically, so that a failed or interrupted write leaves the old one."""
    with translate_os_errors("write", path):
        if _is_special_file(path):  # a pipe or a device must not be replaced
            path.write_bytes(content)
            return
        with _reserve_temporary_path(path) as temporary_path:
            temporary_path.write_bytes(content)
            temporary_path.replace(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def require_writable(path: Path) -> None:
    """Raises `StorageError` before a long run if its output could not be written afterwards."""
    with translate_os_errors("write", path):
        if path.is_dir():
            raise StorageError(f"cannot write {path}: it is a directory")
        if not _is_special_file(path):
            with _reserve_temporary_path(path) as temporary_path:
                temporary_path.touch()
