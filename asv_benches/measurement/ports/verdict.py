"""A port's verdict on the core cases, for the commands that also time it."""

from dataclasses import dataclass
from typing import Self

from sinkspec.conformance.diagnosis import count_causes
from sinkspec.conformance.storage.check_results import (
    CheckResults,
    ConformanceStatus,
    Outcome,
    TestResult,
)
from sinkspec.conformance.storage.codec import Count

_MAX_CAUSE_COUNT = 3


def describe_failure(test: TestResult) -> str:
    return f"{test.case} {test.derivative_mode} {test.dtype}: {test.reason}"


@dataclass(kw_only=True)
class PortVerdict:
    source: str
    framework: str
    status: ConformanceStatus
    pass_count: Count
    failure_count: Count
    first_failure: str | None
    causes: list[str]
    """The likely causes of the failures, the most important first."""
    conditions: list[str]
    """Sentences that state the convention under which the status holds, and other notes."""

    @classmethod
    def from_results(cls, results: CheckResults) -> Self:
        (summary,) = results.implementations
        failures = [test for test in results.tests if test.outcome.is_failure]
        causes = count_causes(test.causes for test in failures)[:_MAX_CAUSE_COUNT]
        return cls(
            source=summary.name,
            framework=summary.framework,
            status=summary.status,
            pass_count=summary.outcome_counts.get(Outcome.PASS, 0),
            failure_count=len(failures),
            first_failure=describe_failure(failures[0]) if failures else None,
            causes=[cause for cause, _ in causes],
            conditions=[*(summary.convention_description or ()), *(summary.notes or ())],
        )

    @property
    def is_conforming(self) -> bool:
        return self.status is ConformanceStatus.CONFORMS

    def format_headline(self) -> str:
        test_count = self.pass_count + self.failure_count
        return (
            f"{self.source} {self.status}: it passes {self.pass_count} of {test_count} core tests"
        )
