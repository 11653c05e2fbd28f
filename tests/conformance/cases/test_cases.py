import numpy as np
import pytest

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec.result import Status


def test_reference_rejects_malformed_cases_and_solves_the_others():
    for case in CASES.values():
        if not case.slow:
            oracle = Oracle(case.build_call(case.dtypes[0]))
            assert bool(oracle.validation_error) == case.traits.malformed, case.name
            if oracle.is_transport and not (oracle.validation_error or oracle.sweeps):
                assert (oracle.reference.status != Status.NOT_CONVERGED).all(), case.name


@pytest.mark.parametrize("name", ["sinkhorn/sentences", "align/sentences"])
def test_sentence_cases_have_padding_on_both_sides(name):
    arrays = CASES[name].build_call("float64").arrays
    for weights in (arrays["a"], arrays["b"]):
        assert (weights == 0).any()
        np.testing.assert_allclose(weights.sum(-1), 1)
