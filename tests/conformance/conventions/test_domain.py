from dataclasses import replace

import numpy as np
import pytest

from sinkspec.conformance.cases import CASES
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.conventions.domain import find_domain_violation
from sinkspec.conformance.port_inputs import adapt_call, select_port_cases
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.convention import Convention, Domain

FIXED_EPS = Convention(op="sinkhorn", eps=0.05, arguments={"x": "scores"})
SQUARE = Convention(op="sinkhorn", domain=Domain(square=True))
POINTS = {"x": "row_points", "y": "column_points", "a": "a", "eps": "eps"}
CONVENTIONS = [
    replace(FIXED_EPS, domain=Domain(batch="none", square=True)),
    replace(SQUARE, domain=Domain(batch="one_axis", min_batch_size=2, square=True)),
    Convention(op="sinkhorn", arguments={"k": "gibbs_kernel", "m": "row_mask", "b": "log_b"}),
    Convention(op="align", arguments=POINTS, distance="euclidean", domain=Domain(batch="none")),
    replace(SQUARE, domain=Domain(size=4)),
    Convention(op="triplet_loss", domain=Domain(batch="one_axis")),
]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_nonempty_case_is_adapted_once_and_for_all(convention):
    for case in select_port_cases(CaseSelection("full", convention.op)):
        call = case.build_call(case.dtypes[0])
        if all(array.size for array in call.arrays.values()):
            adapted = adapt_call(convention, call, "full")
            assert find_domain_violation(convention, adapted) is None, case.name
            for name, array in adapt_call(convention, adapted, "full").arrays.items():
                tolerance = 1e-5 if array.dtype != "float16" else 1e-2
                np.testing.assert_allclose(
                    array, adapted.arrays[name], tolerance, err_msg=case.name
                )


def test_square_problem_has_the_same_value():
    call = CASES["sinkhorn/far-apart"].build_call("float64")
    square = adapt_call(SQUARE, call)
    assert square.arrays["cost"].shape == (12, 12)
    np.testing.assert_allclose(*(Oracle(x).reference.transport_cost for x in (call, square)))


@pytest.mark.parametrize("label", ["far-apart", "sharp", "eps-1e-3"])
def test_uniform_problem_at_fixed_eps_moves_mass_as_far(label):
    call = CASES[f"sinkhorn/{label}"].build_call("float64")
    adapted = adapt_call(FIXED_EPS, call)
    distances = [Oracle(x).reference.transport_cost / x.options["eps"] for x in (call, adapted)]
    assert np.ptp(adapted.arrays["a"]) == 0
    assert distances[1] == pytest.approx(distances[0], rel=0.15)


@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        (SQUARE, "only square problems, not 12×5"),
        (FIXED_EPS, "only at eps 0.05, not at 0.1"),
        (replace(FIXED_EPS, eps=0.1), "only uniform row weights"),
        (replace(SQUARE, domain=Domain(dtype="float32")), "only float32, not float64"),
        (replace(SQUARE, domain=Domain(batch="none")), "no batch axis"),
        (replace(SQUARE, domain=Domain(max_batch_size=1)), "a batch of 4"),
    ],
)
def test_violation_names_the_limit(convention, expected):
    call = CASES["sinkhorn/batch"].build_call("float64")
    assert expected in find_domain_violation(convention, call)
