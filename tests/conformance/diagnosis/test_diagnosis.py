"""The causes of real defects are tested in ../test_ports.py."""

import numpy as np
import pytest

from sinkspec.conformance.checks.check import get_failed_checks
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.results import check_values
from sinkspec.conformance.diagnosis import diagnose_failure
from sinkspec.conformance.diagnosis.shrinking import shrink_call
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult
from sinkspec.conformance.port_inputs import PortOptions, select_port_cases
from sinkspec.conformance.selection import CaseSelection

CORRUPTIONS = [
    lambda x: 0 * x - 1,
    lambda x: np.full(x.shape, np.inf),
    lambda x: np.full(x.shape, 1e300),
    lambda x: np.where(x == x.max(initial=0), 7.0, 0),
    lambda x: x[..., None],
    lambda x: np.zeros(0) if x.size else np.ones(()),
]


def test_corrupt_output_fails_every_case_with_at_most_one_cause():
    for case in select_port_cases(CaseSelection("full")):
        call = PortOptions().apply_options(case.build_call(case.dtypes[0]), "full")
        test_input = TestInput(case.name, call)
        oracle, name = test_input.oracle, call.primary_output_name
        if 0 < oracle.expected[name].size < 1000:
            for corrupt_output in CORRUPTIONS:
                output = np.asarray(corrupt_output(np.nan_to_num(oracle.expected[name])))
                result = ExecutionResult({name: output})
                assert get_failed_checks(check_values(result, oracle, "eager", False)), case.name
                assert len(diagnose_failure(test_input, ExecutionRequest(call), result, None)) <= 1


@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [
        ("sinkhorn/batch", {"cost": (1, 2, 2), "a": (1, 2), "b": (1, 2)}),
        ("align/unnormalised", {"visual": (1, 2, 2), "text": (1, 2, 2)}),
        ("cosine_cost/points", {"f": (2, 2), "g": (2, 2)}),
        ("distance_ratio_loss/table", {"x": (1, 1), "y": (1, 1)}),
        ("triplet_loss/random", dict.fromkeys(("anchor", "positive", "negative"), (1, 2))),
    ],
)
def test_shrinking_follows_signature_dimensions(build_input, name, expected_shapes):
    call = shrink_call(build_input(name).call, lambda call: True, max_attempts=60)
    assert call.array_shapes == expected_shapes
    for weights_name in {"a", "b"} & set(call.arrays):
        np.testing.assert_allclose(call.arrays[weights_name].sum(-1), 1)
