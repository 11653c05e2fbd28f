"""Backpropagation through a fixed number of sweeps that no autodiff has recorded."""

from typing import Any

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Primitive
from sinkspec.backends.algorithms.transport.fixed_sweeps import LOG_ZERO, HalfSweeps
from sinkspec.backends.algorithms.transport.layout import AxisLayout, finite_or_zero, log_or_zero
from sinkspec.backends.algorithms.transport.preprocess import preprocess_inputs
from sinkspec.backends.algorithms.transport.types import (
    SolveOptions,
    SweepGradientInputs,
    TransportGradients,
    TransportInputs,
    infer_gradient_specs,
)
from sinkspec.spec.result import SinkhornResult

Result = SinkhornResult[Any]

_MAX_PENDING_FACTORS = 64

SWEEP_GRADIENTS = Primitive(
    "through_sweeps", SweepGradientInputs, TransportGradients, SolveOptions, infer_gradient_specs
)


def _build_kernel_inputs(inputs: TransportInputs, cotangents: Result) -> SweepGradientInputs:
    value_bars = cotangents.transport_cost, cotangents.objective
    return SweepGradientInputs(inputs.cost, inputs.a, inputs.b, cotangents.plan, *value_bars)


def has_gradient_kernel(
    inputs: TransportInputs, cotangents: Result, options: SolveOptions, engine: Engine
) -> bool:
    if inputs.eps is not None or cotangents.f is not None or cotangents.g is not None:
        return False  # these are not inputs of `SWEEP_GRADIENTS`
    kernel_inputs = _build_kernel_inputs(inputs, cotangents)
    return engine.find_kernel(SWEEP_GRADIENTS, kernel_inputs, options) is not None


def pull_back_sweeps(
    xp: Ops,
    inputs: TransportInputs,
    outputs: Result,
    cotangents: Result,
    options: SolveOptions,
    engine: Engine,
) -> TransportInputs:
    if not has_gradient_kernel(inputs, cotangents, options, engine):
        return _pull_back_natively(xp, inputs, outputs, cotangents, options)
    bars = SWEEP_GRADIENTS.evaluate(xp, _build_kernel_inputs(inputs, cotangents), options, engine)
    a_bar, b_bar = (
        None if weights is None else xp.reshape(bar, xp.get_shape(weights))
        for weights, bar in ((inputs.a, bars.a), (inputs.b, bars.b))
    )
    return TransportInputs(bars.cost, a_bar, b_bar)


class _PlanAccumulator:
    """A sum of plans diag(u)·K·diag(v), each weighted along one side."""

    def __init__(self, layout: AxisLayout, half_sweeps: HalfSweeps) -> None:
        self._layout, self._half_sweeps = layout, half_sweeps
        self._total: Array = 0.0
        self._pending_factors: list[tuple[Array, Array]] = []

    def add_plan(self, log_u: Array, log_v: Array, weights: Array, axis: int) -> Array:
        """Adds the plan of a half-sweep that scaled the side along `axis`; returns its sums."""
        layout, xp, gibbs_kernel = self._layout, self._layout.xp, self._half_sweeps.gibbs_kernel
        scaled_columns = axis == layout.column_axis
        if gibbs_kernel is None:
            source = (log_u, layout.row_axis) if scaled_columns else (log_v, layout.column_axis)
            plan = self._half_sweeps.build_plan(*source) * weights
            self._total = self._total + plan
            return xp.sum(plan, axis)
        if len(self._pending_factors) == _MAX_PENDING_FACTORS:
            self.compute_total()
        u, v = xp.exp(log_u), xp.exp(log_v)
        weighted, other = (v * weights, u) if scaled_columns else (u * weights, v)
        self._pending_factors.append((other, weighted) if scaled_columns else (weighted, other))
        return other * layout.multiply_vector(gibbs_kernel, weighted, axis)

    def compute_total(self) -> Array:
        """Sums the pending outer products by one matrix product, rather than a pass for each."""
        layout, xp = self._layout, self._layout.xp
        if self._pending_factors:
            row_factors, column_factors = zip(*self._pending_factors, strict=True)
            left = layout.from_internal_layout(xp.concat(row_factors, layout.column_axis))
            right = layout.from_internal_layout(xp.concat(column_factors, layout.row_axis))
            outer_products = layout.to_internal_layout(xp.matmul(left, right))
            self._total = self._total + self._half_sweeps.gibbs_kernel * outer_products
            self._pending_factors = []
        return self._total


