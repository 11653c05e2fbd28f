"""The cases as one parametrised test, for a user's own pytest suite."""

import atexit
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from sinkspec.conformance.cases import Case
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.port_flags import PortFlags, load_optional_user_call
from sinkspec.conformance.port_inputs import list_case_names
from sinkspec.conformance.ports import PORT_TIMEOUT, PortTester, select_cases
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import Outcome, TestResult
from sinkspec.conformance.storage.known_failures import read_known_failures
from sinkspec.conformance.user_data import UserData


def _find_source(function: Callable[..., Any], caller: Any) -> str:
    """The `FILE.py:FUNCTION` or `MODULE:FUNCTION` from which a worker process can load it."""
    own_name = getattr(function, "__qualname__", "")
    module: Any = inspect.getmodule(function)
    name: str | None = own_name
    if (
        not own_name
        or reduce(lambda x, k: getattr(x, k, None), own_name.split("."), module) != function
    ):
        # An instance or a partial has no name of its own.
        module, name = caller, next((k for k, x in vars(caller).items() if x is function), None)
    if name is None:
        raise CannotRunError(
            f"{own_name or 'the port'} must be defined at the top level of a module"
        )
    is_in_package = module.__package__ and inspect.getmodulename(module.__file__)
    return f"{module.__name__ if is_in_package else module.__file__}:{name}"


def _report_to_pytest(tests: Sequence[TestResult], framework: str) -> None:
    for test in tests:
        if test.outcome.is_failure:
            causes = [f"likely cause: {cause}" for cause in test.causes]
            message = "\n".join([f"{test.derivative_mode}: {test.reason}", *causes])
            pytest.fail(message, pytrace=False)
    for test in tests:
        if test.outcome is Outcome.KNOWN_FAILURE:
            pytest.xfail(test.reason)
    if not any(test.outcome is Outcome.PASS for test in tests):
        pytest.skip(f"the port or {framework} cannot be given this input")


def conformance_test(
    port: str | Callable[..., Any],
    *,
    op: str | None = None,
    framework: str | None = None,
    convention: str | Path | None = None,
    shape: str | None = None,
    data: str | Path | None = None,
    arrays: Mapping[str, str] | None = None,
    eps: float | None = None,
    level: str = "core",
    dtypes: Sequence[str] = (),
    device: str = "cpu",
    tol: float | None = None,
    sweeps: int | None = None,
    grad: str | None = None,
    timeout: float = PORT_TIMEOUT,
    known_failures: str | Path | None = None,
) -> Callable[..., None]:
    """Builds a pytest test of `port`, with one parameter set for each case and dtype.

    Args:
        port: `FILE.py:NAME`, `MODULE:NAME`, or a module's top-level function, class or instance.
        op: The operation that the port implements, unless `convention` gives it.
        framework: The framework of the arrays that it accepts, unless `convention` gives it.
        arrays: For each argument of `op`, the name of its array in `data`, if they differ.
        convention, shape, data, eps, level, dtypes, device, tol, sweeps, grad, timeout,
            known_failures: The options of `sinkspec check` with these names.

    Returns:
        The test function. Assign it to a name that starts with `test_`.

    Raises:
        ValueError: An argument is invalid, or it selects no case.
    """
    caller = SimpleNamespace(**sys._getframe(1).f_globals)
    source = port if isinstance(port, str) else _find_source(port, caller)
    flags = PortFlags(op, framework, Path(convention) if convention else None, tol, sweeps, grad)
    tested_port = flags.build_port(source)
    selection = CaseSelection(level, tested_port.op, dtypes=tuple(dtypes), device=device)
    assignments = [f"{argument}={name}" for argument, name in (arrays or {}).items()]
    user_data = UserData(shape, Path(data) if data else None, assignments)
    user_call = load_optional_user_call(selection, user_data, eps, tested_port.convention)
    only_dtype = tested_port.convention and tested_port.convention.domain.dtype
    tester = PortTester(tested_port, selection, timeout)
    expected_failures = read_known_failures(
        Path(known_failures) if known_failures else None, list_case_names()
    )
    atexit.register(tester.host.close)
    parameters = [
        pytest.param(case, dtype, id=f"{case.label}-{dtype}")
        for case in select_cases(tested_port, selection, user_call)
        for dtype in selection.select_dtypes(case, [only_dtype] if only_dtype else case.dtypes)
    ]
    if not parameters:
        raise CannotRunError(f"no {level} case of {selection.op} runs in {', '.join(dtypes)}")

    @pytest.mark.parametrize(("case", "dtype"), parameters)
    def test_case(case: Case, dtype: str) -> None:
        tests = tester.run_case(case, replace(selection, dtypes=(dtype,)))
        _report_to_pytest([expected_failures.apply_to(test) for test in tests], tester.framework)

    return test_case
