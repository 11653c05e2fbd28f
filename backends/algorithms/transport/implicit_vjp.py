"""The derivative of a converged solution, by implicit differentiation.

It needs the solution alone, so its memory does not depend on the iterations. The cost is used
only to refine that solution: on the plan's support it equals f + g − eps·log T, and using that
keeps offsets from cancelling and forbidden pairs from making NaN.
"""

import math
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Primitive, map_arrays
from sinkspec.backends.algorithms.transport.constants import MIN_INVERTIBLE
from sinkspec.backends.algorithms.transport.layout import log_or_zero
from sinkspec.backends.algorithms.transport.refinement import REFINEMENT, get_working_scale
from sinkspec.backends.algorithms.transport.schur_solver import SchurSolver
from sinkspec.backends.algorithms.transport.types import (
    PlanGradientInputs,
    RefinedSolution,
    SolvedProblems,
    SolveOptions,
    TransportGradients,
    TransportInputs,
    infer_gradient_specs,
)
from sinkspec.spec.result import PADDING_POTENTIAL, SinkhornResult

# The outputs that `pull_back_solution` reads.
SAVED_OUTPUTS = ("plan", "f", "g", "residual")


class _Cotangents(NamedTuple):
    """Each has two axes after the batch, or is None."""

    plan: Array
    transport_cost: Array
    objective: Array
    f: Array = None
    g: Array = None


def _add_terms(*terms: Array | None) -> Array | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _sum_entries(xp: Ops, x: Array) -> Array:
    return xp.sum(xp.sum(x, -2), -1)


def _mask_padding(xp: Ops, potentials: Array, x: Array) -> Array:
    return xp.where((potentials > PADDING_POTENTIAL / 2) | (potentials != potentials), x, 0.0)


def _get_eps(solved: SolvedProblems, options: SolveOptions) -> Any:
    return options.eps if solved.eps is None else solved.eps[..., None, None]


def _needs_potentials(solved: SolvedProblems, options: SolveOptions) -> bool:
    return options.weight_gradients and (solved.a is not None or solved.b is not None)


def _get_refined_plan(
    xp: Ops, solved: SolvedProblems, scale: Array, options: SolveOptions
) -> RefinedSolution:
    """The refined solution, whose plan has the derivative of `solved.plan * scale`."""
    refined = REFINEMENT.apply(xp, map_arrays(xp.detach, solved), options, NO_KERNELS)
    if xp.tracks([solved.plan]):
        # The cotangent of a smaller entry could overflow.
        has_derivative = solved.plan > 1e5 * MIN_INVERTIBLE[xp.get_dtype(scale)]
        variation = (solved.plan - xp.detach(solved.plan)) * scale
        return refined._replace(plan=refined.plan + xp.where(has_derivative, variation, 0.0))
    return refined


