"""Runs a port's core cases in both revisions.

The timed workloads have one dtype and mostly uniform weights, so alone they would miss many faults.
"""

from typing import NamedTuple

from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.measurement.executor import NotTimedError
from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict, describe_failure
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.worker import MeasurementWorker
from sinkspec.conformance.storage.check_results import CheckResults, Outcome, TestResult

_CHECK_TIMEOUT = 1800.0


class ConformanceComparison(NamedTuple):
    head_verdict: PortVerdict | None
    regression: str | None
    """Why the head no longer meets its convention, if it does not."""


def _check_revision(revision: Revision, tracked: TrackedCode, framework: str) -> CheckResults:
    """The check's own worker inherits the revision's directory and import path."""
    with MeasurementWorker(revision) as worker:
        return worker.run_function(
            tracked.selection.check_port, framework, tracked.device, timeout=_CHECK_TIMEOUT
        )


def _is_new_failure(test: TestResult, base_test: TestResult | None) -> bool:
    """A test that fails in both revisions counts if it now fails a check that it passed."""
    if base_test is None or base_test.outcome is Outcome.PASS:
        return True
    passed_checks = base_test.measured_errors.keys() - base_test.failed_checks
    return bool(passed_checks & set(test.failed_checks))


def compare_conformance(
    base: Revision, head: Revision, tracked: TrackedCode, framework: str
) -> ConformanceComparison:
    try:
        results = _check_revision(head, tracked, framework)
    except NotTimedError as error:
        return ConformanceComparison(None, f"the head cannot be checked: {error}")
    verdict = PortVerdict.from_results(results)
    if verdict.is_conforming or base.directory == head.directory:
        return ConformanceComparison(verdict, None)
    try:
        base_tests = {t.format_label(): t for t in _check_revision(base, tracked, framework).tests}
    except NotTimedError:  # the port is new
        base_tests = {}
    failures = [
        test
        for test in results.tests
        if test.outcome.is_failure and _is_new_failure(test, base_tests.get(test.format_label()))
    ]
    if not failures:
        return ConformanceComparison(verdict, None)
    note = f"{len(failures)} core tests newly fail, such as {describe_failure(failures[0])}"
    causes = [f". Likely cause: {cause}" for cause in verdict.causes[:1]]
    return ConformanceComparison(verdict, "".join([note, *causes]))
