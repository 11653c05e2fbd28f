"""`sinkspec rivals`: tests other libraries' solvers in the same way as any port."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sinkspec.backends import registry
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.port_inputs import PortOptions, select_port_cases
from sinkspec.conformance.ports import Port, PortTester
from sinkspec.conformance.runner import CheckRun, ProgressCallback
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import (
    CheckName,
    CheckResults,
    DerivativeMode,
    Outcome,
    TestResult,
)

_LIBRARY_TIMEOUT = 120.0


class Library(NamedTuple):
    adapter_module: str
    import_name: str
    package_name: str


class LibrarySolver(NamedTuple):
    library: Library
    function_name: str
    framework: str
    options: PortOptions

    @property
    def name(self) -> str:
        return f"{self.library.adapter_module}.{self.function_name}/{self.framework}"

    @property
    def source(self) -> str:
        return f"{__package__}.adapters.{self.library.adapter_module}:{self.function_name}"


LIBRARIES = POT, OTT, GEOMLOSS = (
    Library("pot", "ot", "pot"),
    Library("ott", "ott", "ott-jax"),
    Library("geomloss", "geomloss", "geomloss"),
)
# Each `tol` is the solver's own stopping rule, converted to a residual. POT's rules are L2 norms
# (1e-9, and 1e-5 for a batch), which bound the L1 norm of up to 512 entries within a factor of 23.
LIBRARY_SOLVERS = [
    LibrarySolver(POT, "sinkhorn", "numpy", PortOptions(2.3e-8)),
    LibrarySolver(POT, "solve", "torch", PortOptions(2.3e-8)),
    *[
        LibrarySolver(POT, function_name, framework, PortOptions(tol, grad="objective"))
        for function_name, tol in (("solve_envelope", 2.3e-8), ("solve_batch", 2.3e-4))
        for framework in registry.BUILT_IN
    ],
    LibrarySolver(OTT, "solve", "jax", PortOptions(1e-3)),
    # It lowers eps until its last iteration and has no stopping rule, so it gets the largest `tol`.
    LibrarySolver(GEOMLOSS, "solve", "torch", PortOptions(1e-3, grad="objective")),
]


class Correctness(StrEnum):
    """The values are the table's column headings."""

    CORRECT = "correct"
    REPORTED_FAILURE = "reported failure"
    SILENTLY_WRONG = "silently wrong"


def _get_install_command(solver: LibrarySolver) -> str | None:
    """None if the framework and the library are both installed."""
    if not registry.is_installed(solver.framework):
        return registry.get_install_command(solver.framework)
    library = solver.library
    return None if find_spec(library.import_name) else f"pip install {library.package_name}"


def _select_solvers(patterns: Sequence[str]) -> list[LibrarySolver]:
    for pattern in patterns:
        if not any(fnmatchcase(solver.name, pattern) for solver in LIBRARY_SOLVERS):
            names = ", ".join(solver.name for solver in LIBRARY_SOLVERS)
            raise CannotRunError(f"no rival matches {pattern!r}; the names are {names}")
    return [s for s in LIBRARY_SOLVERS if any(fnmatchcase(s.name, p) for p in patterns or ["*"])]


def check_libraries(
    patterns: Sequence[str],
    selection: CaseSelection,
    progress: ProgressCallback | None = None,
    output_path: Path | None = None,
) -> CheckResults:
    """Tests the solvers whose names match a pattern, or all of them if there is no pattern."""
    solvers = _select_solvers(patterns)
    selection = replace(selection, op="sinkhorn", derivative_modes=(DerivativeMode.REVERSE,))
    testers = [
        PortTester(
            Port(solver.source, "sinkhorn", solver.framework, solver.options),
            selection,
            _LIBRARY_TIMEOUT,
            name=solver.name,
            must_be_callable=False,
        )
        for solver in solvers
        if not _get_install_command(solver)
    ]
    run = CheckRun(testers, selection, select_port_cases(selection), optional=True)
    for solver in solvers:
        if install_command := _get_install_command(solver):
            run.add_uninstalled(solver.name, solver.framework, install_command)
    return run.collect_results(progress, output_path)


def classify_test(test: TestResult) -> Correctness:
    """Printing fails a port, but does not make a library's result wrong."""
    if set(test.failed_checks) <= {CheckName.PRINTED}:
        return Correctness.CORRECT
    if test.reported_failure or test.outcome is Outcome.CRASHED:
        return Correctness.REPORTED_FAILURE
    return Correctness.SILENTLY_WRONG


def build_library_table(results: CheckResults) -> list[list[str]]:
    """A header row, then one row for each solver that ran."""
    rows = [["rival", *Correctness, "correct gradients", "most common gradient failure"]]
    for summary in results.implementations:
        tests = [test for test in results.get_tests(summary.name) if not test.outcome.is_skipped]
        value_tests = [test for test in tests if test.derivative_mode == DerivativeMode.VALUES]
        gradient_tests = [test for test in tests if test.derivative_mode == DerivativeMode.REVERSE]
        if not value_tests:
            continue
        value_counts = Counter(map(classify_test, value_tests))
        failures = [t for t in gradient_tests if classify_test(t) is not Correctness.CORRECT]
        causes = Counter((test.causes or test.failed_checks)[0] for test in failures)
        correct_count = len(gradient_tests) - len(failures)
        rows.append(
            [
                summary.name,
                *[str(value_counts[correctness]) for correctness in Correctness],
                f"{correct_count} of {len(gradient_tests)}" if gradient_tests else "",
                "".join(cause for cause, _ in causes.most_common(1)),
            ]
        )
    return rows
