"""What each backend supports, as Markdown tables built from the results of a check."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from sinkspec.conformance.storage.check_results import DERIVATIVE_MODES, Outcome, TestResult
from sinkspec.conformance.storage.markdown import format_table


def _format_outcome_counts(tests: Iterable[TestResult]) -> str:
    counts = Counter(test.outcome for test in tests)
    if set(counts) <= {Outcome.UNSUPPORTED}:
        return Outcome.UNSUPPORTED if counts else Outcome.NOT_RUN
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome])


def _join_distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _build_outcome_rows(tests: Sequence[TestResult]) -> list[list[str]]:
    groups = defaultdict(list)
    for test in tests:
        groups[test.implementation, test.engine, test.mode].append(test)
    rows = [["backend", "engine", "mode", "dtypes", *DERIVATIVE_MODES]]
    for labels, group in groups.items():
        dtypes = sorted({test.dtype for test in group if test.outcome is Outcome.PASS})
        cells = [
            _format_outcome_counts(test for test in group if test.derivative_mode == each)
            for each in DERIVATIVE_MODES
        ]
        rows.append([*labels, " ".join(dtypes), *cells])
    return rows


def _build_reason_rows(tests: Sequence[TestResult]) -> list[list[str]]:
    groups = defaultdict(list)
    for test in tests:
        if test.outcome is Outcome.UNSUPPORTED:
            groups[test.implementation, test.reason].append(test)
    return [["backend", "engine", "mode", "aspect", "cases", "why it is unsupported"]] + [
        [
            implementation,
            _join_distinct(test.engine for test in group),
            _join_distinct(test.mode for test in group),
            _join_distinct(test.derivative_mode for test in group),
            str(len({test.case for test in group})),
            reason,
        ]
        for (implementation, reason), group in groups.items()
    ]


def format_support_tables(tests: Sequence[TestResult]) -> str:
    """The outcomes by configuration and derivative mode, then the reasons for "unsupported"."""
    tables = (_build_outcome_rows(tests), _build_reason_rows(tests))
    return "\n".join(format_table(rows) for rows in tables if len(rows) > 1)
