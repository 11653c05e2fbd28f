"""Infers what a transport port receives and returns. Its iteration is inferred afterwards."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from sinkspec.backends.algorithms.array_ops import ArrayOps
from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis.hypotheses import compute_relative_error
from sinkspec.conformance.execution.conversion import Converter
from sinkspec.conformance.identification import kernel_inference, probe_inputs
from sinkspec.conformance.identification.name_hints import get_hints, guess_matrix_role
from sinkspec.conformance.identification.prober import (
    Evidence,
    Inference,
    ItemKey,
    Prober,
    Returned,
)
from sinkspec.conformance.identification.signatures import assign_parameter
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention
from sinkspec.spec import rules, transport
from sinkspec.spec.operations import Arrays

# One sweep of a mild problem leaves a smaller residual, and wrong weights leave a larger one.
MAX_MILD_RESIDUAL = 0.15
_MAX_EXACT_ERROR = 1e-3
_MAX_VALUE_ERROR = 0.02
_MAX_LAST_SIDE_ERROR = 0.005
# Without a plan, a fixed eps cannot be measured, and so these are tried.
_COMMON_EPS_VALUES = (1.0, 0.1, 0.05, 0.01, 0.5, 0.2, 0.02)
_SCALES = ("mass", "rows", "columns")


def _select_first(array: np.ndarray, core_rank: int) -> np.ndarray:
    return array[(0,) * (array.ndim - core_rank)] if array.ndim > core_rank else array


def _convert_first_outputs(
    convention: Convention, call: OperationCall, returned: Returned
) -> Arrays:
    """sinkspec's outputs for a probe's first problem."""
    converter = Converter(convention, ArrayOps(np))
    outputs = converter.convert_outputs(returned.rebuild_value(), call.arrays, call.options["eps"])
    ranks = {spec.name: len(spec.core_dimensions) for spec in call.signature.outputs}
    return {name: _select_first(np.asarray(x), ranks[name]) for name, x in outputs.items()}


def _replace_returns(convention: Convention, **changes: object) -> Convention:
    return replace(convention, returns=replace(convention.returns, **changes))  # type: ignore[arg-type]


def fit_scale(
    prober: Prober, convention: Convention, call: OperationCall
) -> tuple[Convention, list[float]]:
    """`convention` with the scale that fits best, and the errors of both marginals under it."""
    problem, fits = Oracle(call).problem, []
    a, b = _select_first(problem.a, 1), _select_first(problem.b, 1)
    returned = prober.call_port(convention, call)
    for scale in _SCALES if returned else ():
        scaled = _replace_returns(convention, scale=scale)
        try:
            plan = _convert_first_outputs(scaled, call, returned or Returned({}))["plan"]
            errors = [
                compute_relative_error(plan.sum(1), a),
                compute_relative_error(plan.sum(0), b),
            ]
        except (ValueError, TypeError, KeyError, IndexError):  # it returned other shapes this time
            continue
        # On a square problem, two scales agree. The side that sums to exactly 1 names the scale.
        tie_break = 1e-3 * errors[scale == "columns"] * (scale != "mass")
        fits.append((sum(errors) + tie_break, scaled, errors))
    _, best, errors = min(fits, key=lambda fit: fit[0], default=(0, convention, [np.inf] * 2))
    return best, errors


def _iterate_potential_roles(items: Returned) -> Iterator[dict[ItemKey, str]]:
    vectors = [key for key, x in items.items.items() if x is not None and x.ndim == 1]
    for keys in permutations(vectors, 2):
        for pair in zip(*roles.POTENTIAL_ROLES.values(), strict=True):
            yield dict(zip(keys, pair, strict=True))


def _get_value_roles(convention: Convention) -> tuple[str, ...]:
    return (
        roles.VALUE_ROLES if convention.find_role(["scores", "logits"]) else roles.VALUE_ROLES[:2]
    )


def _get_scalar_keys(items: Returned, kinds: str) -> list[ItemKey]:
    scalars = [(key, x) for key, x in items.items.items() if x is not None and x.ndim == 0]
    return [key for key, x in scalars if x.dtype.kind in kinds]


def _compute_role_error(
    convention: Convention,
    call: OperationCall,
    returned: Returned,
    item_roles: dict[ItemKey, str],
    expected: Arrays,
) -> float:
    """How far these items, in these roles, are from the first problem's expected outputs."""
    trial = _replace_returns(convention, outputs=returned.declare_outputs(item_roles), scale="mass")
    try:
        outputs = _convert_first_outputs(trial, call, returned)
    except ValueError:  # the shapes do not broadcast
        return np.inf
    errors = [compute_relative_error(x, expected[k]) for k, x in outputs.items() if k in expected]
    return max(errors, default=np.inf)


