"""An operation of an existing family needs nothing in the conformance package but its cases."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from sinkspec.conformance import cases
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.port_inputs import PortOptions
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import Outcome
from sinkspec.conformance.tester import ImplementationTester
from sinkspec.conformance.vectors import export_vectors, read_vectors
from sinkspec.spec.operations import OPERATIONS, Operation
from sinkspec.spec.signatures import SIGNATURES

OP = "manhattan_cost"


def compute_cost(f, g):
    return abs(np.float64(f)[..., None, :] - np.float64(g)[..., None, :, :]).sum(-1)


def compute_gradients(cotangent, f, g):
    terms = cotangent[..., None] * np.sign(f[..., None, :] - g[..., None, :, :])
    return {"f": terms.sum(-2), "g": -terms.sum(-3)}


@pytest.fixture
def new_case(monkeypatch):
    signature = replace(SIGNATURES["euclidean_cost"], name=OP)
    case = replace(cases.CASES["euclidean_cost/points"], op=OP, dtypes=("float64",))
    monkeypatch.setitem(SIGNATURES, OP, signature)
    monkeypatch.setitem(OPERATIONS, OP, Operation(signature, compute_cost, compute_gradients))
    monkeypatch.setitem(cases.CASES, case.name, case)
    return case


@pytest.mark.parametrize(
    ("value_factor", "gradient_factor", "expected"),
    [
        (1, 1, [Outcome.PASS, Outcome.PASS]),
        (1, 1.0001, [Outcome.PASS, Outcome.FAIL]),
        (1.0001, 1, [Outcome.FAIL, Outcome.NOT_RUN]),
    ],
)
def test_new_cost_is_checked(new_case, value_factor, gradient_factor, expected):
    def manhattan_cost(f, g, engine):
        return value_factor * compute_cost(f, g)

    def manhattan_cost_vjp(f, g, engine):
        return None, lambda bar: compute_gradients(gradient_factor * bar, f, g).values()

    executor = Executor("numpy")
    executor.backend = SimpleNamespace(
        manhattan_cost=manhattan_cost, manhattan_cost_vjp=manhattan_cost_vjp
    )
    selection = CaseSelection(op=OP, engines=["native"])
    tests = ImplementationTester("numpy", executor).run_case(new_case, selection)
    assert [test.outcome for test in tests] == expected


def test_new_cost_is_exported_as_vectors(new_case, tmp_path):
    export_vectors(tmp_path, CaseSelection("core", OP), PortOptions(), batched=True)
    (case,) = read_vectors(tmp_path)
    assert case.build_call("float64").array_shapes == {"f": (1, 30, 16), "g": (1, 28, 16)}
