"""When, on which machine and with which packages a result was produced."""

import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from sinkspec import spec
from sinkspec.conformance.storage.codec import Count

PACKAGES = (
    *("sinkspec", "numpy", "scipy", "numba", "torch", "jax", "tensorflow"),
    *("triton", "pot", "ott-jax", "geomloss"),
)


@dataclass(frozen=True)
class Machine:
    """What timings depend on. Results from equal machines may be compared."""

    name: str
    system: str
    processor: str
    cores: Count | None


def _get_processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def describe_machine() -> Machine:
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    system = f"{platform.system()} {platform.machine()}"
    return Machine(platform.node(), system, _get_processor_name(), core_count)


def describe_versions() -> dict[str, str]:
    """The versions of Python, the specification and the installed `PACKAGES`. Imports none."""
    versions = {"python": platform.python_version(), "spec": spec.VERSION}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(kw_only=True)
class Provenance:
    """The base class of a run's record. By default it describes this machine at this moment."""

    created: str = field(default_factory=_format_current_time)
    machine: Machine = field(default_factory=describe_machine)
    versions: dict[str, str] = field(default_factory=describe_versions)
