"""Infers where a port stops and which gradient it has, and finds an added constant."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from sinkspec.conformance.cases import Case, OperationCall
from sinkspec.conformance.cases.case import FLOAT_DTYPES
from sinkspec.conformance.checks.check import get_failed_checks
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.results import check_derivative, check_outputs
from sinkspec.conformance.checks.transport import MATRIX_AXES, compute_optimality_error
from sinkspec.conformance.conventions.batches import get_batch_shape
from sinkspec.conformance.diagnosis.added_constant import fit_added_constant
from sinkspec.conformance.diagnosis.hypotheses import round_significant
from sinkspec.conformance.execution.protocol import ExecutionRequest
from sinkspec.conformance.identification import probe_inputs
from sinkspec.conformance.identification.domain_inference import (
    build_ordinary_call,
    has_expected_shapes,
)
from sinkspec.conformance.identification.prober import Inference, Prober
from sinkspec.conformance.port_inputs import adapt_call, apply_convention
from sinkspec.conformance.port_probes import format_error
from sinkspec.conformance.storage.check_results import CheckName, DerivativeMode
from sinkspec.conformance.storage.convention import Convention, Deviations
from sinkspec.spec import rules, transport
from sinkspec.spec.operations import Arrays
from sinkspec.spec.variants import AddedConstant

MAX_INFERRED_TOL = 1e-2
"""A port that leaves a larger residual stops early, unless its user declares otherwise."""
_TOL_VALUES = [
    None,
    *(float(f"{d}e{e}") for e in range(-9, -2) for d in (1, 2, 5)),
    MAX_INFERRED_TOL,
]


def find_added_constant(prober: Prober, inference: Inference) -> AddedConstant | None:
    convention = inference.convention
    undeclared = replace(convention, deviations=replace(convention.deviations, added_constant=None))
    observations = []
    # Uniform weights of these sizes are exact in float32, whose rounding resembles a constant.
    for shape in ((4, 4), (16, 16) if convention.domain.square else (8, 16)):
        call = probe_inputs.build_mild_call(undeclared, inference.dtype, shape)
        if (plan := prober.execute_call(undeclared, call).outputs.get("plan")) is not None:
            observations.append((call, plan))
    if (constant := fit_added_constant(observations)) is None:
        return None
    # People write round constants. Logarithms that were rounded to float32 fit arbitrary ones.
    usual_values = round_significant(constant.value, 1), rules.MACHINE_EPSILON["float32"]
    return constant if np.isclose(constant.value, usual_values, 0.005, 0).any() else None


def _replace_tol(convention: Convention, tol: float | None) -> Convention:
    return replace(convention, iteration=replace(convention.iteration, tol=tol))


def _is_only_unconverged(convention: Convention, call: OperationCall, outputs: Arrays) -> bool:
    """Whether stopping early can explain the error. A `tol` must not hide any other fault."""
    oracle, plan = (
        Oracle(apply_convention(_replace_tol(convention, None), call)),
        outputs.get("plan"),
    )
    if plan is None:
        return True
    problem, bound = oracle.problem, oracle.transport_bounds
    mass_error = abs(plan.sum(MATRIX_AXES) / problem.total_mass - 1)
    allowed_mass_error = np.maximum(bound.residual, transport.compute_residual(plan, problem) / 10)
    keeps_mass = convention.deviations.added_constant or (mass_error <= allowed_mass_error).all()
    return bool(keeps_mass and (compute_optimality_error(plan, oracle) <= bound.optimality).all())


def _is_within_tol(
    convention: Convention, call: OperationCall, outputs: Arrays, tol: float | None
) -> bool:
    oracle = Oracle(apply_convention(_replace_tol(convention, tol), call))
    return not get_failed_checks(check_outputs(outputs, oracle.match_port_outputs(outputs)))


def _iterate_calls(
    convention: Convention, cases: Sequence[Case]
) -> Iterator[tuple[str, OperationCall]]:
    for case, dtype in product(cases, FLOAT_DTYPES):
        if dtype in case.dtypes and (call := adapt_call(convention, case.build_call(dtype))):
            # A stop that depends on the rest of the batch is a fault, so it must not count.
            is_mixed = case.traits.isolated and get_batch_shape(call)
            yield f"{case.name} {dtype}", call.repeat_problem(0) if is_mixed else call


def fit_tol(prober: Prober, inference: Inference, cases: Sequence[Case]) -> None:
    """Gives `inference` the next `tol` above the smallest that the port meets on these cases."""
    convention, index = inference.convention, 0
    for label, call in _iterate_calls(convention, cases):
        result = prober.execute_call(convention, call)
        if reason := result.violations.get(CheckName.TIMED_OUT):
            inference.causes.append(f"{label}: {reason}; if the port is only slow, raise --timeout")
            break
        outputs = {"plan": result.outputs["plan"]} if "plan" in result.outputs else result.outputs
        is_within = partial(_is_within_tol, convention, call, outputs)
        is_finite = all(np.isfinite(output).all() for output in outputs.values())
        if not (is_finite and has_expected_shapes(result, call)) or is_within(_TOL_VALUES[index]):
            continue
        if not _is_only_unconverged(convention, call, outputs):
            # Searching for the iterate with an assumed constant is slow at the default `tol`.
            plain = Deviations(overwrites_inputs=convention.deviations.overwrites_inputs)
            inference.convention = replace(convention, deviations=plain)
            return
        index = bisect_left(_TOL_VALUES, True, min(index + 1, len(_TOL_VALUES)), key=is_within)
        if index == len(_TOL_VALUES):
            inference.notes.append(
                f"On {label}, it is less accurate than a residual of {MAX_INFERRED_TOL:g} allows. "
                "If it is meant to stop that early, declare a larger iteration.tol."
            )
            break
    tol = _TOL_VALUES[index and min(index + 1, len(_TOL_VALUES) - 1)]
    inference.convention = _replace_tol(convention, tol)


def infer_gradient(prober: Prober, inference: Inference) -> None:
    """Updates `inference`. A gradient that matches no mode counts as "exact", and so fails."""
    convention = inference.convention
    if DerivativeMode.REVERSE not in prober.host.get_capabilities().derivative_modes:
        return
    for grad in ("exact", "fixed_plan", "objective")[
        : 3 if convention.signature.is_transport else 1
    ]:
        trial = replace(convention, grad=grad)
        test_input = TestInput(
            "probe", build_ordinary_call(trial, convention.domain.dtype or "float32")
        )
        values, directions = prober.execute_call(trial, test_input.call), test_input.directions
        names = [k for k in directions.cotangents if k in values.outputs and grad != "objective"]
        if not (names := names or [k for k in values.outputs if k == grad]):
            return
        request = ExecutionRequest(
            test_input.call,
            derivative_mode=DerivativeMode.REVERSE,
            cotangents={name: directions.cotangents[name] for name in names},
            output_dtypes=values.dtypes,
        )
        result = prober.execute_request(trial, request)
        if result.error:
            inference.notes.append(f"Its backward pass raises {format_error(result.error)}")
        gradients = [result.outputs.get(name) for name in convention.signature.required_names]
        if not any(each is not None and each.any() for each in gradients):
            inference.convention = replace(convention, grad="none")
            return
        expected = test_input.get_expected_derivative(DerivativeMode.REVERSE, names)
        if not get_failed_checks(
            check_derivative(result, directions, DerivativeMode.REVERSE, expected)
        ):
            inference.convention = trial
            return
