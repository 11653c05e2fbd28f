"""The stored format `sinkspec-bench`.

Times are in seconds. An `Estimate` is stored as `[value, low, high]`, with a 95% interval.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from sinkspec.asv_benches.commands.recommend.results import PortSummary
from sinkspec.asv_benches.measurement.results import (
    ImplementationStatus,
    Measurement,
    PositiveFloat,
    Status,
    TaskDescription,
)
from sinkspec.asv_benches.measurement.statistics import Estimate, StoredFloat
from sinkspec.conformance.storage.codec import declare_field
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance


@dataclass(kw_only=True)
class Comparison(TaskDescription):
    """sinkspec and the baselines on one task, from one interleaved run."""

    measurements: list[Measurement] = declare_field("entries")

    @property
    def sinkspec_measurements(self) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.is_sinkspec]


@dataclass(kw_only=True)
class WorkloadComparison(Comparison):
    workload: str


@dataclass(kw_only=True)
class CurvePoint(Comparison):
    curve: str
    """A key of `workloads.CURVES`."""
    x: PositiveFloat

    @property
    def label(self) -> str:
        return f"{self.curve} {self.x:g}"


@dataclass(kw_only=True)
class Growth(ImplementationStatus):
    """One workload at its own size and at ten times that. Lists are in this order."""

    workload: str
    seconds: list[Estimate] = declare_field(optional=True, default_factory=list)
    time_ratio: Estimate | None = declare_field(omit_if_none=True)
    memory_bytes: list[int | None] = declare_field("bytes", optional=True, default_factory=list)


@dataclass(kw_only=True)
class BackwardMemory(ImplementationStatus):
    """The memory of a backward pass, with a small and a large iteration limit."""

    iterations: list[float | None] = field(default_factory=list)
    memory_bytes: list[int | None] = declare_field("bytes", default_factory=list)


class TargetStatus(StrEnum):
    MET = "met"
    """The whole confidence interval meets the goal."""
    UNCLEAR = "unclear"
    """The value meets the goal and its interval does not, or a lower bound is below the goal."""
    MISSED = "missed"
    NOT_MEASURED = "not measured"


@dataclass(kw_only=True)
class TargetResult:
    group: str = declare_field("target")
    """A key of `targets.TITLES`."""
    label: str = declare_field("what")
    backend: str
    goal: float
    is_goal_maximum: bool = declare_field("at_most")
    measured: Estimate | None
    is_lower_bound: bool = declare_field("at_least")
    status: TargetStatus
    note: str


@dataclass(kw_only=True)
class BenchResults(Provenance):
    device: str
    device_name: str | None = declare_field("card", default=None)
    """The GPU's model."""
    backends: list[str]
    baseline_backends: list[str] = declare_field("rivals_on")
    missing_libraries: list[str] = declare_field("missing_rivals")
    import_seconds: dict[str, float] = declare_field("imports")
    comparisons: list[WorkloadComparison] = declare_field("rows")
    curve_points: list[CurvePoint] = declare_field("curves")
    backward_memory: list[BackwardMemory] = field(default_factory=list)
    growth: list[Growth] = field(default_factory=list)
    startup: dict[str, Estimate] = field(default_factory=dict)
    """Under "import", "cold" and "warm"; see `startup.measure_startup`."""
    targets: list[TargetResult]
    caveats: list[str]
    background_load: dict[str, StoredFloat] = declare_field("other_load", default_factory=dict)
    """For each step, the mean number of cores that other processes used."""
    port: PortSummary | None = declare_field(omit_if_none=True)
    complete: bool
    """False in the file that an interrupted run leaves."""

    def list_failures(self) -> list[str]:
        """A line for each of sinkspec's calls that was wrong or raised."""
        labelled: list[tuple[str, ImplementationStatus]] = [
            *((row.workload, each) for row in self.comparisons for each in row.measurements),
            *((point.label, each) for point in self.curve_points for each in point.measurements),
            *((f"{each.workload} at ten times the size", each) for each in self.growth),
            *(("backward memory", each) for each in self.backward_memory),
        ]
        return [
            f"{label}: {each.name} {each.status}: {each.note}"
            for label, each in labelled
            if each.is_sinkspec and each.status in (Status.WRONG, Status.FAILED)
        ]


FORMAT = Format("sinkspec-bench", 1, BenchResults)
