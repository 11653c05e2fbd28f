"""A port may start its sweeps at 0 or at 1 on padding. A backend must start at 0."""

from dataclasses import replace

import pytest
import torch

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.selection import Configuration
from sinkspec.conformance.tester import ImplementationTester
from sinkspec.spec.variants import SweepVariant


def make_loop(padding_start, column_first=False):
    def run_sweeps(cost, a, b, eps):
        kernel, v = torch.exp(-cost / eps), torch.where(b > 0, 1, padding_start).to(b.dtype)
        for _ in range(2):
            u = a / (kernel @ v[..., None])[..., 0]
            v = b / (kernel.mT @ u[..., None])[..., 0]
        return u[..., None] * kernel * v[..., None, :]

    if column_first:
        return lambda cost, a, b, eps: run_sweeps(cost.mT, b, a, eps).mT
    return run_sweeps


@pytest.mark.parametrize("column_first", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("zero-weights", "float32"), ("digits", "float64")])
def test_port_may_start_padding_at_zero_or_one(check_function, name, dtype, column_first):
    def check_start(padding_start):
        modes, traits = ["reverse", "forward", "second"], {"column_first": column_first}
        port = make_loop(padding_start, column_first)
        return check_function(port, name, dtype, modes, traits, sweeps=2)

    assert check_start(0) is None
    assert check_start(1) is None
    assert "plan" in check_start(0.5).failed_checks


def test_gradient_must_belong_to_same_start(check_function):
    def mix_starts(*problem):
        from_zero, from_one = make_loop(0)(*problem), make_loop(1)(*problem)
        return from_one.detach() + (from_zero - from_zero.detach())

    test = check_function(mix_starts, "zero-weights", modes=["reverse"], sweeps=2)
    assert "gradient in cost" in test.failed_checks


@pytest.mark.parametrize("starts_padding_at_one", [False, True])
def test_backend_must_start_padding_at_zero(
    build_correct_result, monkeypatch, starts_padding_at_one
):
    call = CASES["sinkhorn/zero-weights"].build_call("float64")
    call = replace(call, options={"eps": 0.1, "sweeps": 2})
    oracle = Oracle(call, SweepVariant(starts_padding_at_one=starts_padding_at_one))
    executor = Executor("numpy")
    monkeypatch.setattr(executor, "execute_request", lambda _: build_correct_result(oracle))
    configuration = Configuration("float64", "native", "eager", ["values"])
    (test,) = ImplementationTester("numpy", executor).run_tests(TestInput("", call), configuration)
    assert ("plan" in test.failed_checks) == starts_padding_at_one
