"""The user's cache directory. A missing, stale or corrupt entry is computed again."""

import hashlib
import io
import os
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from sinkspec.conformance.storage import files

Arrays = dict[str, np.ndarray]


def get_cache_directory() -> Path:
    if directory := os.environ.get("SINKSPEC_CACHE_DIR"):
        return Path(directory)
    import platformdirs  # a machine without a network may lack it, and can set the variable

    return platformdirs.user_cache_path("sinkspec")


def hash_source_files(*paths: Path) -> str:
    """For a key that changes with the code that computed the entry."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def read_entry(name: str | None, key: str) -> Arrays:
    """The arrays of the entry `name`, or none unless it was written with `key`."""
    if name is not None:
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            (get_cache_directory() / f"{name}.npz").open("rb") as file,
            np.load(file) as entry,
        ):
            if entry["key"] == key:
                return {field: entry[field] for field in entry if field != "key"}
    return {}


def write_entry(name: str | None, key: str, arrays: Arrays) -> None:
    """Writes nothing if `name` is None."""
    if name is not None:
        buffer = io.BytesIO()
        np.savez(buffer, key=key, **arrays)  # type: ignore[arg-type]
        with suppress(files.StorageError):
            files.write_bytes(get_cache_directory() / f"{name}.npz", buffer.getvalue())
