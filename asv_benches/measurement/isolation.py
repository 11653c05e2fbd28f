"""Lets a worker process measure a revision of sinkspec with the installed sinkspec's harness.

Both are named `sinkspec`, and a revision imports its kernels lazily by that name. So the harness
is loaded first, with its own spec and drivers, and the name is then bound to the revision. The
harness uses only the revision's documented functions.
"""

import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib import import_module

from sinkspec.backends import registry

_HARNESS_PACKAGES = ("sinkspec.asv_benches.", "sinkspec.conformance.")


def is_harness_module(module_name: str) -> bool:
    """Whether this module always comes from the installed sinkspec."""
    return f"{module_name}.".startswith(_HARNESS_PACKAGES)


def switch_to_revision(import_path: Sequence[str], backend: str) -> None:
    """Call this once, after loading the driver of `backend` and every harness module in use."""
    # A third-party backend is built on sinkspec's algorithms, so it is imported again too.
    packages = ("sinkspec.", f"{registry.require_backend(backend)}.")
    installed_modules = {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if f"{name}.".startswith(packages) and not is_harness_module(name)
    }
    sys.path[:0] = import_path
    try:
        import_module("sinkspec")
    except BaseException:
        sys.modules.update(installed_modules)  # pickle needs the package to send the error back
        raise


def _is_inside(file: str, directory: str) -> bool:
    return os.path.realpath(file).startswith(os.path.realpath(directory) + os.sep)


def find_unexpected_import(
    repository: str, revision_directory: str, is_sinkspec: bool
) -> str | None:
    """Describes a module that should have come from `revision_directory` and did not, if any.

    An editable install silently supplies from the working tree whatever the revision lacks.
    """
    allowed = [revision_directory, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        if file.startswith(revision_directory + os.sep):
            continue
        if name.partition(".")[0] == "sinkspec":
            is_unexpected = is_sinkspec and not is_harness_module(name)
        else:
            is_unexpected = _is_inside(file, repository) and not any(
                _is_inside(file, directory) for directory in allowed
            )
        if is_unexpected:
            return f"{name} is not in this revision; it was imported from {file}"
    return None
