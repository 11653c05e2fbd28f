import sys
from pathlib import Path

import numpy as np
import pytest

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.execution.port_loading import format_signature
from sinkspec.conformance.execution.protocol import EmittedWarning, ExecutionResult
from sinkspec.conformance.identification.declarations import Declarations
from sinkspec.conformance.identification.run import identify_on_host
from sinkspec.conformance.port_inputs import select_port_cases
from sinkspec.conformance.ports import Port, PortTester
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import ImplementationSummary


@pytest.fixture
def get_port_source():
    """`get_port_source("torch", "compute_loss")` names a function in ports/torch_ports.py."""
    return lambda framework, name: f"{Path(__file__).parent}/ports/{framework}_ports.py:{name}"


@pytest.fixture
def run_command(cli, tmp_path, monkeypatch):
    """Runs `sinkspec` in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return cli


@pytest.fixture
def assert_rejected(run_command):
    def assert_error_line(arguments, message):
        result = run_command(*arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr

    return assert_error_line


@pytest.fixture
def build_input():
    """Builds a case's input in float64. A name without an operation is a label of `sinkhorn`."""

    def build_float64_input(name):
        name = name if "/" in name else f"sinkhorn/{name}"
        return TestInput(name, CASES[name].build_call("float64"))

    return build_float64_input


@pytest.fixture
def build_correct_result():
    def copy_reference_result(oracle):
        outputs = {name: np.array(array) for name, array in oracle.expected.items()}
        dtypes = {name: array.dtype.name for name, array in outputs.items()}
        warnings = [EmittedWarning("ConvergenceWarning", "")] * oracle.has_unsolvable_problem
        return ExecutionResult(outputs, dtypes, warnings=warnings)

    return copy_reference_result


class InProcessHost(Executor):
    """Stands in for `ImplementationProcess`, whose start takes longer than most tests."""

    def call_with_executor(self, function, *arguments):
        return function(self, *arguments)

    def format_port_signature(self):
        return format_signature("port", self.port_target)


@pytest.fixture
def load_port(monkeypatch):
    """`load_port("numpy_styles:NAME")` returns the `Port` of a file in ports/, and a host."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load_in_process(name, op="sinkhorn", convention=None):
        file_name, function_name = name.split(":")
        framework = file_name.split("_")[0].replace("keras", "tensorflow")
        source = f"{Path(__file__).parent}/ports/{file_name}.py:{function_name}"
        port = Port(source, convention.op if convention else op, framework, convention=convention)
        return port, InProcessHost(framework, "cpu", source, convention)

    return load_in_process


@pytest.fixture
def identify(load_port):
    def identify_in_process(name, *declarations, op=None):
        port, host = load_port(name)
        return identify_on_host(host, port, op, Declarations(declarations))

    return identify_in_process


@pytest.fixture
def run_port_cases():
    """Returns the results of a port's tests in this process, and its completed summary."""

    def run_in_process(port, level="core", **selected):
        selection = CaseSelection(level, port.op, **selected)
        host = InProcessHost(port.framework, "cpu", port.source)
        tester = PortTester(port, selection, timeout=30, host=host)
        cases = select_port_cases(selection, port.convention)
        tests = [test for case in cases for test in tester.run_case(case, selection)]
        summary = ImplementationSummary(name=port.source, framework=port.framework)
        tester.complete_summary(summary, tests)
        return tests, summary

    return run_in_process
