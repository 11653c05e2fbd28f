"""Reads Linux's accounts of memory."""

import re
from contextlib import suppress
from pathlib import Path


def read_proc_bytes(field: str, path: str = "/proc/self/status") -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path(path).read_text(encoding="utf-8"))
    if not match:
        raise OSError(f"{path} has no {field}")
    return 1024 * int(match[1])


def get_available_bytes() -> int | None:
    """The memory that this process can still allocate, within its container's limit."""
    limits = []
    with suppress(OSError):
        limits.append(read_proc_bytes("MemAvailable", "/proc/meminfo"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text(encoding="ascii")))
    return min(limits, default=None)
