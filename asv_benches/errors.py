"""The error that ends a measuring command, and the validation of names in its options."""

from collections.abc import Iterable


class MeasurementError(Exception):
    """A measurement cannot be made as requested. The message names the cause."""


def select_names(kind: str, requested: Iterable[str] | None, known: Iterable[str]) -> list[str]:
    """Returns the `requested` names in the order of `known`, or all if none is requested."""
    requested, known = list(requested or ()), list(known)
    for name in requested:
        if name not in known:
            raise MeasurementError(f"no {kind} {name!r}; choose from {', '.join(known)}")
    return [name for name in known if name in requested or not requested]
