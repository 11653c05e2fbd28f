"""The records of the transport primitives. A name that ends in `_bar` is a cotangent."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.primitive import Array, OutputSpec, Record
from sinkspec.spec import rules
from sinkspec.spec.signatures import TRANSPORT_OUTPUTS, Sizes


class SolveOptions(NamedTuple):
    eps: float | None
    """`None` if the inputs have an array `eps`."""
    tol: float
    max_iter: int
    sweeps: int | None
    """`None` to iterate until convergence."""
    mass_tol: float
    fixed_plan: bool
    mass_tol_per_point: float = 0.0
    weight_gradients: bool = True
    """Whether a derivative in `a` or `b` may be requested, which needs accurate potentials."""

    def get_mass_tol(self, point_count: Any, minimum: Callable[[Any, float], Any] = min) -> Any:
        per_point = self.mass_tol_per_point
        return rules.combine_mass_tolerance(self.mass_tol, per_point, point_count, minimum)


class TransportInputs(NamedTuple):
    cost: Array
    a: Array = None
    b: Array = None
    eps: Array = None
    init_f: Array = None
    init_g: Array = None


class AlignInputs(NamedTuple):
    visual: Array
    text: Array
    a: Array = None
    b: Array = None
    eps: Array = None
    init_f: Array = None
    init_g: Array = None

    def with_cost(self, cost: Array) -> TransportInputs:
        return TransportInputs(cost, self.a, self.b, self.eps, self.init_f, self.init_g)


class TransportGradients(NamedTuple):
    """Of shapes `(..., M, N)`, `(..., M, 1)` and `(..., 1, N)`."""

    cost: Array
    a: Array
    b: Array


class PlanGradientInputs(NamedTuple):
    """The cotangents of the two values have shape `(..., 1, 1)`. Any cotangent may be `None`."""

    plan: Array
    plan_bar: Array
    transport_cost_bar: Array
    objective_bar: Array
    cost: Array
    a: Array
    b: Array
    f: Array
    g: Array
    residual: Array


class SweepGradientInputs(NamedTuple):
    cost: Array
    a: Array
    b: Array
    plan_bar: Array
    transport_cost_bar: Array
    objective_bar: Array


class SolvedProblems(NamedTuple):
    cost: Array
    a: Array
    b: Array
    eps: Array
    plan: Array
    f: Array
    g: Array
    residual: Array


class RefinedSolution(NamedTuple):
    """With the shapes of `TransportGradients`."""

    plan: Array
    """Multiplied by `get_working_scale`."""
    f_change: Array
    g_change: Array


class Solution(NamedTuple):
    """A plan of mass 1 and its potentials, in any gauge, in a solver's `AxisLayout`."""

    plan: Array
    objective: Array
    f: Array
    g: Array
    iterations: Array
    is_infeasible: Array


def infer_result_specs(shapes: TransportInputs, dtype: str, options: Any) -> list[OutputSpec]:
    """Those of a `SinkhornResult`, for inputs that are already broadcast."""
    sizes = Sizes(shapes.cost[:-2], {"M": shapes.cost[-2], "N": shapes.cost[-1]})
    return [
        OutputSpec(sizes.get_shape(spec), dtype if spec.dtype_kind == "float" else spec.dtype_kind)
        for spec in TRANSPORT_OUTPUTS
    ]


def infer_gradient_specs(shapes: Record, dtype: str, options: Any) -> list[OutputSpec]:
    """Those of `TransportGradients`."""
    *batch_shape, row_count, column_count = shapes.cost
    core_shapes = ((row_count, column_count), (row_count, 1), (1, column_count))
    return [OutputSpec((*batch_shape, *core_shape), dtype) for core_shape in core_shapes]
