"""Tests implementations concurrently on a selection of cases, and collects the results."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from sinkspec.backends import registry
from sinkspec.conformance.cases import Case, OperationCall
from sinkspec.conformance.checks.agreement import find_largest_differences
from sinkspec.conformance.errors import CannotRunError, NothingCheckedError, StartError
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.selection import CaseSelection, select_user_case
from sinkspec.conformance.storage.check_results import (
    CHECK_FORMAT,
    CheckName,
    CheckResults,
    ConformanceStatus,
    ImplementationSummary,
    Outcome,
    TestResult,
)
from sinkspec.conformance.storage.checkpoints import save_with_checkpoints
from sinkspec.conformance.storage.formats import JsonObject
from sinkspec.conformance.storage.known_failures import KnownFailures
from sinkspec.conformance.tester import ImplementationTester

BACKEND_TIMEOUT = 300.0
_MAX_THREAD_COUNT = 4

ProgressCallback = Callable[[int, int, str], None]
"""Receives the finished count, the total count and a label of the latest item."""


def check_backends(
    names: Sequence[str] = (),
    selection: CaseSelection | None = None,
    *,
    timeout: float = BACKEND_TIMEOUT,
    known_failures: KnownFailures | None = None,
    progress: ProgressCallback | None = None,
    output: Path | None = None,
) -> JsonObject:
    """`run_backend_check`, with its results in the JSON form that docs/checking-a-port.md gives."""
    results = run_backend_check(
        names,
        selection,
        timeout=timeout,
        known_failures=known_failures,
        progress=progress,
        output_path=output,
    )
    return CHECK_FORMAT.encode_record(results)


def run_backend_check(
    names: Sequence[str] = (),
    selection: CaseSelection | None = None,
    *,
    timeout: float = BACKEND_TIMEOUT,
    known_failures: KnownFailures | None = None,
    progress: ProgressCallback | None = None,
    output_path: Path | None = None,
    user_call: OperationCall | None = None,
) -> CheckResults:
    """Tests the named backends, or else all installed ones, by default at the quick level."""
    selection = selection or CaseSelection()
    for name in names:
        registry.require_backend(name)
    requested = list(dict.fromkeys(names or registry.list_backend_names()))
    testers = [
        create_backend_tester(name, selection.device, timeout)
        for name in requested
        if registry.is_installed(name)
    ]
    cases = select_cases(selection, user_call)
    run = CheckRun(testers, selection, cases, known_failures, optional=not names)
    for name in requested:
        if not registry.is_installed(name):
            run.add_uninstalled(name, name, registry.get_install_command(name))
    return run.collect_results(progress, output_path)


def select_cases(selection: CaseSelection, user_call: OperationCall | None) -> list[Case]:
    return [select_user_case(selection, user_call)] if user_call else selection.select_cases()


def create_backend_tester(name: str, device: str, timeout: float) -> ImplementationTester:
    return ImplementationTester(name, ImplementationProcess(name, device, timeout), device)


def _get_status(outcome_counts: Mapping[Outcome, int], is_complete: bool) -> ConformanceStatus:
    if any(outcome.is_failure for outcome in outcome_counts):
        return ConformanceStatus.DOES_NOT_CONFORM
    if all(outcome.is_skipped for outcome in outcome_counts):
        return ConformanceStatus.NOT_RUN
    return ConformanceStatus.CONFORMS if is_complete else ConformanceStatus.UNFINISHED


def _group_by_program(cases: Sequence[Case]) -> list[list[Case]]:
    """Groups the cases for which a framework compiles one program."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        shapes = case.build_call(case.dtypes[0]).array_shapes
        groups.setdefault(repr((case.op, case.options, shapes)), []).append(case)
    return list(groups.values())


class FirstRunGate:
    """Lets one backend finish a case before the others start it.

    Backends run the cases in one order, so the first compiles each kernel into the disk cache and
    computes each reference, and the others do not repeat that work at the same time.
    """

    def __init__(self) -> None:
        self._first_run_events: dict[str, threading.Event] = {}

    @contextmanager
    def enter_case(self, name: str) -> Iterator[None]:
        event = threading.Event()
        if (first_event := self._first_run_events.setdefault(name, event)) is not event:
            first_event.wait()
        try:
            yield
        finally:
            event.set()


