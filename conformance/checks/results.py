"""Turns an execution result into checks.

A backend is checked strictly, against the whole contract. A port is checked on the outputs that it
returns, on its side effects, and on whether it reports a problem that has no solution.
"""

from collections.abc import Iterator

import numpy as np

from sinkspec.conformance.checks import transport
from sinkspec.conformance.checks.check import (
    Check,
    check_rule,
    compute_absolute_error,
    find_worst_entry,
)
from sinkspec.conformance.checks.derivatives import Directions
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.execution.protocol import ExecutionResult
from sinkspec.conformance.storage.check_results import CheckName
from sinkspec.spec import rules
from sinkspec.spec.operations import Arrays
from sinkspec.spec.result import ConvergenceWarning, Status
from sinkspec.spec.signatures import TRANSPORT_OUTPUTS

# An eager call raises `ValueError` for these.
_REJECTED_STATUSES = (Status.NEGATIVE_WEIGHT, Status.UNEQUAL_MASS, Status.INVALID_EPS)
_VALIDATION_ERROR_NAMES = (ValueError.__name__, TypeError.__name__)
_DIAGNOSTIC_NAMES = {spec.name for spec in TRANSPORT_OUTPUTS if spec.role == "diagnostic"}


def check_outputs(outputs: Arrays, oracle: Oracle) -> list[Check]:
    """Checks the outputs alone, whichever implementation computed them."""
    if shape_checks := _check_shapes(outputs, oracle.expected):
        return shape_checks
    with np.errstate(all="ignore"):
        if oracle.is_transport:
            return [
                *transport.check_solution(outputs, oracle),
                *transport.check_convergence_flag(outputs, oracle),
            ]
        name = oracle.call.primary_output_name
        actual, expected = outputs[name], oracle.expected[name]
        is_valid = np.isfinite(actual) | ~np.isfinite(expected)
        return [
            *check_rule("not finite", is_valid, f"the {name} has NaN or inf"),
            find_worst_entry(name, compute_absolute_error(actual, expected), oracle.entry_bounds),
        ]


def has_wrong_outputs(outputs: Arrays, oracle: Oracle) -> bool:
    return any(check.is_failed for check in check_outputs(outputs, oracle))


def check_values(result: ExecutionResult, oracle: Oracle, mode: str, strict: bool) -> list[Check]:
    checks = _check_violations(result)
    if checks and not result.outputs and not result.error:
        return checks
    rejection_reason = oracle.validation_error or _find_rejected_status(oracle)
    if oracle.validation_error or (rejection_reason and strict and mode == "eager"):
        # A compiler wraps the exception in one of its own type.
        is_rejected = result.error is not None and (
            mode != "eager" or result.error.type_name in _VALIDATION_ERROR_NAMES
        )
        message = f"no ValueError was raised, although {rejection_reason}"
        return checks + check_rule("accepted", is_rejected, message)
    if result.error:
        is_permitted = oracle.has_unsolvable_problem and not strict
        return checks if is_permitted else checks + _check_exception(result)
    checks += check_outputs(result.outputs, oracle)
    if has_wrong_shape(checks):
        return checks
    if strict:
        with np.errstate(all="ignore"):
            checks += _check_backend_contract(result, oracle, mode)
    elif oracle.has_unsolvable_problem:
        has_nan = any(np.isnan(output).any() for output in result.outputs.values())
        message = "a problem has no solution, but the implementation does not report a failure"
        checks += check_rule("accepted", result.reports_failure or has_nan, message)
    return checks


def check_derivative(
    result: ExecutionResult,
    directions: Directions,
    derivative_mode: str,
    expected: Arrays,
    strict: bool = False,
) -> list[Check]:
    if checks := check_execution(result) or _check_shapes(result.outputs, expected):
        return checks
    if strict:
        checks += _check_warnings(result, directions.oracle, is_warning_required=False)
    with np.errstate(all="ignore"):
        return [
            *checks,
            *directions.check_accuracy(derivative_mode, result.outputs, expected, strict),
        ]


def check_execution(result: ExecutionResult) -> list[Check]:
    """The failures that need no reference, for a call that should have succeeded."""
    return _check_violations(result) + _check_exception(result)


def has_wrong_shape(checks: list[Check]) -> bool:
    return any(check.name == CheckName.WRONG_SHAPE for check in checks)


def _check_violations(result: ExecutionResult) -> list[Check]:
    return [Check(name, message=message) for name, message in result.violations.items()]


def _check_exception(result: ExecutionResult) -> list[Check]:
    if result.error is None:
        return []
    text = " ".join(result.error.message.split())
    # A compiler puts the cause after a long traceback.
    text = text if len(text) <= 400 else f"{text[:150]} … {text[-250:]}"
    return [Check("raised", message=f"the implementation raised {result.error.type_name}: {text}")]


def _check_shapes(outputs: Arrays, expected: Arrays) -> list[Check]:
    if set(outputs) <= _DIAGNOSTIC_NAMES:
        messages = [f"the implementation returned no {next(iter(expected))}"]
    else:
        messages = [
            f"{name} has shape {array.shape}, not {expected[name].shape}"
            for name, array in outputs.items()
            # One `converged` flag may describe a whole batch.
            if array.shape != expected[name].shape and (name != "converged" or array.shape)
        ]
    return [Check(CheckName.WRONG_SHAPE, message=message) for message in messages]


def _find_rejected_status(oracle: Oracle) -> str | None:
    if oracle.is_transport:
        for status in _REJECTED_STATUSES:
            if (oracle.reference.status == status).any():
                return f"the input has status {status.name}"
    return None


def _check_backend_contract(result: ExecutionResult, oracle: Oracle, mode: str) -> Iterator[Check]:
    if missing := set(oracle.expected) - set(result.outputs):
        yield Check(CheckName.WRONG_TYPE, message=f"the result lacks {', '.join(sorted(missing))}")
        return
    working_dtype = rules.get_working_dtype({"dtype": oracle.call.dtype})
    dtype_kinds = {spec.name: spec.dtype_kind for spec in oracle.call.signature.outputs}
    for name, dtype in result.dtypes.items():
        expected = working_dtype if dtype_kinds[name] == "float" else dtype_kinds[name]
        yield from check_rule(
            "wrong dtype", dtype == expected, f"{name} is {dtype}, not {expected}"
        )
    if result.misplaced_outputs:
        names = ", ".join(result.misplaced_outputs)
        message = f"the array type or device of {names} is not that of the inputs"
        yield Check(CheckName.WRONG_TYPE, message=message)
    yield from _check_warnings(result, oracle, is_warning_required=mode == "eager")
    if oracle.is_transport:
        yield from transport.check_backend_contract(result.outputs, oracle)


def _check_warnings(
    result: ExecutionResult, oracle: Oracle, is_warning_required: bool
) -> list[Check]:
    """A backend emits one `ConvergenceWarning` if a problem is unsolvable, and no other warning."""
    expected_count, actual_count = int(oracle.has_unsolvable_problem), len(result.warnings)
    for category, text in result.warnings:
        if not expected_count or category != ConvergenceWarning.__name__:
            return [Check("warned", message=f"the backend emitted {category}: {text[:200]}")]
    return check_rule(
        "warnings",
        actual_count == expected_count or not is_warning_required,
        f"the backend emitted {actual_count} warnings, not {expected_count}",
    )
