"""Finds backends by name or by array type, and imports none before it is needed.

A backend is a module named by an entry point in the group `sinkspec.backends`. The entry
point's name is the import name of its framework. The module has the public operations, its
`OPS` and `owns(array)`; its submodule `driver` has the `DRIVER` that the harness runs it with.
"""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # only the suite needs drivers
    from sinkspec.backends.driver import Driver

BUILT_IN = ("numpy", "torch", "jax", "tensorflow")


class BackendUnavailableError(LookupError):
    """A backend is unknown, or its framework is not installed."""


@cache
def _get_module_names() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import, and built-ins do without it

    built_in = {name: f"{__package__}.{name}" for name in BUILT_IN}
    return built_in | {entry.name: entry.value for entry in entry_points(group="sinkspec.backends")}


def list_backend_names() -> list[str]:
    """Every registered backend, installed or not."""
    return list(_get_module_names())


def is_installed(name: str) -> bool:
    return find_spec(name) is not None


def get_install_command(name: str) -> str:
    return f"pip install {name}"


def require_backend(name: str) -> str:
    """The name of a usable backend's module, without importing it."""
    if name not in _get_module_names():
        raise BackendUnavailableError(
            f"no backend {name!r}; choose from {', '.join(list_backend_names())}"
        )
    if not is_installed(name):
        raise BackendUnavailableError(f"{name} is not installed; run: {get_install_command(name)}")
    return _get_module_names()[name]


def load_backend(name: str) -> ModuleType:
    return import_module(require_backend(name))


def load_driver(name: str) -> "Driver":
    """The driver of a registered backend. This imports its framework."""
    return import_module(f"{require_backend(name)}.driver").DRIVER


def find_array_backend(array: object) -> str | None:
    """The framework whose array this is; `None` for lists, numbers and host NumPy arrays."""
    for name in _get_module_names():
        # An array cannot exist before its framework is imported.
        if name in sys.modules and load_backend(name).owns(array):
            return name
    return None
