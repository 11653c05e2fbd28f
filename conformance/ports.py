"""Tests a user's function on the cases that its parameters can express."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from sinkspec.backends import registry
from sinkspec.conformance.cases import Case, OperationCall
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.conventions import batches, domain
from sinkspec.conformance.conventions.description import describe_convention
from sinkspec.conformance.diagnosis import diagnose_failure
from sinkspec.conformance.diagnosis.shrinking import shrink_call
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution import port_loading
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.execution.port_function import BatchSupport, get_declared_batch_support
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult
from sinkspec.conformance.port_inputs import (
    PortOptions,
    adapt_batch,
    adapt_call,
    apply_convention,
    select_port_cases,
)
from sinkspec.conformance.port_probes import PortProbes
from sinkspec.conformance.runner import CheckRun, ProgressCallback
from sinkspec.conformance.selection import (
    USER_CASE_LABEL,
    CaseSelection,
    Configuration,
    select_user_case,
)
from sinkspec.conformance.storage.check_results import (
    CHECK_FORMAT,
    OPTIONAL_DERIVATIVE_MODES,
    CheckName,
    CheckResults,
    DerivativeMode,
    ImplementationSummary,
    TestResult,
)
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.convention_file import format_convention
from sinkspec.conformance.storage.files import StorageError, write_text
from sinkspec.conformance.storage.formats import JsonObject
from sinkspec.conformance.storage.known_failures import KnownFailures
from sinkspec.conformance.tester import ImplementationTester
from sinkspec.conformance.vectors import read_vectors, save_failing_input

PORT_TIMEOUT = 30.0
_SAVED_CONVENTION_NAME = "convention.toml"
# Of a user's batch, for a port that accepts one problem at a time.
_MAX_SEPARATE_PROBLEMS = 16
_MAX_SHRINK_ATTEMPTS = 60
# Repeating a timeout costs the whole timeout, and repeating the others costs a restart.
_REDUCED_SHRINK_ATTEMPTS = {
    CheckName.TIMED_OUT: 0,
    CheckName.CRASHED: 4,
    CheckName.CHANGED_GLOBAL_STATE: 4,
}


@dataclass(frozen=True)
class Port:
    """A user's implementation of the operation `op`, on the arrays of `framework`."""

    source: str
    """`FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    op: str
    framework: str
    intent: PortOptions = field(default_factory=PortOptions)
    """Its options override the convention's. After construction, the two agree."""
    convention: Convention | None = None

    def __post_init__(self) -> None:
        port_loading.parse_source(self.source)
        registry.require_backend(self.framework)
        self.intent.validate_for(self.op)
        if self.convention is None:
            return
        if self.convention.op != self.op:
            raise CannotRunError(f"the convention is for {self.convention.op}, not for {self.op}")
        convention = self.intent.override_convention(self.convention)
        object.__setattr__(self, "convention", convention)
        object.__setattr__(self, "intent", PortOptions.from_convention(convention))

    def apply_options(self, call: OperationCall, level: str = "core") -> OperationCall:
        """The same problem, with the options and traits from which its oracle follows the port."""
        if self.convention:
            return apply_convention(self.convention, call, level)
        return self.intent.apply_options(call, level)

    def adapt_call(self, call: OperationCall, level: str = "core") -> OperationCall | None:
        """`apply_options` on a similar problem within the convention's domain, if there is one."""
        if self.convention:
            return adapt_call(self.convention, call, level)
        return self.apply_options(call, level)


def select_cases(
    port: Port, selection: CaseSelection, user_call: OperationCall | None = None
) -> list[Case]:
    """The selected cases or, if it is given, only the user's own problem."""
    if user_call is None:
        return select_port_cases(selection, port.convention)
    convention = port.convention
    if convention and (violation := domain.find_domain_violation(convention, user_call, False)):
        raise CannotRunError(f"the problem is outside the convention's domain: {violation}")
    return [select_user_case(selection, user_call)]


def check_port(
    port: Port,
    selection: CaseSelection | None = None,
    *,
    timeout: float = PORT_TIMEOUT,
    known_failures: KnownFailures | None = None,
    replay: Path | None = None,
    save_to: Path | None = None,
    progress: ProgressCallback | None = None,
    output: Path | None = None,
) -> JsonObject:
    """`run_port_check`, with its results in the JSON form that docs/checking-a-port.md gives."""
    results = run_port_check(
        port,
        selection,
        timeout=timeout,
        known_failures=known_failures,
        replay_directory=replay,
        failure_directory=save_to,
        progress=progress,
        output_path=output,
    )
    return CHECK_FORMAT.encode_record(results)


