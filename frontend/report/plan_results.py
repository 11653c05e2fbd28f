"""The stored format `sinkspec-plans`: the transport plans that the report draws."""

from dataclasses import dataclass
from typing import Annotated

from sinkspec.conformance.storage.codec import Constraint, declare_field
from sinkspec.conformance.storage.formats import Format
from sinkspec.conformance.storage.provenance import Provenance

Matrix = Annotated[
    list[list[float | None]],
    Constraint(
        "a non-empty rectangular array of numbers or nulls",
        lambda rows: len(set(map(len, rows))) == 1 and len(rows[0]) > 0,
    ),
]
_Intensity = Annotated[float, Constraint("a number from 0 to 1", lambda value: 0 <= value <= 1)]
Colour = tuple[_Intensity, _Intensity, _Intensity]


@dataclass(kw_only=True)
class SolvedPlan:
    eps: float
    error_ratio: float | None = declare_field("ratio")
    """The plan's error relative to the reference, divided by its bound."""
    plan: Matrix


@dataclass(kw_only=True)
class ImagePlan(SolvedPlan):
    """Between a photograph's patches and the prompts of its class."""

    class_name: str = declare_field("class")
    nearest_class: str
    prompts: list[str]
    jpeg_base64: str = declare_field("jpeg")


@dataclass(kw_only=True)
class SentencePlan(SolvedPlan):
    row_tokens: list[str] = declare_field("rows")
    column_tokens: list[str] = declare_field("columns")


@dataclass(kw_only=True)
class PatchPlan(SolvedPlan):
    """Between a photograph's patches and prompts that are means of patch features."""

    photograph: str


@dataclass(kw_only=True)
class ColourPlans:
    row_colours: list[Colour] = declare_field("rows")
    column_colours: list[Colour] = declare_field("columns")
    plans: list[SolvedPlan]


@dataclass(kw_only=True)
class PlanResults(Provenance):
    colours: ColourPlans


@dataclass(kw_only=True)
class PlanResultsV1(PlanResults):
    patches: PatchPlan


@dataclass(kw_only=True)
class PlanResultsV2(PlanResults):
    images: list[ImagePlan]
    sentences: list[SentencePlan]


FORMAT = Format[PlanResults]("sinkspec-plans", 2, PlanResultsV2, {1: PlanResultsV1})
