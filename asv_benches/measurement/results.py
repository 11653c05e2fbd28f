"""The records that the measuring commands store: a task's description, and a measurement."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Self

from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.statistics import Estimate
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.conformance.storage.codec import Constraint, Count, declare_field

PositiveFloat = Annotated[float, Constraint("a positive number", lambda value: value > 0)]
TimeEstimate = Annotated[
    Estimate,
    Constraint("an array of 3 positive numbers", lambda times: all((x or 0) > 0 for x in times)),
]


def _declare_optional(default: Any = None, key: str | None = None) -> Any:
    """A field that some stored measurements lack."""
    return declare_field(key, optional=True, default=default)


class Status(StrEnum):
    TIMED = "timed"
    """Verified, and timed or ready to be."""
    SLOWER = "slower"
    """A baseline that calibration showed to be clearly slower than another."""
    TOO_SLOW = "too slow"
    """A baseline whose call would exceed the time limit."""
    WRONG = "wrong"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"
    NOT_RUN = "not run"


@dataclass(kw_only=True)
class TaskDescription:
    op: str
    shape: list[Count]
    """`Task.problem_shape`."""
    dtype: str
    eps: float | None = declare_field(omit_if_none=True)
    sweeps: Count | None = declare_field(omit_if_none=True)
    grad: str | None = declare_field(omit_if_none=True)
    backward: bool

    @classmethod
    def from_task(cls, task: Task, **fields: object) -> Self:
        """`fields` are those that a subclass adds."""
        return cls(
            op=task.op,
            shape=list(task.problem_shape),
            dtype=task.dtype,
            eps=task.options.get("eps"),
            sweeps=task.options.get("sweeps"),
            grad=task.options.get("grad"),
            backward=task.backward,
            **fields,
        )


@dataclass(kw_only=True)
class Speedup:
    """A baseline's time divided by sinkspec's."""

    baseline: str = declare_field("rival")
    ratio: Estimate
    is_lower_bound: bool = declare_field("at_least")


@dataclass(kw_only=True)
class Speedups:
    """Relative to the fastest correct baseline of each group; None if the group has none."""

    any_baseline: Speedup | None = declare_field("all")
    any_library: Speedup | None = None
    same_framework: Speedup | None = declare_field("framework", default=None)
    same_framework_library: Speedup | None = declare_field("library", default=None)


@dataclass(kw_only=True)
class ImplementationStatus:
    """Identifies an `Implementation`, and says whether it was timed and, if not, why."""

    name: str
    kind: str = _declare_optional("")
    library: str = _declare_optional("")
    variant: str = _declare_optional("")
    backend: str = _declare_optional("")
    mode: str = _declare_optional("")
    status: Status = Status.TIMED
    note: str = _declare_optional("")

    @classmethod
    def from_implementation(cls, implementation: Implementation, **fields: object) -> Self:
        return cls(
            name=implementation.name,
            kind=implementation.kind,
            library=implementation.library,
            variant=implementation.variant,
            backend=implementation.backend,
            mode=implementation.mode,
            **fields,  # type: ignore[arg-type]
        )

    @property
    def is_sinkspec(self) -> bool:
        return self.kind == "sinkspec"


@dataclass(kw_only=True)
class Measurement(ImplementationStatus):
    """What the pipeline measured for one implementation on one task."""

    calibration_seconds: float | None = _declare_optional(key="screened")
    """A baseline's approximate time per call; extrapolated if the call was never made."""
    first_call_seconds: float | None = _declare_optional(key="first_call")
    error_ratio: float | None = _declare_optional(key="error")
    """The largest error divided by its bound."""
    iterations: float | None = _declare_optional()
    """The mean over the batch. For a baseline, the sweep count that it was given."""
    memory_bytes: int | None = _declare_optional(key="bytes")
    samples: list[PositiveFloat] = field(default_factory=list)
    seconds: TimeEstimate | None = declare_field(optional=True, default=None)
    """The median of `samples`."""
    transfer_seconds: float | None = _declare_optional(key="transfer")
    speedups: Speedups | None = declare_field("leads", omit_if_none=True)
    """Set by `sinkspec bench`, for sinkspec's implementations."""
    port_speedup: Estimate | None = declare_field(omit_if_none=True)
    """With `--impl`: the port's time divided by this one's."""
    # Set by `sinkspec recommend`, whose measurements span devices and processes.
    device: str | None = declare_field(omit_if_none=True)
    import_seconds: float | None = declare_field("import", omit_if_none=True)

    @property
    def median_seconds(self) -> float:
        """Infinite if it was not timed, so that it sorts last."""
        return self.seconds.value if self.seconds else float("inf")
