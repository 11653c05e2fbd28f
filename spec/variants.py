"""Ways in which a port's sweeps may differ from the specification's. No backend uses them."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from sinkspec.spec import rules

ConstantForm = Literal["scaling", "matrix", "weights"]
ConstantUpdates = Literal["both", "rows", "columns"]
ConstantTargets = Literal["weights", "ones"]
CONSTANT_FORMS: tuple[ConstantForm, ...] = get_args(ConstantForm)
CONSTANT_UPDATES: tuple[ConstantUpdates, ...] = get_args(ConstantUpdates)
CONSTANT_TARGETS: tuple[ConstantTargets, ...] = get_args(ConstantTargets)
MAX_ADDED_CONSTANT = 0.01
ROWS, COLUMNS = 0, 1
"""The two sides of a problem, as indices."""

_FORMULAS = {
    "scaling": ("u = {a} / (K v + c)", "v = {b} / (Kᵀ u + c)"),
    "matrix": ("T *= {a} / (row sums + c)", "T *= {b} / (column sums + c)"),
    "weights": ("log({a} + c)", "log({b} + c)"),
}


@dataclass(frozen=True)
class AddedConstant:
    """A constant c that an iteration adds to prevent a division by zero or a logarithm of zero."""

    value: float
    form: ConstantForm = "scaling"
    """ "scaling" is u = a / (K v + c), "matrix" is T *= a / (T·1 + c), and "weights" is
    u = (a + c) / (K v). A zero weight is padding in each of them."""
    updates: ConstantUpdates = "both"
    targets: ConstantTargets = "weights"
    """With "ones", the iteration multiplies each side's weights by their count, so that uniform
    weights of mass 1 become ones. The final plan is scaled back."""

    def __post_init__(self) -> None:
        if not 0 < self.value <= MAX_ADDED_CONSTANT:
            raise ValueError(
                f"value must be above 0 and at most {MAX_ADDED_CONSTANT}, got {self.value}"
            )
        rules.check_choice("form", self.form, CONSTANT_FORMS)
        rules.check_choice("updates", self.updates, CONSTANT_UPDATES)
        rules.check_choice("targets", self.targets, CONSTANT_TARGETS)

    def is_added_to(self, side: int) -> bool:
        return self.updates in ("both", ("rows", "columns")[side])

    def describe_deviation(self) -> str:
        return f"the constant {self.value:.3g} is added {self.describe_location()}"

    def describe_location(self) -> str:
        location = "weights" if self.form == "weights" else "denominators"
        updates = {"both": "both updates", "rows": "the row update"}.get(
            self.updates, "the column update"
        )
        formula = _FORMULAS[self.form][self.updates == "columns"]
        a, b = "11" if self.targets == "ones" else "ab"
        return f"to the {location} of {updates}, as in {formula.format(a=a, b=b)}"


@dataclass(frozen=True, eq=False)
class SweepVariant:
    """The default is the specification's iteration."""

    column_first: bool = False
    added_constant: AddedConstant | None = None
    half_sweep: bool = False
    """Whether the side that is updated first is updated once more after the last sweep."""
    starts_from_weights: bool = False
    """Whether the initial scaling is the weights, rather than 1."""
    starts_padding_at_one: bool = False
    """Whether the initial scaling is 1 at zero weights too, rather than 0."""
    sweep_counts: np.ndarray | None = None
    """The sweep after which each problem stops, if they differ. `sweeps` is then the largest."""

    @property
    def sides(self) -> tuple[int, int]:
        """In the order of their updates."""
        return (COLUMNS, ROWS) if self.column_first else (ROWS, COLUMNS)

    @property
    def last_side(self) -> int:
        return self.sides[not self.half_sweep]

    def count_updates(self, sweeps: int) -> np.ndarray:
        """The number of half sweeps of each problem, or of all of them."""
        counts = sweeps if self.sweep_counts is None else self.sweep_counts
        return np.asarray(2 * counts + self.half_sweep)


STANDARD_SWEEPS = SweepVariant()
