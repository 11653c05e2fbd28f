"""The named, seeded cases."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from sinkspec.conformance.cases import costs, edge_cases, losses, masks, structured, text, transport
from sinkspec.conformance.cases.case import Case, OperationCall
from sinkspec.conformance.errors import CannotRunError

__all__ = ["CASES", "LEVELS", "Case", "OperationCall", "filter_cases", "get_level_cases"]

_MODULES = (transport, edge_cases, structured, losses, masks, costs, text)
CASES = {case.name: case for module in _MODULES for case in module.CASES}
LEVELS = ("core", "quick", "full")


def _matches_pattern(case: Case, pattern: str) -> bool:
    return fnmatchcase(case.name, pattern) or fnmatchcase(case.label, pattern)


def filter_cases(cases: Iterable[Case], patterns: Sequence[str]) -> list[Case]:
    """The cases whose name or label matches a shell-style pattern, or all if there is none."""
    cases = list(cases)
    if not patterns:
        return cases
    for pattern in patterns:
        if not any(_matches_pattern(case, pattern) for case in cases):
            raise CannotRunError(
                f"no case matches {pattern!r} at this level; --list shows the cases"
            )
    return [case for case in cases if any(_matches_pattern(case, each) for each in patterns)]


def get_level_cases(level: str, op: str | None = None) -> list[Case]:
    return [
        case
        for case in CASES.values()
        if op in (None, case.op)
        and {"core": case.core, "quick": not case.slow, "full": True}[level]
    ]