def run_port_check(
    port: Port,
    selection: CaseSelection | None = None,
    *,
    timeout: float = PORT_TIMEOUT,
    known_failures: KnownFailures | None = None,
    user_call: OperationCall | None = None,
    replay_directory: Path | None = None,
    failure_directory: Path | None = None,
    progress: ProgressCallback | None = None,
    output_path: Path | None = None,
) -> CheckResults:
    """Tests a port on the selection (by default the core cases), `user_call` or saved inputs.

    The smallest failing input is saved in a subdirectory of `failure_directory`, if that is given.
    """
    selection = replace(selection or CaseSelection("core"), op=port.op)
    if replay_directory:
        cases = [case for case in read_vectors(replay_directory) if case.op == port.op]
        if not cases:
            raise CannotRunError(f"{replay_directory} contains no case of {port.op}")
    else:
        cases = select_cases(port, selection, user_call)
    tester = PortTester(port, selection, timeout, failure_directory)
    run = CheckRun([tester], selection, cases, known_failures)
    return run.collect_results(progress, output_path)


class PortTester(ImplementationTester):
    is_strict = False
    host: ImplementationProcess

    def __init__(
        self,
        port: Port,
        selection: CaseSelection,
        timeout: float,
        failure_directory: Path | None = None,
        name: str | None = None,
        must_be_callable: bool = True,
        host: ImplementationProcess | None = None,
    ) -> None:
        """With `must_be_callable`, a port that raises on every input raises `CannotRunError`."""
        device = selection.device
        host = host or ImplementationProcess(port.framework, device, timeout, port.source)
        host.convention = port.convention
        super().__init__(name or port.source, host, device, port.framework)
        self.port, self._selection, self._timeout = port, selection, timeout
        self._failure_directory = failure_directory
        self.probes = PortProbes(host, port.source, port.op, port.framework, selection.dtypes)
        self._must_probe_on_error = must_be_callable
        self._has_flattened_batches = self._is_import_checked = False
        self._calls: dict[tuple[str, str], OperationCall] = {}
        """What the port was given, by case name and dtype."""

    @cached_property
    def batch_support(self) -> BatchSupport:
        convention = self.port.convention
        return get_declared_batch_support(convention) if convention else self.probes.batch_support

    def adapt_batch(self, call: OperationCall) -> OperationCall | None:
        if self.port.convention:
            return domain.adapt_batch_shape(self.port.convention, call)
        return adapt_batch(call, self.batch_support)

    def run_case(self, case: Case, selection: CaseSelection) -> Iterator[TestResult]:
        if not self._is_import_checked:
            self._is_import_checked = True
            if message := self.capabilities.import_side_effect:
                yield self.describe_import_failure(CheckName.CHANGED_GLOBAL_STATE, message)
        derivative_modes = self._select_derivative_modes(selection)
        # The level selects a port's cases and derivative modes, but not its dtypes.
        unthinned = replace(selection, level="full", modes=selection.modes or ("eager",))
        for configuration in unthinned.select_configurations(case, self.capabilities):
            tests: list[TestResult] = []
            configuration = configuration._replace(derivative_modes=derivative_modes)
            for call in self._build_calls(case, configuration.dtype, selection.level):
                tests = self._test_call(case, call, configuration)
                if any(test.outcome.is_failure for test in tests):
                    break
            yield from tests

    def get_tested_call(self, test: TestResult) -> OperationCall | None:
        """The latest input of the test's case and dtype. A failed import has none."""
        return self._calls.get((test.case, test.dtype))

    def _build_calls(self, case: Case, dtype: str, level: str) -> list[OperationCall]:
        """One call or none, except for a user's batch that the port accepts only in parts."""
        calls: list[OperationCall | None]
        if case.label != USER_CASE_LABEL:
            calls = [self.port.adapt_call(case.build_call(dtype), level)]
        else:
            calls = [whole := self.port.apply_options(case.build_call(dtype), level)]
            if not self.batch_support.batched and math.prod(batches.get_batch_shape(whole)) > 1:
                calls = [*batches.split_batch(whole, _MAX_SEPARATE_PROBLEMS)]
        return [adapted for call in calls if call and (adapted := self.adapt_batch(call))]

    def _test_call(
        self, case: Case, call: OperationCall, configuration: Configuration
    ) -> list[TestResult]:
        self._calls[case.name, call.dtype] = call
        tests = self.run_tests(TestInput(case.name, call), configuration, keep_outputs=case.core)
        if self._must_probe_on_error and "raised" in tests[0].failed_checks:
            self.probes.require_callable()
        self._must_probe_on_error = False
        if self._is_unclaimed_shape(case, call, tests[0]):
            flattened = batches.flatten_batch(call)
            retried = self.run_tests(TestInput(case.name, flattened), configuration)
            if not retried[0].outcome.is_failure:
                self._has_flattened_batches, self._calls[case.name, call.dtype] = True, flattened
                return retried
        return tests

    def _is_unclaimed_shape(self, case: Case, call: OperationCall, value_test: TestResult) -> bool:
        """Whether a loss failed on several batch axes, which only a convention can claim.

        Triplet losses are written for `(B, D)`, so their values on other shapes are accidental.
        """
        is_loss = "reduction" in call.signature.options
        if self.port.convention or not is_loss or case.label == USER_CASE_LABEL:
            return False
        unclaimed = (
            {"raised", "loss", CheckName.WRONG_SHAPE} if call.op == "triplet_loss" else {"raised"}
        )
        failed = set(value_test.failed_checks)
        return len(batches.get_batch_shape(call)) > 1 and bool(failed) and failed <= unclaimed

    def _select_derivative_modes(self, selection: CaseSelection) -> list[str]:
        defaults = list(DerivativeMode) if selection.level == "full" else [DerivativeMode.REVERSE]
        available = () if self.port.intent.grad == "none" else self.capabilities.derivative_modes
        requested = selection.derivative_modes or defaults
        return [DerivativeMode.VALUES, *(each for each in requested if each in available)]

    def select_differentiated_outputs(
        self, test_input: TestInput, values: ExecutionResult
    ) -> list[str]:
        names = super().select_differentiated_outputs(test_input, values)
        if self.port.intent.grad == "objective":
            return [name for name in names if name == "objective"]
        return names

    def get_unsupported_reason(
        self, request: ExecutionRequest, result: ExecutionResult
    ) -> str | None:
        if result.error and request.derivative_mode in OPTIONAL_DERIVATIVE_MODES:
            return f"the port raised {result.error.type_name}"
        return None

    def find_causes(
        self, test_input: TestInput, request: ExecutionRequest, result: ExecutionResult
    ) -> list[str]:
        return diagnose_failure(test_input, request, result, self.host)

    def complete_summary(self, summary: ImplementationSummary, tests: Sequence[TestResult]) -> None:
        if convention := self.port.convention:
            summary.convention = convention
            summary.convention_description = describe_convention(convention)
        summary.accepts_batches = self.batch_support.batched
        summary.derivatives_checked = any(t.derivative_mode != DerivativeMode.VALUES for t in tests)
        failures = [
            test
            for test in tests
            if test.outcome.is_failure
            and CheckName.UNEXPECTED_PASS not in test.failed_checks
            and self.get_tested_call(test)
        ]
        summary.notes = list(self._iterate_notes(bool(failures))) or None
        if not failures or self._failure_directory is None:
            return
        failure = min(
            failures, key=lambda t: (not t.causes, self._calls[t.case, t.dtype].element_count)
        )
        call = self._shrink_failure(failure)
        try:
            directory = save_failing_input(self._failure_directory, failure.case, call)
            if convention:
                write_text(directory / _SAVED_CONVENTION_NAME, format_convention(convention))
        except StorageError as error:
            summary.save_error = str(error)
            return
        summary.smallest_failure_shapes = call.array_shapes
        summary.replay_command = self._format_replay_command(directory, failure)

    def _iterate_notes(self, has_failures: bool) -> Iterator[str]:
        if self._has_flattened_batches:
            yield "The loss is written for one batch axis, so it was checked only with one."
        if has_failures and not self.port.convention:
            if self.probes.is_square_only:
                yield "The port seems to accept only square problems."
            command = self.probes.format_identify_command()
            yield f"If the port follows another convention, this command finds it: {command}"

    def _is_in_domain(self, call: OperationCall) -> bool:
        convention = self.port.convention
        try:
            return not (convention and domain.find_domain_violation(convention, call))
        except ValueError:  # the shapes of the arrays no longer agree
            return False

    def _shrink_failure(self, failure: TestResult) -> OperationCall:
        derivative_modes = list(dict.fromkeys([DerivativeMode.VALUES, failure.derivative_mode]))
        configuration = Configuration(failure.dtype, failure.engine, failure.mode, derivative_modes)

        def reproduces_failure(call: OperationCall) -> bool:
            if not self._is_in_domain(call):
                return False
            if self.port.convention:  # a limit on the sweeps applies problem by problem
                call = self.port.apply_options(call, self._selection.level)
            test = self.run_tests(TestInput(failure.case, call), configuration)[-1]
            is_same_check = test.failed_checks[:1] == failure.failed_checks[:1]
            return is_same_check and test.causes == failure.causes

        limits = [n for k, n in _REDUCED_SHRINK_ATTEMPTS.items() if k in failure.failed_checks]
        max_attempts = min(limits, default=_MAX_SHRINK_ATTEMPTS)
        call = self._calls[failure.case, failure.dtype]
        return shrink_call(call, reproduces_failure, max_attempts)

    def _format_replay_command(self, directory: Path, failure: TestResult) -> str:
        port, level = self.port, self._selection.level
        declared: dict[str, object] = {"convention": directory / _SAVED_CONVENTION_NAME}
        if not port.convention:
            options = port.intent
            grad = options.grad != "exact" and options.grad
            declared = {"tol": options.tol, "sweeps": options.sweeps, "grad": grad}
        flags = {
            "impl": port.source,
            "op": port.op,
            "framework": port.framework,
            **declared,
            "level": level != "core" and level,
            "device": self.device != "cpu" and self.device,
            "mode": failure.mode != "eager" and failure.mode,
            "aspect": failure.derivative_mode in OPTIONAL_DERIVATIVE_MODES
            and failure.derivative_mode,
            "timeout": self._timeout != PORT_TIMEOUT and self._timeout,
            "replay": directory,
        }
        arguments = [str(x) for flag, value in flags.items() if value for x in (f"--{flag}", value)]
        return shlex.join(["sinkspec", "check", *arguments])