def _pull_back_natively(
    xp: Ops, inputs: TransportInputs, outputs: Result, cotangents: Result, options: SolveOptions
) -> TransportInputs:
    batch = preprocess_inputs(xp, inputs, options, may_transpose=False)
    layout, (cost, marginals, eps), mass = batch.layout, batch.problem, batch.mass
    a, b, row_axis, column_axis = marginals.a, marginals.b, layout.row_axis, layout.column_axis
    half_sweeps = HalfSweeps(batch)

    def run_sweeps() -> list[Array]:
        history = [xp.full_like(b, 0.0)]
        for _ in range(options.sweeps or 0):
            history.append(half_sweeps.scale_columns(half_sweeps.scale_rows(history[-1])))
        return history

    log_v_history = half_sweeps.run_in_stable_domain(run_sweeps)
    row_count, column_count = xp.get_dynamic_shape(inputs.cost)[-2:]

    def flatten_batch(x: Array, *core_shape: Any) -> Array:
        return layout.to_internal_layout(xp.reshape(x, (-1, *core_shape)))

    def flatten_cotangent(bar: Array, *core_shape: Any) -> Array:
        return 0 * eps if bar is None else flatten_batch(bar, *core_shape)

    def divide_safely(x: Array, y: Array) -> Array:
        return x / xp.where(y > 0, y, 1.0)

    plan = flatten_batch(outputs.plan, row_count, column_count)
    f = xp.where(a > 0, flatten_batch(outputs.f, row_count, 1), 0 * a)
    g = xp.where(b > 0, flatten_batch(outputs.g, 1, column_count), 0 * b)
    f_bar = xp.where(a > 0, flatten_cotangent(cotangents.f, row_count, 1), 0 * a)
    g_bar = xp.where(b > 0, flatten_cotangent(cotangents.g, 1, column_count), 0 * b)
    objective_bar = flatten_cotangent(cotangents.objective, 1, 1)
    value_bar = flatten_cotangent(cotangents.transport_cost, 1, 1) + objective_bar

    # From the results to log T = logits + log u + log v + log mass, and to the raw potentials.
    plan_bar = value_bar * finite_or_zero(xp, cost.to_dense())
    if cotangents.plan is not None:
        plan_bar = plan_bar + flatten_batch(cotangents.plan, row_count, column_count)
    if cotangents.objective is not None:
        log_plan = log_or_zero(xp, plan)
        plan_bar = plan_bar + (objective_bar * eps) * (1 + log_plan)
    if cotangents.f is not None or cotangents.g is not None:
        imbalance_bar = xp.sum(g_bar, column_axis) - xp.sum(f_bar, row_axis)
        gauge_bar = divide_safely(imbalance_bar, 2 * layout.sum_entries(plan))
        f_bar = f_bar + gauge_bar * xp.sum(plan, column_axis)
        g_bar = g_bar - gauge_bar * xp.sum(plan, row_axis)
        plan_bar = plan_bar + gauge_bar * (f - g)
    logits_bar = plan * plan_bar
    del plan_bar
    log_u_bar = xp.sum(logits_bar, column_axis) + eps * f_bar
    log_v_bar = xp.sum(logits_bar, row_axis) + eps * g_bar
    log_mass_bar = xp.sum(log_u_bar, row_axis)

    log_a_bar, log_b_bar, plans = 0 * a, 0 * b, _PlanAccumulator(layout, half_sweeps)
    for sweep in reversed(range(1, len(log_v_history))):
        old_log_v, new_log_v = log_v_history[sweep - 1], log_v_history[sweep]
        log_u = half_sweeps.scale_rows(old_log_v)
        row_sums = plans.add_plan(log_u, new_log_v, divide_safely(log_v_bar, b), column_axis)
        log_u_bar = log_u_bar - row_sums
        log_a_bar, log_b_bar = log_a_bar + log_u_bar, log_b_bar + log_v_bar
        log_v_bar = -plans.add_plan(log_u, old_log_v, divide_safely(log_u_bar, a), row_axis)
        log_v_bar = log_v_bar - b * xp.sum(log_v_bar, column_axis)  # as in `run_fixed_sweeps`
        log_u_bar = 0 * a
    logits_bar = logits_bar - plans.compute_total()

    def pull_back_normalization(weights: Array, log_bar: Array, sets_mass: bool) -> Array:
        total = layout.sum_entries(log_bar)
        common = log_mass_bar - total if sets_mass else -total
        return xp.where(
            weights > 0, divide_safely(divide_safely(log_bar, weights) + common, mass), 0.0
        )

    cost_bar = value_bar * plan - logits_bar / eps
    a_bar = pull_back_normalization(a, log_a_bar, sets_mass=True)
    b_bar = pull_back_normalization(b, log_b_bar, sets_mass=inputs.a is None)
    eps_bar = None
    if inputs.eps is not None:
        log_u = half_sweeps.scale_rows(log_v_history[-2]) + xp.log(xp.where(mass > 0, mass, 1.0))
        # Also where the plan has underflowed, since earlier sweeps may have moved mass there.
        logits = xp.where(half_sweeps.logits > LOG_ZERO / 2, half_sweeps.logits, 0.0)
        through_logits = layout.sum_entries(logits_bar * logits) / eps
        eps_bar = layout.sum_entries(f_bar * log_u) + layout.sum_entries(g_bar * log_v_history[-1])
        eps_bar = eps_bar - through_logits
        if cotangents.objective is not None:
            eps_bar = eps_bar + objective_bar * layout.sum_entries(plan * log_plan)

    def restore_batch(bar: Array, x: Array) -> Array:
        if x is None:
            return None
        return xp.reshape(layout.from_internal_layout(bar), xp.get_dynamic_shape(x))

    return TransportInputs(
        restore_batch(cost_bar, inputs.cost),
        restore_batch(a_bar, inputs.a),
        restore_batch(b_bar, inputs.b),
        restore_batch(eps_bar, inputs.eps),
    )
