from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.diagnosis import diagnose_failure
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.port_inputs import PortOptions
from sinkspec.conformance.selection import Configuration
from sinkspec.conformance.tester import ImplementationTester


class InProcessTester(ImplementationTester):
    is_strict = False

    def find_causes(self, test_input, request, result):
        return diagnose_failure(test_input, request, result, self.host)


@pytest.fixture
def check_function():
    """Tests a function on one case in this process, and returns the first test that did not pass.

    A name without an operation is a label of `sinkhorn`. A function for `modes` uses PyTorch.
    """

    def run_tests(function, name, dtype="float64", modes=(), traits=None, **options):
        name = name if "/" in name else f"sinkhorn/{name}"
        call = PortOptions(**options).apply_options(CASES[name].build_call(dtype), "full")
        executor = Executor("torch" if modes else "numpy")
        executor.port_target = function
        tests = InProcessTester("port", executor).run_tests(
            TestInput(name, call.replace_traits(**traits or {})),
            Configuration(dtype, "native", "eager", ["values", *modes]),
        )
        return next((test for test in tests if test.outcome != "pass"), None)

    return run_tests


def _multiply(kernel, vector):
    return (kernel @ vector[..., None])[..., 0]


def _scale_vectors(cost, a, b, eps, sweeps=300, constants=(0, 0), numerator=0):
    """The literal loop from v = 1."""
    kernel, v = (torch if torch.is_tensor(cost) else np).exp(-cost / eps), 0 * b + 1
    for _ in range(sweeps):
        u = (a + numerator) / (_multiply(kernel, v) + constants[0])
        v = (b + numerator) / (_multiply(kernel.mT, u) + constants[1])
    return u[..., None] * kernel * v[..., None, :]


def _scale_matrix(cost, a, b, eps, sweeps=300, constants=(0, 0)):
    plan = (torch if torch.is_tensor(cost) else np).exp(-cost / eps)
    for _ in range(sweeps):
        plan = plan * (a / (plan.sum(-1) + constants[0]))[..., None]
        plan = plan * (b / (plan.sum(-2) + constants[1]))[..., None, :]
    return plan


@pytest.fixture
def loops():
    """Two ways to write Sinkhorn's iteration, for NumPy and PyTorch."""
    return SimpleNamespace(scaling=_scale_vectors, matrix=_scale_matrix)
