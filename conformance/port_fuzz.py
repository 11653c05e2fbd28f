"""Checks a port on random cases within its domain, exactly as `check` does on the named ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.cases.case import FLOAT_DTYPES
from sinkspec.conformance.cases.random_cases import draw_case
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.conventions.description import describe_convention
from sinkspec.conformance.errors import CannotRunError, NothingCheckedError
from sinkspec.conformance.ports import PORT_TIMEOUT, Port, PortTester
from sinkspec.conformance.runner import ProgressCallback
from sinkspec.conformance.selection import CaseSelection, require_choice
from sinkspec.conformance.storage.check_results import TestResult
from sinkspec.conformance.storage.checkpoints import save_with_checkpoints
from sinkspec.conformance.storage.fuzz_results import PORT_FUZZ_FORMAT, PortFinding, PortFuzzResults
from sinkspec.spec.result import Status

MAX_PORT_FINDINGS = 10
"""Each failure costs a diagnosis, and perhaps a timeout."""


def _select_dtypes(port: Port, requested: Sequence[str]) -> Sequence[str]:
    for dtype in requested:
        require_choice("dtype", dtype, FLOAT_DTYPES)
    only_dtype = port.convention and port.convention.domain.dtype
    if only_dtype and requested and only_dtype not in requested:
        raise CannotRunError(f"the port accepts only {only_dtype}, not {requested[0]}")
    return [only_dtype] if only_dtype else requested or FLOAT_DTYPES


def _is_reference_at_fault(failure: TestResult, call: OperationCall) -> bool:
    """Whether the port failed only by solving a problem on which the reference did not converge."""
    is_accepted = failure.failed_checks == ["accepted"]
    return is_accepted and bool((Oracle(call).reference.status == Status.NOT_CONVERGED).any())


def fuzz_port(
    port: Port,
    indices: range,
    format_command: Callable[[int], str],
    *,
    seed: int = 0,
    level: str = "core",
    dtypes: Sequence[str] = (),
    device: str = "cpu",
    timeout: float = PORT_TIMEOUT,
    progress: ProgressCallback | None = None,
    output_path: Path | None = None,
) -> PortFuzzResults:
    """Checks values and reverse-mode gradients, and stops after `MAX_PORT_FINDINGS` failures.

    `format_command` returns the command that repeats the problem with a given index.
    """
    require_choice("level", level, ("core", "full"))
    dtypes = _select_dtypes(port, dtypes)
    selection = CaseSelection(
        level, port.op, dtypes=dtypes, derivative_modes=["reverse"], device=device
    )
    tester = PortTester(port, selection, timeout)
    results = PortFuzzResults(
        implementation=port.source,
        op=port.op,
        framework=port.framework,
        convention_description=describe_convention(port.convention) if port.convention else None,
        level=level,
        device=device,
        seed=seed,
    )

    def build_results(is_complete: bool) -> PortFuzzResults:
        return replace(results, complete=is_complete)

    with (
        threadpool_limits(1),
        save_with_checkpoints(output_path, PORT_FUZZ_FORMAT, build_results) as checkpoint,
        tester.host,
    ):
        for finished_count, index in enumerate(indices, 1):
            tester.host.restart_if_expired()
            dtype = dtypes[index % len(dtypes)]
            case = replace(draw_case(port.op, seed, index, level), dtypes=(dtype,))
            tests = list(tester.run_case(case, selection))
            failure = next((test for test in tests if test.outcome.is_failure), None)
            call = failure and tester.get_tested_call(failure)
            if not tests or (failure and call and _is_reference_at_fault(failure, call)):
                results.skipped_count += 1
            elif failure:
                shapes, eps = (call.array_shapes, call.options.get("eps")) if call else ({}, None)
                results.findings.append(
                    PortFinding(index, shapes, eps, failure, format_command(index))
                )
            else:
                results.passed_count += 1
            checkpoint()
            if progress:
                progress(finished_count, len(indices), "")
            if len(results.findings) == MAX_PORT_FINDINGS:
                break
        if not results.passed_count and not results.findings:
            raise NothingCheckedError("nothing was checked: every problem was skipped")
    return build_results(is_complete=True)
