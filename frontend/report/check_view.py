"""Arranges the results of a conformance check as the report's tables."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from sinkspec.asv_benches import workloads
from sinkspec.conformance.storage.check_results import (
    CheckResults,
    LargestDifference,
    Outcome,
    TestResult,
)

KeyT = TypeVar("KeyT")
ItemT = TypeVar("ItemT")
_FAILED_OUTCOMES = (Outcome.FAIL, Outcome.CRASHED, Outcome.KNOWN_FAILURE)


class Cell(NamedTuple):
    """Some tests of one implementation and engine."""

    outcome: Outcome
    """The most serious failure if there is one, and a pass only if some test passed."""
    text: str
    detail: str
    failure_index: int | None
    """Of the first failure, in `CheckView.failures`."""


class Row(NamedTuple):
    label: str
    description: str
    cells: list[Cell]


class AgreementTable(NamedTuple):
    dtype: str
    names: list[str]
    differences: dict[tuple[str, str], LargestDifference]


def _group_by(items: Iterable[ItemT], get_key: Callable[[ItemT], KeyT]) -> dict[KeyT, list[ItemT]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def format_counts(counts: Mapping[Outcome, int]) -> str:
    return ", ".join(f"{counts[each]:,} {each}" for each in Outcome if counts.get(each))


def _get_op(test: TestResult) -> str:
    return test.case.partition("/")[0]


def _get_column(test: TestResult) -> tuple[str, str]:
    return test.implementation, test.engine


def _get_failure_key(test: TestResult) -> tuple[str, ...]:
    return *_get_column(test), test.case


def _get_magnitude(largest: LargestDifference) -> float:
    return math.inf if largest.difference is None else largest.difference


class CheckView:
    def __init__(self, results: CheckResults) -> None:
        self.results, self._tests = results, results.tests
        self.columns = list(_group_by(self._tests, _get_column))
        failed_tests = (test for test in self._tests if test.outcome in _FAILED_OUTCOMES)
        groups = _group_by(failed_tests, _get_failure_key)
        self.failures = list(groups.values())
        self._failure_indices = {key: index for index, key in enumerate(groups)}

    def _build_cell(self, tests: Sequence[TestResult]) -> Cell:
        counts = Counter(test.outcome for test in tests)
        precedence = (*_FAILED_OUTCOMES, Outcome.PASS, Outcome.UNSUPPORTED)
        outcome = next((each for each in precedence if counts[each]), Outcome.NOT_RUN)
        failure_index = None
        if outcome in _FAILED_OUTCOMES:
            first = next(test for test in tests if test.outcome is outcome)
            failure_index = self._failure_indices[_get_failure_key(first)]
        text = f"{counts[outcome]:,} {outcome}" if counts[outcome] else outcome
        return Cell(outcome, text, format_counts(counts), failure_index)

    def _build_row(self, label: str, tests: Sequence[TestResult]) -> Row:
        by_column = _group_by(tests, _get_column)
        cells = [self._build_cell(by_column.get(column, [])) for column in self.columns]
        return Row(label, self.results.case_descriptions.get(label, ""), cells)

    def build_operation_rows(self) -> list[Row]:
        return [self._build_row(*group) for group in _group_by(self._tests, _get_op).items()]

    def build_case_rows(self) -> list[Row]:
        by_case = _group_by(self._tests, lambda test: test.case)
        return [self._build_row(*group) for group in by_case.items()]

    def build_workload_rows(self) -> list[Row]:
        """The cases that are of the same kind as a timed workload."""
        prefixes = tuple(f"sinkhorn/{name}" for name in workloads.SPEED)
        return [row for row in self.build_case_rows() if row.label.startswith(prefixes)]

    def build_gradient_rows(self) -> list[Row]:
        """The reverse-mode tests alone, by operation."""
        return [
            self._build_row(op, [test for test in tests if test.derivative_mode == "reverse"])
            for op, tests in _group_by(self._tests, _get_op).items()
        ]

    def get_rerun_command(self, test: TestResult) -> str | None:
        """The command that repeats a failure; for a port, its smallest failure."""
        for implementation in self.results.implementations:
            if implementation.name == test.implementation:
                is_backend = implementation.name == implementation.framework
                return test.format_rerun_command() if is_backend else implementation.replay_command
        raise ValueError(f"a verdict's subject {test.implementation!r} is not in subjects")

    def collect_error_ratios(self) -> dict[str, dict[str, list[float]]]:
        """By operation and implementation. A failure that has no excessive error is infinite."""
        ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for test in self._tests:
            ratio = test.error_ratio
            if test.outcome in _FAILED_OUTCOMES and (ratio is None or ratio <= 1):
                ratio = math.inf
            if ratio is not None:
                ratios[_get_op(test)][test.implementation].append(ratio)
        return ratios

    def build_agreement_tables(self) -> list[AgreementTable]:
        tables = []
        for dtype, items in _group_by(self.results.largest_differences, lambda d: d.dtype).items():
            by_pair = _group_by(items, lambda difference: (difference.left, difference.right))
            names = list(dict.fromkeys(name for pair in by_pair for name in pair))
            largest = {pair: max(group, key=_get_magnitude) for pair, group in by_pair.items()}
            tables.append(AgreementTable(dtype, names, largest))
        return tables

    def count_skipped_tests(self) -> Counter[tuple[str, Outcome, str]]:
        """By implementation, outcome and reason."""
        skipped = (test for test in self._tests if test.outcome.is_skipped)
        return Counter((test.implementation, test.outcome, test.reason) for test in skipped)
