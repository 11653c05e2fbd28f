"""Selects and imports the frameworks of a run."""

import logging
import os
import time
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple

from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.backends import registry
from sinkspec.backends.driver import Driver
from sinkspec.backends.registry import load_driver
from sinkspec.conformance.execution.environment import (
    GPU_SHARING_ENVIRONMENT,
    build_pot_environment,
)


class LoadedFramework(NamedTuple):
    driver: Driver
    import_seconds: float
    """Of the framework and its backend, in a process that has already imported NumPy."""


def _set_default_variables(variables: dict[str, str]) -> None:
    os.environ.update(variables | dict(os.environ))


def restrict_pot_imports(backends: Sequence[str]) -> None:
    _set_default_variables(build_pot_environment(backends))


def select_backends(requested: Sequence[str] | None) -> list[str]:
    """The `requested` backends, which must be installed; by default, all that are installed."""
    for name in requested or ():
        registry.require_backend(name)
    is_selected = requested.__contains__ if requested else registry.is_installed
    return list(filter(is_selected, registry.list_backend_names()))


@cache
def load_framework(name: str) -> LoadedFramework:
    _set_default_variables(GPU_SHARING_ENVIRONMENT | {"TF_CPP_MIN_LOG_LEVEL": "3"})
    start = time.perf_counter()
    import_module(name)
    driver = load_driver(name)
    import_seconds = time.perf_counter() - start
    # TensorFlow warns of retracing when many functions share one closure's code.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    return LoadedFramework(driver, import_seconds)


def create_missing_device_error(device: str, backends: Sequence[str]) -> MeasurementError:
    return MeasurementError(f"device {device} needs a GPU, and {', '.join(backends)} found none")
