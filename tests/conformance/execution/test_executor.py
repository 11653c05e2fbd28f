"""Which backend behaviour counts as "unsupported"."""

from types import SimpleNamespace

import pytest

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.execution.executor import Executor
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import Outcome
from sinkspec.conformance.tester import ImplementationTester


def run_case(executor, name, **selected):
    selection = CaseSelection(dtypes=["float64"], engines=["native"], **selected)
    tester = ImplementationTester(executor.driver.name, executor)
    return [(test.outcome, test.reason) for test in tester.run_case(CASES[name], selection)]


def test_missing_operation_is_unsupported():
    executor = Executor("numpy")
    numpy_backend = executor.backend
    executor.backend = SimpleNamespace(
        cosine_cost=numpy_backend.cosine_cost,
        cosine_cost_vjp=numpy_backend.cosine_cost_vjp,
        sqeuclidean_cost=numpy_backend.sqeuclidean_cost,
    )
    passed = (Outcome.PASS, "")
    unsupported = (Outcome.UNSUPPORTED, "the backend does not implement euclidean_cost")
    no_gradient = (Outcome.UNSUPPORTED, "the backend does not implement sqeuclidean_cost_vjp")
    assert run_case(executor, "cosine_cost/points") == [passed, passed]
    assert run_case(executor, "euclidean_cost/points") == [unsupported, unsupported]
    assert run_case(executor, "euclidean_cost/wrong-width") == [unsupported]
    assert run_case(executor, "sqeuclidean_cost/points") == [passed, no_gradient]


@pytest.mark.parametrize(
    ("cause", "expected_outcome"),
    [(NotImplementedError("no kernel"), Outcome.UNSUPPORTED), (KeyError(), Outcome.FAIL)],
)
def test_error_type_and_not_text_decides_unsupported(cause, expected_outcome):
    def raise_wrapped_error(**arguments):
        raise RuntimeError("while compiling: NotImplementedError: no kernel") from cause

    executor = Executor("numpy")
    executor.backend = SimpleNamespace(cosine_cost=raise_wrapped_error)
    ((outcome, reason),) = run_case(executor, "cosine_cost/transposed")
    assert outcome is expected_outcome
    assert reason.endswith("no kernel")
