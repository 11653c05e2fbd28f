"""Solves random transport problems. No result may be both wrong and marked as converged."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from sinkspec.backends import registry
from sinkspec.conformance.cases.random_problems import draw_problem
from sinkspec.conformance.checks.check import format_checks, get_failed_checks
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.results import check_execution, check_outputs
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult
from sinkspec.conformance.runner import BACKEND_TIMEOUT, ProgressCallback
from sinkspec.conformance.storage.checkpoints import save_with_checkpoints
from sinkspec.conformance.storage.fuzz_results import (
    FUZZ_FORMAT,
    FuzzFinding,
    FuzzOutcome,
    FuzzResults,
)
from sinkspec.spec.result import Status


class Classification(NamedTuple):
    outcome: FuzzOutcome
    reason: str = ""
    """Why the result is wrong, if it is."""


def classify_result(result: ExecutionResult, oracle: Oracle) -> Classification:
    failed_checks = check_execution(result)
    converged = not failed_checks and result.outputs["converged"]
    if converged:
        failed_checks = get_failed_checks(check_outputs(result.outputs, oracle))
    if failed_checks:
        return Classification(FuzzOutcome.WRONG, format_checks(failed_checks))
    if oracle.reference.converged:
        if (status := int(result.outputs["status"])) > Status.NOT_CONVERGED:
            return Classification(FuzzOutcome.WRONG, f"a feasible problem has status {status}")
        return Classification(FuzzOutcome.CORRECT if converged else FuzzOutcome.NOT_CONVERGED)
    if oracle.reference.status == Status.INFEASIBLE:
        return Classification(FuzzOutcome.INFEASIBLE)
    return Classification(FuzzOutcome.REFERENCE_NOT_CONVERGED)


def fuzz_backend(
    backend: str,
    indices: range,
    *,
    seed: int = 0,
    engines: Sequence[str] = (),
    device: str = "cpu",
    progress: ProgressCallback | None = None,
    output_path: Path | None = None,
) -> FuzzResults:
    """Solves each problem with the default options, on each of `engines` or else on "auto"."""
    registry.require_backend(backend)
    results = FuzzResults(backend=backend, device=device, seed=seed)

    def build_results(is_complete: bool) -> FuzzResults:
        return replace(results, complete=is_complete)

    with (
        threadpool_limits(1),
        save_with_checkpoints(output_path, FUZZ_FORMAT, build_results) as checkpoint,
        ImplementationProcess(backend, device, BACKEND_TIMEOUT) as host,
    ):
        available = ("auto", *host.get_capabilities().engines)
        if unknown := set(engines) - set(available):
            raise CannotRunError(
                f"{backend} has no engine {min(unknown)!r}; choose from {', '.join(available)}"
            )
        for finished_count, index in enumerate(indices, 1):
            host.restart_if_expired()
            call = draw_problem(seed, index)
            oracle = Oracle(call)
            for engine in engines or ["auto"]:
                result = host.execute_request(ExecutionRequest(call, engine))
                outcome, reason = classify_result(result, oracle)
                counts = results.outcome_counts.setdefault(engine, {})
                counts[outcome] = counts.get(outcome, 0) + 1
                if outcome not in (FuzzOutcome.CORRECT, FuzzOutcome.INFEASIBLE):
                    shape, eps = call.arrays["cost"].shape, call.options["eps"]
                    finding = FuzzFinding(index, engine, outcome, reason, shape, call.dtype, eps)
                    results.findings.append(finding)
            checkpoint()
            if progress:
                progress(finished_count, len(indices), "")
    return build_results(is_complete=True)
