"""The functions that run inside a worker process. `worker` calls them."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from sinkspec.asv_benches.measurement import frameworks, isolation, timing
from sinkspec.asv_benches.measurement.executor import (
    FirstCall,
    LocalExecutor,
    NotTimedError,
    PreparedCall,
)
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.ports.caching import CachingProbe
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.task import Task

PREPARED_CALLS: dict[Hashable, PreparedCall] = {}
_switch_revision_once = cache(isolation.switch_to_revision)


class FrameworkInfo(NamedTuple):
    import_seconds: float
    engines: tuple[str, ...]
    modes: tuple[str, ...]
    has_autodiff: bool
    device_names: dict[str, str]
    """The model of each usable device."""


def return_failure(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the function's result, or a `NotTimedError` that classifies what it raised."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        return NotTimedError.from_exception(error)


def describe_framework(backend: str) -> FrameworkInfo:
    driver, import_seconds = frameworks.load_framework(backend)
    device_names = {device: driver.describe_device(device) for device in driver.devices()}
    has_autodiff = "reverse" in driver.derivatives
    return FrameworkInfo(import_seconds, driver.engines, driver.modes, has_autodiff, device_names)


def _check_imports(revision: Revision | None) -> None:
    if revision and (
        note := isolation.find_unexpected_import(
            str(revision.repository), str(revision.directory), revision.is_sinkspec
        )
    ):
        raise NotTimedError(Status.FAILED, note)


def prepare_call(
    key: Hashable,
    task: Task,
    implementation: Implementation,
    device: str,
    revision: Revision | None,
) -> FirstCall:
    """Makes the first call, and stores the call under `key`."""
    frameworks.load_framework(implementation.backend)
    if revision and revision.is_sinkspec:
        _switch_revision_once(tuple(map(str, revision.import_path)), implementation.backend)
    try:
        PREPARED_CALLS[key], first_call = LocalExecutor(device).prepare_call(task, implementation)
    except NotImplementedError:
        _check_imports(revision)
        raise
    _check_imports(revision)
    timing.wait_until_idle()
    return first_call


def measure_sample(key: Hashable, duration: float, use_minimum: bool) -> float:
    return PREPARED_CALLS[key].measure_sample(duration, use_minimum)


def measure_memory(key: Hashable) -> int | None:
    byte_count = PREPARED_CALLS[key].measure_memory()
    timing.wait_until_idle()
    return byte_count


def probe_caching(key: Hashable, changed_task: Task) -> CachingProbe:
    probe = PREPARED_CALLS[key].probe_caching(changed_task)
    timing.wait_until_idle()
    return probe
