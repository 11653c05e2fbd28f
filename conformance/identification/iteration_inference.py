"""Infers how a transport port iterates, by finding its results among the reference's iterates.

A port with a fixed count returns the same iterate on slow and on fast problems. One with a
threshold does not, unless the slow problems reach its limit.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Literal, NamedTuple

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.port_variants import compute_output_distance
from sinkspec.conformance.identification import probe_inputs
from sinkspec.conformance.identification.name_hints import get_hints
from sinkspec.conformance.identification.prober import Inference, Prober
from sinkspec.conformance.identification.signatures import Parameter, assign_parameter, get_value
from sinkspec.conformance.storage.convention import Convention, Iteration
from sinkspec.spec import bounds, sweeps
from sinkspec.spec.variants import SweepVariant

_SLOW_GAPS, _FAST_GAPS = (12.0, 10.0), (5.0, 1.0)
_MAX_UPDATE_COUNT = 2400
# For a required limit on a loop that also stops by itself.
_GENEROUS_LIMIT = 1000


class _Order(NamedTuple):
    first: Literal["rows", "columns"]
    start: Literal["ones", "weights"]


class _Match(NamedTuple):
    order: _Order
    update_count: int
    noise: float
    """The distance from the nearest iterate, or the rounding error if that is larger."""

    def to_iteration(self) -> Iteration:
        count = self.update_count / 2 if self.update_count % 2 else self.update_count // 2
        return Iteration(sweeps=count, first=self.order.first, start=self.order.start)


class _Observation:
    """The port's outputs for one slow problem."""

    def __init__(self, prober: Prober, convention: Convention, dtype: str, gap: float) -> None:
        call = probe_inputs.build_slow_call(convention, dtype, gap)
        converging = replace(call, options={**call.options, "sweeps": None})
        oracle = Oracle(converging.replace_traits(added_constant=None))
        self._problem, self._solution = oracle.problem, oracle.reference.plan
        self._constant = convention.deviations.get_added_constant()
        self._outputs = {
            name: x
            for name, x in prober.execute_call(convention, call).outputs.items()
            if x.shape == oracle.expected[name].shape and np.isfinite(x).all()
        }
        self.rounding = bounds.get_summation_bound(sum(probe_inputs.SQUARE), dtype)
        self.error = self._compute_distance(self._solution)
        is_weighted = "any" in map(convention.get_weight_kind, "ab")
        orders = product(("rows", "columns"), ("ones", "weights")[: 1 + is_weighted])
        self._orders = [_Order(*each) for each in orders]  # type: ignore[arg-type]

    def _compute_distance(self, plan: np.ndarray) -> float:
        return float(compute_output_distance(self._outputs, plan, self._problem).max())

    def _iterate_plans(self, order: _Order) -> Iterator[np.ndarray]:
        variant = SweepVariant(
            column_first=order.first == "columns",
            starts_from_weights=order.start == "weights",
            added_constant=self._constant,
        )
        states = sweeps.iterate_half_sweeps(self._problem, variant)
        return (state.plan for state in islice(states, _MAX_UPDATE_COUNT))

    def agrees_with(self, match: _Match) -> bool:
        plan = next(islice(self._iterate_plans(match.order), match.update_count - 1, None))
        return self._compute_distance(plan) <= 5 * match.noise

    def find_iterate(self) -> _Match | None:
        """None if the port has converged, or if its result is no iterate of the plain loop."""
        if self.error <= 30 * self.rounding:
            return None
        matches = [match for order in self._orders if (match := self._search_iterates(order))]
        return min(matches, key=lambda match: match.noise, default=None)

    def _search_iterates(self, order: _Order) -> _Match | None:
        distances: list[float] = []
        for plan in self._iterate_plans(order):
            distances.append(self._compute_distance(plan))
            # Past the port's iterate, the distance approaches the port's own error.
            is_past = min(distances[-2:]) > max(self.error / 2, 2 * min(distances))
            if is_past and abs(plan - self._solution).sum((-2, -1)).max() < self.error / 2:
                break
        index = int(np.argmin(distances))
        noise = max(distances[index], self.rounding)
        following = distances[min(index + 2, len(distances) - 1)]
        if index < 1 or distances[index] > max(following / 4, self.rounding):
            return None
        # Rounding can hide the difference between late iterates. Counts are usually round.
        counts = [i + 1 for i, distance in enumerate(distances) if i and distance <= noise]
        count = min(counts, key=lambda n: (len(str(n * 5).rstrip("0")), distances[n - 1]))
        return _Match(order, count, noise)


