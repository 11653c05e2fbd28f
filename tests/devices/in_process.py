"""Runs conformance cases in this process, for a backend that a test has patched."""

from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.tester import ImplementationTester


def run_cases(executor, excluded_labels=(), **selection_fields):
    """Yields each case's name, and the outcome and description of each of its tests."""
    tester = ImplementationTester(executor.driver.name, executor, executor.device)
    selection = CaseSelection(modes=("eager",), **selection_fields)
    for case in selection.select_cases():
        if not case.label.startswith(tuple(excluded_labels)):
            tests = tester.run_case(case, selection)
            yield case.name, [(t.outcome, f"{t.format_label()}: {t.reason}") for t in tests]
