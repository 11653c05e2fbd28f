"""The stored format `sinkspec-recommend`."""

from dataclasses import dataclass
from typing import Literal

from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict
from sinkspec.asv_benches.measurement.results import Measurement, TaskDescription
from sinkspec.asv_benches.measurement.statistics import Estimate
from sinkspec.conformance.storage.codec import declare_field
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance


@dataclass
class PortSummary:
    """What `--impl` adds to the results of `recommend` and `bench`."""

    verdict: PortVerdict
    replacement: str | None
    """A module whose function `solve` replaces the port, if that was verified and timed."""
    caveats: list[str]


@dataclass(kw_only=True)
class RankedMeasurement(Measurement):
    compile_seconds: float = declare_field("compile")
    """The time of the first call beyond that of a later one."""
    relative_time: Estimate = declare_field("relative")
    """Its time divided by that of the fastest implementation."""
    break_even_calls: int | Literal["never"] | None = declare_field("pays_off")
    """The number of calls that amortises compilation; None if there is no eager counterpart."""


@dataclass(kw_only=True)
class RecommendResults(Provenance):
    task: TaskDescription = declare_field("problem")
    device_names: dict[str, str] = declare_field("devices")
    ranking: list[RankedMeasurement]
    """The correct implementations, fastest first."""
    unranked: list[Measurement] = declare_field("dropped")
    fastest: list[str]
    """The fastest implementation and those that tie with it, as "NAME on DEVICE"."""
    is_tie: bool = declare_field("tie")
    choice: str | None
    """The recommended one of sinkspec's implementations, if any was timed."""
    snippet: str | None = declare_field("call")
    """Python code that calls `choice`."""
    port: PortSummary | None = declare_field(omit_if_none=True)
    backward: "RecommendResults | None" = declare_field(omit_if_none=True)
    """With `--impl`: the same problem with its gradient, if the port has one."""


FORMAT = Format("sinkspec-recommend", 1, RecommendResults)