def _compute_implicit_gradients(
    xp: Ops, solved: SolvedProblems, bars: _Cotangents, options: SolveOptions
) -> TransportInputs:
    """Each gradient has two axes after the batch. Those in a and b lack the direct terms."""
    plan, eps = solved.plan, _get_eps(solved, options)
    is_regularised = options.eps != 0
    has_cost_term = bars.transport_cost is not None and is_regularised and not options.fixed_plan
    has_potential_terms = bars.f is not None or bars.g is not None
    value_bar = _add_terms(bars.transport_cost, bars.objective)
    # In the cost, the values' gradients are dominated by the plan itself, which is accurate.
    needs_refinement = (is_regularised and not options.fixed_plan) and (
        (bars.plan is not None or has_potential_terms)
        or _needs_potentials(solved, options)
        or (has_cost_term and solved.eps is not None)
    )
    needs_system = bars.plan is not None or has_cost_term or has_potential_terms

    indirect = a_bar = b_bar = f_change = g_change = None
    if not is_regularised:  # a basic solution moves along its support, whatever its values
        edge_weights, scale = xp.astype(plan > 0, xp.get_dtype(plan)), 1.0
    elif needs_refinement or needs_system:
        scale = get_working_scale(xp, _sum_entries(xp, xp.detach(plan)))
        if needs_refinement:
            edge_weights, f_change, g_change = _get_refined_plan(xp, solved, scale, options)
        else:
            edge_weights = plan * scale
    if needs_refinement and value_bar is not None:
        a_bar, b_bar = value_bar * f_change, value_bar * g_change
    if needs_system:
        # A failed problem's NaN comes back through `plan`; a linear solver may not see it.
        finite_weights = (
            xp.where(edge_weights < math.inf, edge_weights, 0.0)
            if xp.solve_rejects_nan
            else edge_weights
        )
        solver = SchurSolver(xp, finite_weights)
    if has_cost_term or (needs_system and solved.eps is not None):
        log_plan = log_or_zero(xp, edge_weights) - xp.log(scale)

    plan_bar = _add_terms(
        bars.plan, (-eps * bars.transport_cost) * log_plan if has_cost_term else None
    )
    if plan_bar is not None:
        x, y, change = solver.fit_values(plan_bar)
        a_bar, b_bar = _add_terms(a_bar, x), _add_terms(b_bar, y)
        if is_regularised:
            indirect = change / scale / eps
    if has_potential_terms:
        f, g = solved.f[..., None], solved.g[..., None, :]
        f_bar, g_bar, f, g = (
            _mask_padding(xp, potentials, 0 * potentials if x is None else x)
            for potentials, x in zip(
                (f, g, f, g),
                (bars.f, bars.g, _add_terms(f, f_change), _add_terms(g, g_change)),
                strict=True,
            )
        )
        # The refined sums, as those of a light point matter here.
        rows, columns = (
            xp.sum(edge_weights if needs_refinement else plan, k) / scale for k in (-1, -2)
        )
        mass = xp.sum(columns, -1)
        gauge_bar = (xp.sum(f_bar, -2) - xp.sum(g_bar, -1)) / (2 * xp.where(mass == 0, 1.0, mass))
        x, y, change = solver.change_sums(f_bar - gauge_bar * rows, g_bar + gauge_bar * columns)
        indirect = _add_terms(indirect, change)
        a_bar = _add_terms(a_bar, eps * x * scale - gauge_bar * f)
        b_bar = _add_terms(b_bar, eps * y * scale + gauge_bar * g)

    if indirect is not None and xp.solve_rejects_nan and value_bar is None:
        indirect = indirect + 0 * plan
    eps_bar = None
    if solved.eps is not None and indirect is not None:
        eps_bar = _sum_entries(xp, indirect * log_plan)
    if solved.eps is not None and bars.objective is not None:
        eps_bar = _add_terms(
            eps_bar, bars.objective * _sum_entries(xp, plan * log_or_zero(xp, plan))
        )
    cost_bar = _add_terms(indirect, None if value_bar is None else plan * value_bar)
    return TransportInputs(cost_bar, a_bar, b_bar, eps_bar)


def _compute_plan_gradients(
    xp: Ops, inputs: PlanGradientInputs, options: SolveOptions
) -> TransportGradients:
    solved = SolvedProblems(
        inputs.cost, inputs.a, inputs.b, None, inputs.plan, inputs.f, inputs.g, inputs.residual
    )
    bars = _Cotangents(inputs.plan_bar, inputs.transport_cost_bar, inputs.objective_bar)
    gradients = _compute_implicit_gradients(xp, solved, bars, options)
    return TransportGradients(gradients.cost, gradients.a, gradients.b)


# The common case, in which eps is a positive number and no potential has a cotangent.
PLAN_GRADIENTS = Primitive(
    "through_plan",
    PlanGradientInputs,
    TransportGradients,
    SolveOptions,
    infer_gradient_specs,
    native=_compute_plan_gradients,
)


