"""No convention lets a faulty port pass, unless its verdict states that very behaviour."""

import pytest

from sinkspec.conformance.conventions.description import describe_convention
from sinkspec.conformance.storage.convention import Convention, Deviations, Domain, Iteration


@pytest.mark.parametrize(
    ("name", "expected_statement"),
    [
        ("transpose_plan", "The plan is returned transposed"),
        ("negate_cost", "scores (−cost) as cost"),
        ("run_five_sweeps", "5 Sinkhorn sweeps"),
        ("update_columns_first", "columns first"),
        ("add_entropy_term", "the plan and the objective"),
        ("compute_mean_loss", "averaged"),
        ("swap_loss_arguments", "the distances of dissimilar pairs as x"),
        ("compute_squared_triplet_loss", "squared Euclidean"),
    ],
)
def test_other_convention_is_stated(identify, name, expected_statement):
    identification = identify(f"numpy_ports:{name}")
    assert identification.causes == []
    assert expected_statement in " ".join(describe_convention(identification.convention))


@pytest.mark.parametrize(
    ("name", "expected_cause"),
    [
        ("numpy_ports:double_eps", "eps is 2× the one given"),
        ("numpy_ports:normalise_cost", "the cost is divided by its maximum"),
        ("numpy_ports:ignore_weights", "the weights are ignored"),
        ("numpy_ports:clamp_kernel", "is clamped from below"),
        ("numpy_ports:report_false_convergence", "reports converged when it has not"),
        ("numpy_ports:solve_in_float32", "lower precision"),
        ("numpy_ports:add_kl_term", "the value includes the KL term"),
        ("numpy_ports:stop_on_mean_residual", "depends on the other problems"),
        ("numpy_ports:compute_dot_product_cost", "the features are not normalised"),
        ("torch_ports:ignore_cotangent", "the backward pass ignores its cotangent"),
    ],
)
def test_fault_fits_no_convention(identify, name, expected_cause):
    causes = identify(name).causes
    assert any(expected_cause in cause for cause in causes), causes


@pytest.mark.parametrize("name", ["double_eps", "normalise_cost", "clamp_kernel", "negate_cost"])
def test_narrowest_domain_still_shows_a_wrong_kernel(load_port, run_port_cases, name):
    convention = Convention(
        op="sinkhorn",
        domain=Domain(batch="none", square=True, uniform=True, dtype="float32"),
        iteration=Iteration(tol=1e-2),
        deviations=Deviations(overwrites_inputs=True),
    )
    tests, _ = run_port_cases(load_port(f"numpy_ports:{name}", convention=convention)[0])
    assert any(test.outcome.is_failure for test in tests)
