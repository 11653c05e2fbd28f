"""The stored format `sinkspec-gate`."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict
from sinkspec.asv_benches.measurement.statistics import Estimate, StoredFloat
from sinkspec.conformance.storage.codec import declare_field
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance


class Verdict(StrEnum):
    """In the order in which they are listed, the most serious first."""

    BROKEN = "broken"
    REMOVED = "vanished"
    SLOWER = "slower"
    MORE_ITERATIONS = "more iterations"
    LESS_ACCURATE = "less accurate"
    INCONCLUSIVE = "inconclusive"
    FASTER = "faster"
    NEW = "new"
    SAME = "same"
    UNSUPPORTED = "unsupported"


FAILURES = (Verdict.BROKEN, Verdict.REMOVED)
REGRESSIONS = (Verdict.SLOWER, Verdict.MORE_ITERATIONS, Verdict.LESS_ACCURATE)


@dataclass(frozen=True)
class Outcome:
    """The first call of one benchmark on one revision."""

    status: Literal["ran", "unsupported", "failed"] = "ran"
    """A function that does not exist is "unsupported"."""
    note: str = ""
    error_ratio: StoredFloat = declare_field("error", default=0.0)
    iterations: float | None = None
    error_ratios: dict[str, StoredFloat] = declare_field(
        "checks", optional=True, default_factory=dict
    )
    """By the name of each check. `error_ratio` is the largest."""


@dataclass(kw_only=True)
class BenchmarkComparison:
    name: str
    verdict: Verdict = Verdict.INCONCLUSIVE
    note: str = "no time was left"
    seconds: list[float] = field(default_factory=list)
    """The base's and the head's median time per call; empty if they were not timed."""
    ratio: Estimate | None = None
    """The head's time divided by the base's, with a 98% interval."""
    round_ratios: list[float] = field(default_factory=list)
    noise: float | None = None
    """The standard deviation of the logarithms of `round_ratios`."""
    outcomes: list[Outcome] = field(default_factory=list)
    """The base's and the head's."""


@dataclass(kw_only=True)
class GateResults(Provenance):
    base: str
    head: str
    backends: list[str]
    impl: str | None
    op: str | None
    device: str
    threshold: float
    thread_count: int = declare_field("threads")
    benchmarks: list[BenchmarkComparison]
    port_verdicts: list[PortVerdict] = declare_field(optional=True, default_factory=list)
    """The head's, on each framework."""
    exit_status: int
    complete: bool


FORMAT = Format("sinkspec-gate", 1, GateResults)