def _run_gradient_kernel(
    xp: Ops, solved: SolvedProblems, bars: _Cotangents, options: SolveOptions, engine: Engine
) -> TransportInputs | None:
    """The gradients from a kernel; `None` if there is none, or no linear system to solve."""
    has_system = (
        bars.plan is not None
        or bars.transport_cost is not None
        or _needs_potentials(solved, options)
    )
    is_common_case = solved.eps is None and options.eps != 0 and bars.f is None and bars.g is None
    if options.fixed_plan or not (has_system and is_common_case):
        return None
    inputs = PlanGradientInputs(
        solved.plan, bars.plan, bars.transport_cost, bars.objective,
        solved.cost, solved.a, solved.b, solved.f, solved.g, solved.residual,
    )  # fmt: skip
    if engine.find_kernel(PLAN_GRADIENTS, inputs, options) is None:
        return None
    return TransportInputs(*PLAN_GRADIENTS.evaluate(xp, inputs, options, engine))


def pull_back_solution(
    xp: Ops,
    inputs: TransportInputs,
    outputs: SinkhornResult[Any],
    cotangents: SinkhornResult[Any],
    options: SolveOptions,
    engine: Engine,
) -> TransportInputs:
    def expand_axes(x: Array, *index: Any) -> Array:
        return x if x is None else x[..., *index]

    plan = outputs.plan
    bars = _Cotangents(
        cotangents.plan,
        expand_axes(cotangents.transport_cost, None, None),
        expand_axes(cotangents.objective, None, None),
        expand_axes(cotangents.f, None),
        expand_axes(cotangents.g, None, slice(None)),
    )
    if options.fixed_plan:
        plan, bars = xp.detach(plan), bars._replace(plan=None, f=None, g=None)
    solved = SolvedProblems(
        inputs.cost, inputs.a, inputs.b, inputs.eps, plan, outputs.f, outputs.g, outputs.residual
    )
    gradients = _run_gradient_kernel(xp, solved, bars, options, engine)
    if gradients is None:
        gradients = _compute_implicit_gradients(xp, solved, bars, options)
    a_bar = b_bar = None
    if (inputs.a is not None or inputs.b is not None) and not options.fixed_plan:
        a_bar, b_bar = _pull_back_weights(xp, solved, bars, gradients.a, gradients.b, options)
    eps_bar = None if gradients.eps is None else gradients.eps[..., 0, 0]
    return TransportInputs(gradients.cost, a_bar, b_bar, eps_bar)


def _pull_back_weights(
    xp: Ops,
    solved: SolvedProblems,
    bars: _Cotangents,
    a_bar: Array,
    b_bar: Array,
    options: SolveOptions,
) -> tuple[Array, Array]:
    """Adds the values' direct terms, and undoes the normalisation of the weights."""
    f, g = solved.f[..., None], solved.g[..., None, :]
    if (value_bar := _add_terms(bars.transport_cost, bars.objective)) is not None:
        a_bar = _add_terms(a_bar, value_bar * _mask_padding(xp, f, f))
        b_bar = _add_terms(b_bar, value_bar * _mask_padding(xp, g, g))
    if bars.objective is not None:
        a_bar = a_bar + bars.objective * _get_eps(solved, options)
    # One side is scaled to the other's mass: `b`, unless it alone was given.
    if solved.a is None:
        mass_bar = -xp.sum(a_bar, -2) / xp.sum(xp.full_like(a_bar, 1.0), -2)
    else:
        b = (
            xp.full_like(b_bar, 1.0)
            if solved.b is None
            else _mask_padding(xp, g, solved.b[..., None, :])
        )
        mass = xp.sum(b, -1)
        mass_bar = xp.sum(b_bar * b, -1) / xp.where(mass == 0, 1.0, mass)
    return (
        None if solved.a is None else _mask_padding(xp, f, a_bar + mass_bar)[..., 0],
        None if solved.b is None else _mask_padding(xp, g, b_bar - mass_bar)[..., 0, :],
    )