def _iterate_count_parameters(
    prober: Prober, convention: Convention
) -> Iterator[tuple[Parameter, int]]:
    for parameter in prober.parameters:
        if type(value := get_value(convention, parameter)) is int and value >= 1:
            yield parameter, value


def _assign_count_parameter(
    prober: Prober, convention: Convention, dtype: str, match: _Match
) -> Convention:
    """`convention` with the matched sweeps, and with any parameter that sets them."""
    iteration = match.to_iteration()
    for parameter, value in _iterate_count_parameters(prober, convention):
        changed = assign_parameter(convention, parameter, constant=value + 2)
        observation = _Observation(prober, changed, dtype, _SLOW_GAPS[0])
        for role, updates_per_unit in (("sweeps", 2), ("half_sweeps", 1)):
            expected = match._replace(update_count=updates_per_unit * (value + 2))
            if match.update_count == updates_per_unit * value and observation.agrees_with(expected):
                return assign_parameter(convention, parameter, role, iteration=iteration)
        if "count" in get_hints(parameter) and observation.agrees_with(match):
            # A count that has no effect is still passed as one, so that the port fails.
            iteration = replace(iteration, sweeps=value + 2)
            return assign_parameter(convention, parameter, "sweeps", iteration=iteration)
    return replace(convention, iteration=iteration)


def _name_scale(convention: Convention) -> Convention:
    """Square, uniform problems have one scale for both sides. The last side's sums are exact."""
    kinds, iteration = set(map(convention.get_weight_kind, "ab")), convention.iteration
    if convention.returns.scale == "mass" or not convention.domain.square or kinds != {"uniform"}:
        return convention
    ends_with_rows = (iteration.first == "rows") == iteration.has_half_sweep
    returns = replace(convention.returns, scale="rows" if ends_with_rows else "columns")
    return replace(convention, returns=returns)


def _is_plausible_limit(prober: Prober, convention: Convention, match: _Match) -> bool:
    """A loose threshold also stops both slow problems together, but at an arbitrary count."""
    counts = dict(_iterate_count_parameters(prober, convention))
    if any("count" in get_hints(parameter) for parameter in counts):
        return match.update_count / 2 in counts.values()
    return match.update_count % 20 == 0


def infer_iteration(prober: Prober, inference: Inference) -> Convention:
    """The convention with its sweeps, or with its limit on them. `tol` is fitted afterwards."""
    convention, dtype = inference.convention, inference.dtype

    def observe_port(gap: float) -> _Observation:
        return _Observation(prober, convention, dtype, gap)

    match = observe_port(_SLOW_GAPS[0]).find_iterate()
    if match and all(observe_port(gap).agrees_with(match) for gap in _SLOW_GAPS[1:] + _FAST_GAPS):
        return _name_scale(_assign_count_parameter(prober, convention, dtype, match))
    for parameter, _ in _iterate_count_parameters(prober, convention):
        raised = assign_parameter(convention, parameter, constant=_GENEROUS_LIMIT)
        if parameter.is_required:
            errors = [
                _Observation(prober, x, dtype, _SLOW_GAPS[0]).error for x in (raised, convention)
            ]
            is_limit = "count" in get_hints(parameter) or 0 < errors[0] < errors[1]
            convention = raised if is_limit else convention
    if convention != inference.convention:
        match = observe_port(_SLOW_GAPS[0]).find_iterate()
    if (
        match
        and not convention.iteration.sweeps
        and _is_plausible_limit(prober, convention, match)
        and observe_port(_SLOW_GAPS[1]).agrees_with(match)
    ):
        limited = replace(match.to_iteration(), sweeps=None, max_sweeps=match.update_count // 2)
        return replace(convention, iteration=limited)
    return convention
