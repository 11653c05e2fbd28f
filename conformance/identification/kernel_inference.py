"""Reads the meaning of a transport port's input, and its eps, from the plan that it returns.

However many sweeps a port runs, log T is its log kernel plus a row term and a column term. With
those terms removed, log T is a multiple of the input or of its logarithm, and the factor gives eps.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from sinkspec.conformance.diagnosis.hypotheses import round_significant
from sinkspec.conformance.identification import probe_inputs
from sinkspec.conformance.identification.candidates import TRIAL_THRESHOLD
from sinkspec.conformance.identification.name_hints import get_hints
from sinkspec.conformance.identification.prober import (
    Evidence,
    Inference,
    ItemKey,
    Prober,
    Returned,
)
from sinkspec.conformance.identification.signatures import Parameter, assign_parameter, get_value
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention, Returns
from sinkspec.spec import costs, rules
from sinkspec.spec.operations import Arrays

_MAX_MISFIT = 0.05
# A smaller input keeps the kernel of a port with a small eps within range.
_TRIAL_SCALES = (1.0, 0.03, 0.001)
_MIN_ACCURATE_ENTRY = 1e-10
# A smaller default under the name `eps` is a threshold or an added constant.
_MIN_DEFAULT_EPS = 0.005


class _KernelFit(NamedTuple):
    key: ItemKey
    output_role: str
    is_transposed: bool
    source: str
    """"cost" for the input itself, "gibbs_kernel" for its logarithm, or a distance."""
    slope: float = 0.0
    misfit: float = np.inf


def _center_matrix(matrix: np.ndarray) -> np.ndarray:
    centered = matrix - matrix.mean(0)
    return centered - centered.mean(1, keepdims=True)


def _compute_sources(convention: Convention, arrays: Arrays) -> Arrays:
    if convention.op == "sinkhorn":
        return {"cost": arrays["cost"], "gibbs_kernel": np.log(arrays["cost"])}
    distances = rules.DISTANCES if convention.has_point_sets else ("cosine",)
    return {name: getattr(costs, f"{name}_cost")(*arrays.values()) for name in distances}


def _fit_slope(fit: _KernelFit, returned: Returned, sources: Arrays) -> _KernelFit:
    item = returned.items.get(fit.key)
    if item is None or item.shape != sources[fit.source].shape:
        return fit._replace(slope=0.0, misfit=np.inf)
    log_plan = np.log(item) if fit.output_role == "plan" else item
    actual = _center_matrix(log_plan.T if fit.is_transposed else log_plan)
    model = _center_matrix(sources[fit.source])
    slope = (actual * model).sum() / (model**2).sum()
    misfit = np.linalg.norm(actual - slope * model) / np.linalg.norm(actual)
    return fit._replace(slope=float(slope), misfit=float(np.nan_to_num(misfit, nan=np.inf)))


class _KernelProbe:
    """One input, for calls that differ in their constants."""

    def __init__(self, prober: Prober, convention: Convention, dtype: str, scale: float) -> None:
        self._prober, self.scale = prober, scale
        arrays = probe_inputs.draw_transport_arrays(convention, scale)
        self._call = probe_inputs.build_transport_call(convention, dtype, arrays)
        self.sources = _compute_sources(convention, arrays)

    def call_port(self, convention: Convention) -> Returned:
        returned = self._prober.call_port(convention, self._call) or Returned({})
        return probe_inputs.select_first_items(returned, convention)

    def measure_slope(self, convention: Convention, fit: _KernelFit) -> _KernelFit:
        return _fit_slope(fit, self.call_port(convention), self.sources)

    def iterate_fits(self, returned: Returned) -> Iterator[_KernelFit]:
        """The best fit of each item that has a good one."""
        for key in returned.items:
            hypotheses = product(roles.PLAN_ROLES, (False, True), self.sources)
            fits = [
                _fit_slope(_KernelFit(key, *each), returned, self.sources) for each in hypotheses
            ]
            if (best := min(fits, key=lambda fit: fit.misfit)).misfit < _MAX_MISFIT:
                yield best


def iterate_numeric_parameters(
    prober: Prober, convention: Convention
) -> Iterator[tuple[Parameter, float]]:
    """Those with a positive number, which may be eps. The ones named like it come first."""
    for parameter in sorted(prober.parameters, key=lambda each: "eps" not in get_hints(each)):
        value = get_value(convention, parameter)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if value > 0 and "count" not in get_hints(parameter):
            yield parameter, value


def _round_eps(eps: float, relative_error: float) -> float:
    """The shortest decimal, or reciprocal of one, that is within the error of the measurement."""
    for digit_count in range(1, 16):
        for rounded in (
            round_significant(eps, digit_count),
            1 / round_significant(1 / eps, digit_count),
        ):
            if abs(rounded / eps - 1) <= relative_error:
                return rounded
    return eps


class _EpsParameter(NamedTuple):
    parameter: Parameter
    role: str
    value: float
    is_ignored: bool = False


def _infer_eps(
    prober: Prober, probe: _KernelProbe, convention: Convention, fit: _KernelFit
) -> tuple[Convention, _EpsParameter | None]:
    """`convention` with neutral constants, and the parameter for eps if there is one."""
    found = ignored = None
    for parameter, value in iterate_numeric_parameters(prober, convention):
        doubled, lowered, raised = (
            assign_parameter(convention, parameter, constant=constant)
            for constant in (2 * value, TRIAL_THRESHOLD, 100 * value)
        )
        slopes = [probe.measure_slope(each, fit).slope for each in (convention, doubled)]
        ratio = round(slopes[1] / slopes[0], 1) if slopes[0] else 0
        if role := {0.5: "eps", 2: "inverse_eps"}.get(ratio):
            if not found and fit.source != "gibbs_kernel":
                found = _EpsParameter(parameter, role, value)
            elif value != 1:  # a further factor of the exponent
                convention = assign_parameter(convention, parameter, constant=1.0)
        elif (
            ratio == 1
            and type(value) is float
            and (parameter.is_required or value >= _MIN_DEFAULT_EPS)
        ):
            plans: list[Any] = [probe.call_port(x).items.get(fit.key) for x in (lowered, raised)]
            if not np.array_equal(*plans):
                is_threshold = parameter.is_required and plans[0] is not None
                convention = lowered if is_threshold else convention
            elif "eps" in get_hints(parameter) and fit.source != "gibbs_kernel":
                ignored = ignored or _EpsParameter(parameter, "eps", value, is_ignored=True)
    return convention, found or ignored


def _build_inference(
    prober: Prober, probe: _KernelProbe, candidate: Convention, fit: _KernelFit, dtype: str
) -> Inference:
    if fit.source != "gibbs_kernel":  # the slope is most accurate for exponents of order 1
        spread = abs(fit.slope) * np.ptp(probe.sources[fit.source])
        factor = (2 / spread) ** (2 if fit.source == "euclidean" else 1)
        probe = _KernelProbe(prober, candidate, dtype, probe.scale * factor)
    convention, eps_parameter = _infer_eps(prober, probe, candidate, fit)
    remeasured = probe.measure_slope(convention, fit)
    fit = remeasured if remeasured.misfit < _MAX_MISFIT else fit
    eps = _round_eps(1 / abs(fit.slope), max(10 * fit.misfit, 1e-12))
    outputs = probe.call_port(convention)
    outputs = outputs if fit.key in outputs.items else Returned({fit.key: None})
    returns = Returns(
        outputs=outputs.declare_outputs({fit.key: fit.output_role}), transposed=fit.is_transposed
    )
    convention = replace(convention, eps=eps, returns=returns)
    is_near = fit.slope < 0 or convention.op == "sinkhorn"
    if convention.has_point_sets:
        convention = replace(convention, distance=fit.source)
    elif fit.source == "gibbs_kernel":
        convention, is_near = assign_matrix_role(convention, fit.source), eps == 1
    elif convention.op == "sinkhorn" and fit.slope > 0:
        role = "logits" if eps == 1 and not eps_parameter else "scores"
        convention = assign_matrix_role(convention, role)
    if eps_parameter:
        parameter, role, value, is_ignored = eps_parameter
        given_eps = value if role == "eps" else 1 / value
        default = None if parameter.is_required else float(given_eps)
        convention = assign_parameter(convention, parameter, role, eps=default)
        if is_ignored:
            cause = f"the parameter {parameter.name} has no effect, and eps is always {eps:g}"
            return Inference(convention, dtype, Evidence.EXPLAINED, [cause])
        is_near &= abs(eps / given_eps - 1) < max(1e-3, 10 * fit.misfit)
    return Inference(convention, dtype, Evidence.NEAR if is_near else Evidence.EXPLAINED)


def assign_matrix_role(convention: Convention, role: str) -> Convention:
    arguments = {k: role if v in roles.MATRIX_ROLES else v for k, v in convention.arguments.items()}
    return replace(convention, arguments=arguments)


def infer_from_plan(prober: Prober, candidate: Convention, dtype: str) -> list[Inference]:
    """One inference for each returned matrix that is a scaling of a kernel of the input."""
    for scale in _TRIAL_SCALES:
        probe = _KernelProbe(prober, candidate, dtype, scale)
        returned = probe.call_port(candidate)
        items = returned.items.values()
        matrices = [x for x in items if x is not None and x.ndim == 2]
        if all(np.isfinite(x).all() and abs(x).min() > _MIN_ACCURATE_ENTRY for x in matrices):
            break
    return [
        _build_inference(prober, probe, candidate, x, dtype) for x in probe.iterate_fits(returned)
    ]
