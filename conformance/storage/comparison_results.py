"""The format `sinkspec-comparison`, which `compare` writes."""

from dataclasses import dataclass, field

from sinkspec.conformance.storage.codec import declare_field
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance


@dataclass
class ComparisonRow:
    case: str
    dtype: str
    differences: dict[str, float | None] = field(default_factory=dict)
    """The relative L1 difference of each output and gradient. None is an infinite difference."""
    error: str | None = declare_field("problem", default=None)
    """Why the outputs or the gradients could not be compared."""


@dataclass(kw_only=True)
class ComparisonResults(Provenance):
    implementations: list[str] = declare_field("sides")
    conventions: list[Convention | None] | None = declare_field(omit_if_none=True)
    """That of each side, if either has one."""
    rows: list[ComparisonRow]


COMPARISON_FORMAT = Format("sinkspec-comparison", 1, ComparisonResults)