def _compute_expected(oracle: Oracle, plan: np.ndarray) -> Arrays:
    cost = (plan * _select_first(oracle.problem.cost, 2)).sum()
    objective = cost - oracle.call.options["eps"] * transport.compute_entropy(plan)
    return {"plan": plan, "transport_cost": np.asarray(cost), "objective": np.asarray(objective)}


def _follows_cost_shift(
    prober: Prober, convention: Convention, call: OperationCall, key: ItemKey
) -> bool:
    """Whether an item is some transport value, and not an error estimate or a count."""
    if convention.find_role(["cost", "scores"]) is None:
        return False
    shift, values = call.options["eps"], []
    for each in (call, call.replace_arrays(cost=call.arrays["cost"] + shift)):
        returned = prober.call_port(convention, each) or Returned({})
        values.append(probe_inputs.select_first_items(returned, convention).items.get(key))
    before, after = values
    return before is not None and after is not None and abs(abs(after - before) / shift - 1) < 0.1


def _infer_other_outputs(prober: Prober, convention: Convention, call: OperationCall) -> Convention:
    """Gives roles to the items beside the plan, by comparing them with that plan."""
    returned, declared = prober.call_port(convention, call), convention.returns.outputs
    if returned is None or not isinstance(declared, list | dict):
        return convention
    pairs = enumerate(declared) if isinstance(declared, list) else declared.items()
    item_roles: dict[ItemKey, str] = {key: role for key, role in pairs if role != "ignore"}
    items = probe_inputs.select_first_items(returned, convention)
    expected = _compute_expected(
        Oracle(call), _convert_first_outputs(convention, call, returned)["plan"]
    )
    untransposed = _replace_returns(convention, transposed=False)

    def is_exact(trial: dict[ItemKey, str]) -> bool:
        is_free = not set(trial.values()) & set(item_roles.values())
        return (
            is_free
            and _compute_role_error(untransposed, call, returned, trial, expected)
            < _MAX_EXACT_ERROR
        )

    item_roles |= dict.fromkeys(_get_scalar_keys(items, "b")[:1], "converged")
    for key in _get_scalar_keys(items, "f"):
        trials = [{key: role} for role in _get_value_roles(convention)]
        if key in roles.VALUE_ROLES:  # the name is a claim
            item_roles[key] = str(key)
        elif exact := next(filter(is_exact, trials), None):
            item_roles |= exact
        elif "transport_cost" not in item_roles.values():
            # A wrong value must fail, and not be ignored.
            item_roles |= trials[0] if _follows_cost_shift(prober, convention, call, key) else {}
    item_roles |= next((each for each in _iterate_potential_roles(items) if is_exact(each)), {})
    return _replace_returns(convention, outputs=returned.declare_outputs(item_roles))


def _iterate_input_hypotheses(prober: Prober, candidate: Convention) -> Iterator[Convention]:
    """What the input and the numbers might mean, starting with what their names suggest."""
    inputs = [candidate]
    if candidate.has_point_sets:
        inputs = [replace(candidate, distance=name) for name in sorted(rules.DISTANCES)[::-1]]
    elif candidate.op == "sinkhorn":
        name = next(name for name, role in candidate.iterate_roles() if role == "cost")
        ordered = dict.fromkeys([guess_matrix_role(name), *roles.MATRIX_ROLES])
        inputs = [kernel_inference.assign_matrix_role(candidate, role) for role in ordered]
    numbers = list(kernel_inference.iterate_numeric_parameters(prober, candidate))
    hinted = [each for each in numbers if "eps" in get_hints(each[0])]
    for (parameter, value), role, each in product(hinted or numbers, roles.EPS_ROLES, inputs):
        if each.has_fixed_eps and (hinted or isinstance(value, float)):
            default = None if parameter.is_required else value ** (1 if role == "eps" else -1)
            yield assign_parameter(each, parameter, role, eps=default)
    declared_eps = prober.declarations.get_value("eps")
    for each in inputs:
        if not each.has_fixed_eps:
            yield each
        elif not hinted:
            values = [declared_eps] if declared_eps else _COMMON_EPS_VALUES
            yield from (replace(each, eps=eps) for eps in values)