class CheckRun:
    """One run of some testers, each in its own thread, over the same cases."""

    def __init__(
        self,
        testers: Sequence[ImplementationTester],
        selection: CaseSelection,
        cases: Sequence[Case],
        known_failures: KnownFailures | None = None,
        optional: bool = False,
    ) -> None:
        """With `optional`, an implementation that cannot run here is skipped, and is no error."""
        self._testers, self._selection, self._cases = testers, selection, cases
        self._known_failures, self._optional = known_failures or KnownFailures(), optional
        self._summaries = {
            tester.name: ImplementationSummary(name=tester.name, framework=tester.framework)
            for tester in testers
        }
        self._tests: dict[str, list[TestResult]] = {tester.name: [] for tester in testers}
        self._finished_labels: list[str] = []
        self._case_groups = _group_by_program(cases)
        self._header = CheckResults(level=selection.level, device=selection.device)
        # Ports share no kernels, and one that times out must not delay the others.
        self._gate = FirstRunGate() if all(tester.is_strict for tester in testers) else None

    def add_uninstalled(self, name: str, framework: str, install_command: str) -> None:
        self._summaries[name] = ImplementationSummary(
            name=name, framework=framework, skip_reason=f"not installed; run: {install_command}"
        )

    def collect_results(
        self, progress: ProgressCallback | None, output_path: Path | None
    ) -> CheckResults:
        with save_with_checkpoints(output_path, CHECK_FORMAT, self._build_results) as checkpoint:
            self._run_testers(progress, checkpoint)
            results = self._build_results(is_complete=True)
            if all(each.status is ConformanceStatus.NOT_RUN for each in results.implementations):
                raise NothingCheckedError(f"nothing was checked: {self._explain_empty_run()}")
        return results

    def _explain_empty_run(self) -> str:
        reasons = [tests[0].reason for tests in self._tests.values() if tests]
        reasons += [each.skip_reason for each in self._summaries.values() if each.skip_reason]
        return "; ".join(reasons) or "no selected case runs with this dtype, engine and mode"

    def _run_testers(
        self, progress: ProgressCallback | None, checkpoint: Callable[[], None]
    ) -> None:
        total_count, labels = len(self._cases) * len(self._testers), self._finished_labels
        # While one backend waits at the gate, another can use its core.
        thread_count = _MAX_THREAD_COUNT
        if not self._gate:
            thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT)
        with threadpool_limits(1), ThreadPoolExecutor(thread_count) as pool:
            try:
                # NumPy is first: it starts soonest, and compiles kernels while the others import.
                pending = {pool.submit(self._run_tester, tester) for tester in self._testers}
                while pending:
                    finished, pending = wait(pending, 0.1, FIRST_EXCEPTION)
                    for future in finished:
                        future.result()
                    if progress:
                        progress(len(labels), total_count, labels[-1] if labels else "")
                    checkpoint()
            finally:
                for tester in self._testers:
                    tester.host.close()

    def _run_tester(self, tester: ImplementationTester) -> None:
        summary, tests = self._summaries[tester.name], self._tests[tester.name]
        try:
            capabilities = tester.capabilities
        except CannotRunError as error:
            if isinstance(error, StartError) and tester.is_strict:
                tests.append(tester.describe_import_failure(CheckName.CRASHED, str(error)))
            elif self._optional:
                summary.skip_reason = str(error)
            else:
                raise
            self._finished_labels += [tester.name] * len(self._cases)
            return
        summary.versions, summary.device_name = capabilities.versions, capabilities.device_name
        for group in self._case_groups:
            if self._selection.compiles_many_programs:
                tester.host.restart_if_expired()
            for case in group:
                with self._gate.enter_case(case.name) if self._gate else nullcontext():
                    for test in tester.run_case(case, self._selection):
                        tests.append(self._known_failures.apply_to(test))
                self._finished_labels.append(f"{tester.name} {case.name}")
        case_indices = {case.name: index for index, case in enumerate(self._cases)}
        # `list.sort` would show an empty list to a checkpoint in the main thread.
        tests[:] = sorted(tests, key=lambda test: case_indices.get(test.case, -1))
        tester.complete_summary(summary, tests)
        tester.host.close()

    def _build_results(self, is_complete: bool) -> CheckResults:
        """Copies each collection first, because the testers' threads may still be adding to it."""
        tests = {name: list(each) for name, each in self._tests.items()}
        summaries = []
        for name, summary in self._summaries.items():
            counts = dict(Counter(test.outcome for test in tests.get(name, [])))
            status = _get_status(counts, is_complete)
            summaries.append(replace(summary, status=status, outcome_counts=counts))
        core_outputs = {
            f"{tester.name} {engine}": dict(outputs)
            for tester in self._testers
            for engine, outputs in list(tester.core_outputs.items())
        }
        return replace(
            self._header,
            complete=is_complete,
            implementations=summaries,
            case_descriptions={case.name: case.description for case in self._cases},
            tests=[test for each in tests.values() for test in each],
            largest_differences=find_largest_differences(core_outputs),
        )
