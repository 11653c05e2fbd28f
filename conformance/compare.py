"""Compares two implementations with each other on the same inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sinkspec.backends import registry
from sinkspec.conformance.cases import Case, OperationCall
from sinkspec.conformance.checks.agreement import compare_outputs, compute_relative_difference
from sinkspec.conformance.checks.check import format_checks
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.results import check_execution
from sinkspec.conformance.conventions.domain import find_domain_violation
from sinkspec.conformance.conventions.replacement import build_replacement
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult
from sinkspec.conformance.port_inputs import PortOptions, select_port_cases
from sinkspec.conformance.ports import Port, PortTester, select_cases
from sinkspec.conformance.runner import ProgressCallback, create_backend_tester
from sinkspec.conformance.selection import USER_CASE_LABEL, CaseSelection, select_user_case
from sinkspec.conformance.storage.check_results import DerivativeMode
from sinkspec.conformance.storage.comparison_results import ComparisonResults, ComparisonRow
from sinkspec.conformance.tester import ImplementationTester
from sinkspec.spec.operations import Arrays


class _Side(NamedTuple):
    """One implementation, with the input in the batch shape that it accepts."""

    tester: ImplementationTester
    test_input: TestInput


def compare_implementations(
    implementations: Sequence[Port | str],
    selection: CaseSelection,
    options: PortOptions,
    timeout: float,
    progress: ProgressCallback | None = None,
    user_call: OperationCall | None = None,
) -> ComparisonResults:
    """Computes the relative L1 differences between two ports or named backends, case by case.

    A backend that is compared with a port under a convention runs that port's replacement.
    """
    ports, rows = [each for each in implementations if isinstance(each, Port)], []
    cases = [select_user_case(selection, user_call)] if user_call else []
    for port in ports:  # this also rejects a user's problem outside either domain
        cases = max(cases, select_cases(port, selection, user_call), key=len)
    cases = cases or select_port_cases(selection)
    with_gradients = all(each.grad != "none" for each in (options, *(p.intent for p in ports)))
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        testers = [
            _create_tester(each, ports, selection, timeout, directory) for each in implementations
        ]
        for tester in testers:
            stack.enter_context(tester.host)
        dtypes = list(set.intersection(*(set(tester.capabilities.dtypes) for tester in testers)))
        for finished_count, case in enumerate(cases):
            if progress:
                progress(finished_count, len(cases), case.name)
            for dtype in selection.select_dtypes(case, dtypes):
                if sides := _build_sides(testers, case, dtype, options, selection.level):
                    rows.append(_compare_sides(sides, with_gradients))
        if rows and all(row.error for row in rows):
            for tester in _select_port_testers(testers):
                tester.probes.require_callable()
    if not rows:
        raise CannotRunError(
            "nothing was compared: no selected case suits both sides in this dtype"
        )
    conventions = [each.convention if isinstance(each, Port) else None for each in implementations]
    return ComparisonResults(
        implementations=[tester.name for tester in testers],
        conventions=conventions if any(conventions) else None,
        rows=rows,
    )


def _create_tester(
    implementation: Port | str,
    ports: Sequence[Port],
    selection: CaseSelection,
    timeout: float,
    directory: Path,
) -> ImplementationTester:
    if isinstance(implementation, Port):
        return PortTester(implementation, selection, timeout)
    registry.require_backend(implementation)
    if not (ports and (convention := ports[0].convention)):
        return create_backend_tester(implementation, selection.device, timeout)
    replacement, path = build_replacement(convention, implementation), directory / "replacement.py"
    path.write_text(replacement.source, "utf-8")
    port = Port(f"{path}:solve", convention.op, implementation, convention=replacement.convention)
    return PortTester(port, selection, timeout, name=implementation)


def _select_port_testers(testers: Sequence[ImplementationTester]) -> list[PortTester]:
    return [tester for tester in testers if isinstance(tester, PortTester)]


def _build_sides(
    testers: Sequence[ImplementationTester],
    case: Case,
    dtype: str,
    options: PortOptions,
    level: str,
) -> list[_Side] | None:
    """One problem in both domains, if adapting the case to each in turn gives one."""
    port_testers = _select_port_testers(testers)
    call: OperationCall | None = options.apply_options(case.build_call(dtype), level)
    for tester in port_testers:
        if call and tester.port.convention and case.label != USER_CASE_LABEL:
            call = tester.port.adapt_call(call, level)
    # If either side accepts no batch, both get single problems.
    for tester in sorted(port_testers, key=lambda each: not each.batch_support.batched):
        call = call and tester.adapt_batch(call)
    if call is None:
        return None
    sides = []
    for each in testers:
        own_call: OperationCall | None = call
        if isinstance(each, PortTester):
            convention = each.port.convention
            if convention and find_domain_violation(convention, call, check_batch=False):
                return None
            own_call = each.adapt_batch(each.port.apply_options(call, level))
        sides.append(_Side(each, TestInput(case.name, own_call or call)))
    return sides


def _compare_sides(sides: Sequence[_Side], with_gradients: bool) -> ComparisonRow:
    test_input = sides[0].test_input
    call = test_input.call
    row = ComparisonRow(test_input.case_name, call.dtype)
    values = [s.tester.host.execute_request(ExecutionRequest(s.test_input.call)) for s in sides]
    common_names = [
        name
        for name in call.signature.differentiable_outputs
        if all(name in result.outputs for result in values)
    ]
    if not common_names:
        row.error = _describe_failure(sides, values) or "the two sides return no common output"
        return row
    row.differences.update(compare_outputs(call.op, *map(_squeeze_outputs, values)))
    have_reverse_mode = all(
        DerivativeMode.REVERSE in side.tester.capabilities.derivative_modes for side in sides
    )
    if with_gradients and have_reverse_mode and test_input.has_derivatives:
        gradients = [
            _compute_gradients(side, result, common_names[0])
            for side, result in zip(sides, values, strict=True)
        ]
        row.error = _describe_failure(sides, gradients)
        left, right = map(_squeeze_outputs, gradients)
        for name in call.signature.required_names:
            if name in left and name in right:
                difference = compute_relative_difference(left[name], right[name])
                row.differences[f"gradient in {name}"] = difference
    return row


def _compute_gradients(side: _Side, values: ExecutionResult, output_name: str) -> ExecutionResult:
    request = ExecutionRequest(
        side.test_input.call,
        derivative_mode=DerivativeMode.REVERSE,
        cotangents={output_name: side.test_input.directions.cotangents[output_name]},
        output_dtypes=values.dtypes,
    )
    return side.tester.host.execute_request(request)


def _squeeze_outputs(result: ExecutionResult) -> Arrays:
    """One side may have been given a batch axis of size 1."""
    return {name: output.squeeze() for name, output in result.outputs.items()}


def _describe_failure(sides: Sequence[_Side], results: Sequence[ExecutionResult]) -> str | None:
    for side, result in zip(sides, results, strict=True):
        if not result.outputs:
            return f"{side.tester.name}: {format_checks(check_execution(result)) or 'no output'}"
    return None
