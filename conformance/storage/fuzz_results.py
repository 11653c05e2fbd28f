"""The formats that `fuzz` writes: `sinkspec-fuzz` for a backend, and `sinkspec-port-fuzz`."""

from dataclasses import dataclass, field
from enum import StrEnum

from sinkspec.conformance.storage.check_results import TestResult
from sinkspec.conformance.storage.codec import Count, declare_field
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance

REQUIRED_CONVERGED_FRACTION = 0.999


class FuzzOutcome(StrEnum):
    CORRECT = "converged and right"
    NOT_CONVERGED = "feasible but not converged"
    WRONG = "wrong"
    INFEASIBLE = "infeasible"
    REFERENCE_NOT_CONVERGED = "the reference did not converge"


@dataclass
class FuzzFinding:
    """A problem that was neither solved correctly nor infeasible."""

    index: Count
    engine: str
    outcome: FuzzOutcome
    reason: str
    shape: tuple[Count, ...]
    dtype: str
    eps: float


@dataclass(kw_only=True)
class FuzzResults(Provenance):
    backend: str
    device: str
    seed: Count
    complete: bool = False
    outcome_counts: dict[str, dict[FuzzOutcome, Count]] = declare_field(
        "counts", default_factory=dict
    )
    """By engine."""
    findings: list[FuzzFinding] = field(default_factory=list)

    def get_count(self, engine: str, outcome: FuzzOutcome) -> int:
        return self.outcome_counts[engine].get(outcome, 0)

    def get_converged_fraction(self, engine: str) -> float:
        """Of the feasible problems."""
        correct_count = self.get_count(engine, FuzzOutcome.CORRECT)
        feasible_count = correct_count + self.get_count(engine, FuzzOutcome.NOT_CONVERGED)
        return correct_count / feasible_count if feasible_count else 1.0

    @property
    def is_passing(self) -> bool:
        return all(
            not self.get_count(engine, FuzzOutcome.WRONG)
            and self.get_converged_fraction(engine) >= REQUIRED_CONVERGED_FRACTION
            for engine in self.outcome_counts
        )


FUZZ_FORMAT = Format("sinkspec-fuzz", 1, FuzzResults)


@dataclass
class PortFinding:
    """A problem on which a port failed."""

    index: Count
    shapes: dict[str, tuple[Count, ...]]
    eps: float | None
    test: TestResult
    command: str
    """Repeats only this problem."""


@dataclass(kw_only=True)
class PortFuzzResults(Provenance):
    implementation: str
    op: str
    framework: str
    convention_description: list[str] | None = declare_field("convention", omit_if_none=True)
    level: str
    device: str
    seed: Count
    complete: bool = False
    passed_count: Count = declare_field("passed", default=0)
    skipped_count: Count = declare_field("skipped", default=0)
    """The problems that the reference did not solve, or that have no form in the domain."""
    findings: list[PortFinding] = field(default_factory=list)


PORT_FUZZ_FORMAT = Format("sinkspec-port-fuzz", 1, PortFuzzResults)
