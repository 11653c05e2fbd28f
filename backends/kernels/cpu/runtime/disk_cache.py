"""Stores compiled kernels in Numba's cache directory, with a complete key and a checksum.

Numba's own files are keyed by the kernel's source file alone, and are loaded unverified: a
corrupt one raises an exception or executes invalid code.
"""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba

from sinkspec.backends import algorithms, kernels
from sinkspec.backends.kernels.cpu.runtime.compat import serialize_compiled_function
from sinkspec.backends.kernels.cpu.runtime.vector_types import VECTOR_BYTES
from sinkspec.spec import rules

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def list_source_files() -> list[Path]:
    """The modules whose functions or constants can be compiled into a kernel."""
    files = kernels.__file__, algorithms.__file__, rules.__file__
    return [path for file in files for path in sorted(Path(file).parent.rglob("*.py"))]


@cache
def _hash_sources() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in list_source_files())).hexdigest()


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


class CacheStore:
    """One file for each key. There is no index, so concurrent writers cannot mix up entries."""

    def __init__(self, function: Callable[..., Any], directory: str) -> None:
        self._directory = Path(directory)
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"

    def _get_path(self, key: Any) -> Path:
        """Numba's `key` holds the signature, the target CPU, the bytecode and the closure."""
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        digest = hashlib.sha256(repr((key, versions, VECTOR_BYTES, _hash_sources())).encode())
        return self._directory / f"{self._name}-{digest.hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        """`None` for a missing or corrupt file, which makes Numba compile the kernel."""
        try:
            path = self._get_path(key)
            content = path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == _compute_checksum(path, payload) else None

    def save(self, key: Any, data: Any) -> None:
        path, payload = self._get_path(key), serialize_compiled_function(data)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        try:
            temporary_path.write_bytes(_compute_checksum(path, payload) + payload)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
