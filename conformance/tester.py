"""Runs cases on one implementation, and decides the outcome of each test."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from sinkspec.conformance.cases import Case
from sinkspec.conformance.checks.agreement import CaseKey
from sinkspec.conformance.checks.check import (
    Check,
    find_worst_entry,
    format_checks,
    get_failed_checks,
)
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.results import check_derivative, check_values
from sinkspec.conformance.execution.protocol import (
    Capabilities,
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
)
from sinkspec.conformance.selection import CaseSelection, Configuration
from sinkspec.conformance.storage.check_results import (
    IMPORT_CASE,
    CheckName,
    DerivativeMode,
    ImplementationSummary,
    MeasuredError,
    Outcome,
    TestResult,
)
from sinkspec.spec import bounds
from sinkspec.spec.operations import Arrays


@lru_cache(maxsize=512)
def _get_shared_input(case: Case, dtype: str) -> TestInput:
    return TestInput(case.name, case.build_call(dtype))


def _record_checks(test: TestResult, checks: Sequence[Check]) -> None:
    failed, measured = get_failed_checks(checks), [check for check in checks if not check.message]
    test.failed_checks = list(dict.fromkeys(check.name for check in failed))
    if {CheckName.CRASHED, CheckName.TIMED_OUT} & set(test.failed_checks):
        test.outcome = Outcome.CRASHED
    else:
        test.outcome = Outcome.FAIL if failed else Outcome.PASS
    test.reason = format_checks(failed)
    test.measured_errors = {each.name: MeasuredError(each.error, each.bound) for each in measured}
    test.error_ratio = max((check.ratio for check in measured), default=None)


class ImplementationTester:
    """Tests a backend. Subclasses adapt it to a port and to a directory of saved outputs."""

    is_strict = True
    """Whether the whole contract applies, rather than only that of a port."""

    def __init__(
        self, name: str, host: ImplementationHost, device: str = "cpu", framework: str | None = None
    ) -> None:
        self.name, self.host, self.device, self.framework = name, host, device, framework or name
        self.core_outputs: dict[str, dict[CaseKey, Arrays]] = defaultdict(dict)
        """The eager outputs of the core cases, by engine, to compare with other implementations."""

    @cached_property
    def capabilities(self) -> Capabilities:
        return self.host.get_capabilities()

    def run_case(self, case: Case, selection: CaseSelection) -> Iterator[TestResult]:
        for configuration in selection.select_configurations(case, self.capabilities):
            test_input = _get_shared_input(case, configuration.dtype)
            yield from self.run_tests(test_input, configuration, keep_outputs=case.core)

    def run_tests(
        self, test_input: TestInput, configuration: Configuration, keep_outputs: bool = False
    ) -> list[TestResult]:
        """Tests the values and then, if they are correct, each other derivative mode."""
        call, engine, mode = test_input.call, configuration.engine, configuration.mode
        request = ExecutionRequest(call, engine, mode)
        value_test = self._create_test(test_input, request)
        values = self._execute_request(request, value_test)
        if not self.is_strict:
            test_input = test_input.match_port_outputs(values.outputs)
        self._record_outcome(test_input, request, values, value_test)
        if keep_outputs and mode == "eager":
            key = CaseKey(call.op, test_input.case_name, call.dtype)
            self.core_outputs[engine][key] = values.outputs
        tests = [value_test]
        for derivative_mode in configuration.derivative_modes:
            if derivative_mode != DerivativeMode.VALUES and test_input.has_derivatives:
                derivative_request = replace(request, derivative_mode=derivative_mode)
                tests.append(
                    self._test_derivative(test_input, derivative_request, value_test, values)
                )
        return tests

    def select_differentiated_outputs(
        self, test_input: TestInput, values: ExecutionResult
    ) -> list[str]:
        return [name for name in test_input.directions.cotangents if name in values.outputs]

    def get_unsupported_reason(
        self, request: ExecutionRequest, result: ExecutionResult
    ) -> str | None:
        return result.error.unsupported_reason if result.error else None

    def find_causes(
        self, test_input: TestInput, request: ExecutionRequest, result: ExecutionResult
    ) -> list[str]:
        """The likely causes of a failure."""
        return []

    def complete_summary(self, summary: ImplementationSummary, tests: Sequence[TestResult]) -> None:
        """Adds to `summary` whatever is known only after every case has run."""

    def describe_import_failure(self, check_name: CheckName, message: str) -> TestResult:
        test = TestResult(
            implementation=self.name,
            case=IMPORT_CASE,
            engine="",
            device=self.device,
            dtype="",
            mode="",
            derivative_mode="",
        )
        _record_checks(test, [Check(check_name, message=message)])
        return test

    def _create_test(self, test_input: TestInput, request: ExecutionRequest) -> TestResult:
        return TestResult(
            implementation=self.name,
            case=test_input.case_name,
            engine=request.engine,
            device=self.device,
            dtype=request.call.dtype,
            mode=request.mode,
            derivative_mode=request.derivative_mode,
        )

    def _test_derivative(
        self,
        test_input: TestInput,
        request: ExecutionRequest,
        value_test: TestResult,
        values: ExecutionResult,
    ) -> TestResult:
        test = self._create_test(test_input, request)
        if request.derivative_mode not in self.capabilities.derivative_modes:
            test.outcome, test.reason = Outcome.UNSUPPORTED, f"{self.framework} has no autodiff"
        elif value_test.outcome is Outcome.UNSUPPORTED:
            test.outcome, test.reason = Outcome.UNSUPPORTED, value_test.reason
        elif value_test.outcome is not Outcome.PASS:
            test.reason = "the values are wrong"
        elif output_names := self.select_differentiated_outputs(test_input, values):
            directions = test_input.directions
            request = replace(
                request,
                cotangents={name: directions.cotangents[name] for name in output_names},
                tangents=directions.tangents,
                output_dtypes=values.dtypes,
            )
            self._record_outcome(test_input, request, self._execute_request(request, test), test)
        else:
            test.reason = "the implementation returned no differentiable output"
        return test

    def _execute_request(self, request: ExecutionRequest, test: TestResult) -> ExecutionResult:
        start_time = time.perf_counter()
        result = self.host.execute_request(request)
        test.seconds = round(time.perf_counter() - start_time, 3)
        return result

    def _record_outcome(
        self,
        test_input: TestInput,
        request: ExecutionRequest,
        result: ExecutionResult,
        test: TestResult,
    ) -> None:
        if reason := self.get_unsupported_reason(request, result):
            test.outcome, test.reason = Outcome.UNSUPPORTED, reason
            return
        _record_checks(test, self._check_result(test_input, request, result))
        if test.outcome.is_failure:
            test.reported_failure = result.reports_failure
            test.causes = self.find_causes(test_input, request, result) if result.outputs else []

    def _check_result(
        self, test_input: TestInput, request: ExecutionRequest, result: ExecutionResult
    ) -> list[Check]:
        derivative_mode, strict = request.derivative_mode, self.is_strict
        if derivative_mode != DerivativeMode.VALUES:
            expected = test_input.get_expected_derivative(derivative_mode, list(request.cotangents))
            return check_derivative(
                result, test_input.directions, derivative_mode, expected, strict
            )
        checks = check_values(result, test_input.oracle, request.mode, strict)
        if strict and request.call.traits.isolated and "plan" in result.outputs:
            checks.append(self._check_batch_independence(request, result))
        return checks

    def _check_batch_independence(
        self, request: ExecutionRequest, result: ExecutionResult
    ) -> Check:
        """The rest of a batch may change a problem's rounding, but not when it stops."""
        plan = result.outputs["plan"][0]
        repeated_request = replace(request, call=request.call.repeat_problem(0))
        repeated = self.host.execute_request(repeated_request).outputs.get("plan")
        change = np.inf if repeated is None else abs(repeated[0] - plan).sum() / plan.sum()
        limit = bounds.get_summation_bound(plan.size, request.call.dtype)
        return find_worst_entry("neighbours", change, limit)
