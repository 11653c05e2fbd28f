"""The format `sinkspec-check`, which `check`, `rivals` and `vectors judge` write."""

import shlex
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from sinkspec.conformance.storage.codec import Count, declare_field
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance


class DerivativeMode(StrEnum):
    """What a test computes. The command line calls this `--aspect`."""

    VALUES = "values"
    REVERSE = "reverse"
    FORWARD = "forward"
    SECOND = "second"


DERIVATIVE_MODES = tuple(member.value for member in DerivativeMode)
# A port may omit these: a custom backward rule often makes them impossible.
OPTIONAL_DERIVATIVE_MODES = (DerivativeMode.FORWARD, DerivativeMode.SECOND)


IMPORT_CASE = "import"
"""The case of a test that failed while the implementation was imported."""


class Outcome(StrEnum):
    """The outcome of one test."""

    PASS = "pass"
    FAIL = "fail"
    CRASHED = "crashed"
    KNOWN_FAILURE = "known failure"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not run"

    @property
    def is_failure(self) -> bool:
        return self in (Outcome.FAIL, Outcome.CRASHED)

    @property
    def is_skipped(self) -> bool:
        return self in (Outcome.UNSUPPORTED, Outcome.NOT_RUN)


class ConformanceStatus(StrEnum):
    """The outcome of all the tests of one implementation."""

    CONFORMS = "conforms"
    DOES_NOT_CONFORM = "does not conform"
    UNFINISHED = "unfinished"
    NOT_RUN = "not run"


class CheckName(StrEnum):
    """The stored names of the checks that code refers to. Other names are only displayed."""

    CRASHED = "crashed"
    TIMED_OUT = "hung"
    PRINTED = "printed"
    CHANGED_GLOBAL_STATE = "changed global state"
    CHANGED_INPUTS = "changed its inputs"
    WRONG_TYPE = "wrong type"
    WRONG_SHAPE = "wrong shape"
    UNREADABLE = "unreadable"
    UNEXPECTED_PASS = "unexpected pass"


class MeasuredError(NamedTuple):
    error: float | None
    bound: float | None


@dataclass(kw_only=True)
class TestResult:
    """The result of one case, in one configuration and one derivative mode."""

    __test__ = False  # for pytest

    implementation: str = declare_field("subject")
    """The name of a backend or a port."""
    case: str
    engine: str
    device: str
    dtype: str
    mode: str
    derivative_mode: str = declare_field("aspect")
    """Empty, like the engine, dtype and mode, for a backend whose import crashed."""
    outcome: Outcome = Outcome.NOT_RUN
    reason: str = ""
    failed_checks: list[str] = declare_field("faults", default_factory=list)
    error_ratio: float | None = declare_field("ratio", default=None)
    """The largest error divided by its bound."""
    measured_errors: dict[str, MeasuredError] = declare_field("checks", default_factory=dict)
    reported_failure: bool = declare_field("admitted", default=False)
    """Whether the implementation signalled the failure, by a flag, a warning or an exception."""
    causes: list[str] = field(default_factory=list)
    seconds: float = 0.0

    def format_label(self) -> str:
        """The case and configuration, in the command line's terms."""
        parts = (self.case, self.derivative_mode, self.dtype, self.engine, self.mode)
        return " ".join(filter(None, parts))

    def format_rerun_command(self) -> str:
        """The command that repeats this test, if the implementation is a backend."""
        arguments = ["sinkspec", "check", "--level", "full", "--backend", self.implementation]
        if self.derivative_mode:
            arguments += ["--device", self.device, "--case", self.case, "--dtype", self.dtype]
            arguments += ["--engine", self.engine, "--mode", self.mode]
            arguments += ["--aspect", self.derivative_mode]
        return shlex.join(arguments)


@dataclass(kw_only=True)
class ImplementationSummary:
    name: str
    status: ConformanceStatus = declare_field("outcome", default=ConformanceStatus.NOT_RUN)
    outcome_counts: dict[Outcome, Count] = declare_field("counts", default_factory=dict)
    framework: str
    skip_reason: str | None = declare_field("reason", omit_if_none=True)
    versions: dict[str, str] | None = declare_field(omit_if_none=True)
    device_name: str | None = declare_field("device", omit_if_none=True)
    # The remaining fields are for ports only.
    convention: Convention | None = declare_field(omit_if_none=True)
    convention_description: list[str] | None = declare_field(omit_if_none=True)
    """The sentences that state the convention under which the status holds."""
    notes: list[str] | None = declare_field(omit_if_none=True)
    """Without a convention: which inputs the port was spared, or seems to expect."""
    accepts_batches: bool | None = declare_field("batched", omit_if_none=True)
    derivatives_checked: bool | None = declare_field("differentiated", omit_if_none=True)
    smallest_failure_shapes: dict[str, tuple[Count, ...]] | None = declare_field(
        "smallest", omit_if_none=True
    )
    replay_command: str | None = declare_field("replay", omit_if_none=True)
    save_error: str | None = declare_field("unsaved", omit_if_none=True)
    """Why the smallest failing input could not be saved."""


@dataclass
class LargestDifference:
    """Where two implementations differ most, for one operation and dtype."""

    left: str
    right: str
    op: str
    dtype: str
    case: str
    output_name: str = declare_field("field")
    difference: float | None = None


@dataclass(kw_only=True)
class CheckResults(Provenance):
    level: str
    device: str
    complete: bool = False
    implementations: list[ImplementationSummary] = declare_field("subjects", default_factory=list)
    case_descriptions: dict[str, str] = declare_field("cases", default_factory=dict)
    tests: list[TestResult] = declare_field("verdicts", default_factory=list)
    largest_differences: list[LargestDifference] = declare_field("agreement", default_factory=list)

    @property
    def is_conforming(self) -> bool:
        """Whether the run finished, something was checked, and nothing failed."""
        statuses = {summary.status for summary in self.implementations}
        return statuses - {ConformanceStatus.NOT_RUN} == {ConformanceStatus.CONFORMS}

    def get_tests(self, implementation: str) -> list[TestResult]:
        return [test for test in self.tests if test.implementation == implementation]


CHECK_FORMAT = Format("sinkspec-check", 1, CheckResults)