def _is_confirmed(prober: Prober, convention: Convention, dtype: str) -> bool:
    """Among many hypotheses, one number agrees with some by chance. Further inputs do not."""
    for seed in (1, 2):
        call = probe_inputs.build_mild_call(convention, dtype, seed=seed)
        outputs, expected = prober.execute_call(convention, call).outputs, Oracle(call).expected
        names = outputs.keys() & {"plan", "transport_cost", "objective"}
        errors = [abs(outputs[k] - expected[k]).sum() / abs(expected[k]).sum() for k in names]
        if not max(errors, default=np.inf) < _MAX_VALUE_ERROR:
            return False
    return True


def _infer_without_plan(prober: Prober, candidate: Convention, dtype: str) -> Inference | None:
    """Compares the port's values or potentials with the reference's, under each hypothesis."""
    fits: list[tuple[float, Convention]] = []
    for convention in _iterate_input_hypotheses(prober, candidate):
        call = probe_inputs.build_mild_call(convention, dtype)
        if (returned := prober.call_port(convention, call)) is None:
            continue
        items, oracle = probe_inputs.select_first_items(returned, convention), Oracle(call)
        expected = _compute_expected(oracle, _select_first(oracle.reference.plan, 2))
        matrices = [k for k, x in items.items.items() if x is not None and x.ndim >= 2]
        trials = [{key: "plan"} for key in matrices[:1]]
        trials += [
            {k: r} for k in _get_scalar_keys(items, "f") for r in _get_value_roles(convention)
        ]
        for trial in [*trials, *_iterate_potential_roles(items)]:
            error = _compute_role_error(convention, call, returned, trial, expected)
            fits.append(
                (error, _replace_returns(convention, outputs=returned.declare_outputs(trial)))
            )
        # A matrix that is no scaling of the kernel is a wrong plan under any hypothesis.
        if (
            not fits
            or len(trials) == len(matrices) == 1
            or min(x[0] for x in fits) < _MAX_EXACT_ERROR
        ):
            break
    if not fits:
        return None
    for error, convention in sorted(fits, key=lambda fit: fit[0]):
        is_close = error < _MAX_VALUE_ERROR and "plan" not in convention.returns.roles
        if is_close and _is_confirmed(prober, convention, dtype):
            return Inference(convention, dtype, Evidence.NEAR)
    error, suggested = fits[0]
    return Inference(suggested, dtype, Evidence.HAS_SHAPE if np.isfinite(error) else Evidence.RUNS)


def _has_equal_sums(prober: Prober, convention: Convention, call: OperationCall) -> bool:
    returned = prober.call_port(convention, call)
    unscaled = _replace_returns(convention, scale="mass")
    plan = _convert_first_outputs(unscaled, call, returned)["plan"] if returned else np.eye(2)[:1]
    return any(np.ptp(sums) < _MAX_LAST_SIDE_ERROR * sums.mean() for sums in map(plan.sum, (0, 1)))


def infer_transport(prober: Prober, candidate: Convention, dtype: str) -> Inference | None:
    """None if the port returns nothing that could be a transport result."""
    fits = []
    for inference in kernel_inference.infer_from_plan(prober, candidate, dtype):
        call = probe_inputs.build_mild_call(inference.convention, dtype)
        inference.convention, errors = fit_scale(prober, inference.convention, call)
        fits.append((errors, inference, call))
    # The kernel and the cost are scalings too, and a port may return them beside its plan.
    if not (fits := [fit for fit in fits if np.isfinite(sum(fit[0]))]):
        return _infer_without_plan(prober, candidate, dtype)
    errors, inference, call = min(fits, key=lambda fit: sum(fit[0]))
    is_last_side_right = min(errors) < _MAX_LAST_SIDE_ERROR
    if not (is_last_side_right and sum(errors) < MAX_MILD_RESIDUAL):
        inference.causes.clear()
        if is_last_side_right or _has_equal_sums(prober, inference.convention, call):
            inference.evidence = Evidence.NORMALIZED
        else:
            inference.evidence = Evidence.HAS_SHAPE
            has_other_items = not isinstance(inference.convention.returns.outputs, str)
            other = _infer_without_plan(prober, candidate, dtype) if has_other_items else None
            if other and other.is_near:
                return other
    inference.convention = _infer_other_outputs(prober, inference.convention, call)
    return inference
