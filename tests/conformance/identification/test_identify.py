"""Each style gets its exact convention, and the printed replacement conforms under it."""

import pytest

from sinkspec.conformance.conventions.replacement import build_replacement
from sinkspec.conformance.ports import Port
from sinkspec.conformance.storage.check_results import Outcome
from sinkspec.conformance.storage.convention_file import decode_convention, parse_toml

SWAV_STYLE = 'returns = {outputs = "plan", scale = "rows"}\n'
SCORES_EPS_AND_SWEEPS = 'arguments = {out = "scores", epsilon = "eps", iterations = "sweeps"}'
EXPECTED_CONVENTIONS = {
    "numpy_styles:assign_clusters": f"""{SWAV_STYLE}{SCORES_EPS_AND_SWEEPS}
        eps = 0.05
        iteration = {{sweeps = 3, first = "columns"}}""",
    "numpy_styles:assign_smooth_clusters": f"""{SWAV_STYLE}{SCORES_EPS_AND_SWEEPS}
        eps = 0.3
        iteration = {{sweeps = 3, first = "columns"}}""",
    "numpy_styles:assign_with_global_settings": f"""{SWAV_STYLE}
        arguments = {{out = "scores", "args.epsilon" = "eps", "args.num_iters" = "sweeps"}}
        iteration = {{sweeps = 10, first = "columns"}}""",
    "numpy_styles:perturb_by_default": f"""{SWAV_STYLE}
        eps = 1.0
        arguments.log_alpha = "logits"
        constants.noise = false
        iteration = {{sweeps = 2, first = "columns"}}""",
    "numpy_styles:solve_with_lambda": """
        arguments = {r = "a", c = "b", M = "cost", lam = "inverse_eps"}
        returns.outputs = ["transport_cost", "plan"]
        domain.batch = "none"
        iteration.tol = 2e-4""",
    "numpy_styles:solve_with_misleading_names": """
        eps = 1.0
        arguments = {second = "log_b", third = "logits", first = "log_a", n = "sweeps"}
        returns = {outputs = "log_plan", transposed = true}
        domain.batch = "one_axis"
        iteration = {sweeps = 10, first = "columns"}""",
    "numpy_styles:normalize_in_place": """
        eps = 1.0
        arguments.matrix = "gibbs_kernel"
        returns = {outputs = "plan", scale = "columns"}
        domain = {batch = "none", square = true}
        iteration.sweeps = 7
        deviations.overwrites_inputs = true""",
    "numpy_styles:start_from_softmax": """
        eps = 0.7
        arguments.x = "scores"
        returns = {outputs = "plan", scale = "rows"}
        iteration.sweeps = 4.5""",
    "numpy_styles:mix_four_streams": """
        eps = 0.7
        arguments.x = "scores"
        returns = {outputs = "plan", scale = "rows"}
        domain = {batch = "one_axis", square = true, size = 4}
        iteration.sweeps = 4.5""",
    "numpy_styles:normalize_attention": """
        eps = 0.7
        arguments.attention = "scores"
        returns = {outputs = "plan", scale = "rows"}
        domain = {batch = "one_axis", head_axis = true}
        iteration.sweeps = 4.5""",
    "numpy_styles:compute_potentials": """
        arguments = {cost = "cost", a = "a", b = "b", eps = "eps"}
        returns.outputs = {alpha = "f", beta = "g"}
        domain.batch = "none"
        iteration = {sweeps = 4, start = "weights"}""",
    "numpy_styles:solve_with_masks": """
        eps = 0.1
        arguments = {cost = "cost", row_mask = "row_mask", column_mask = "column_mask", eps = "eps"}
        returns.outputs = "plan"
        domain.batch = "none"
        iteration.sweeps = 6""",
    "numpy_styles:compute_point_distance": """
        op = "align"
        distance = "sqeuclidean"
        arguments = {x = "row_points", y = "column_points", blur = "eps", n_iters = "sweeps"}
        returns.outputs = "transport_cost"
        domain.batch = "none"
        iteration.sweeps = 10""",
    "numpy_styles:Solver.solve": """
        arguments = {a = "a", b = "b", cost = "cost"}
        constructor.arguments.reg = "eps"
        returns.outputs = ["plan", "ignore"]
        domain.batch = "none"
        iteration = {max_sweeps = 40, tol = 2e-6}""",
    "numpy_styles:compute_soft_margin_loss": """
        op = "triplet_loss"
        distance = "sqeuclidean"
        reduction = "sum"
        arguments = {negative = "negative", anchor = "anchor", positive = "positive"}
        constants.margin = 0.0
        returns.outputs = "loss"
        domain.batch = "one_axis" """,
    "numpy_styles:compute_ranking_loss": """
        op = "distance_ratio_loss"
        reduction = "none"
        arguments = {pos_scores = "positive_scores", neg_scores = "negative_scores"}
        returns.outputs = "loss" """,
    "numpy_ports:compute_euclidean_cost": """
        op = "euclidean_cost"
        arguments = {f = "f", g = "g"}
        returns.outputs = "cost"
        domain.batch = "none" """,
    "torch_styles:Mixer": """
        arguments.scores = "scores"
        constructor.arguments = {temperature = "eps", steps = "sweeps"}
        returns = {outputs = "plan", scale = "rows"}
        iteration = {sweeps = 4, first = "columns"}
        deviations.overwrites_inputs = true""",
    "torch_styles:assigner": """
        eps = 0.05
        grad = "none"
        arguments.scores = "scores"
        returns = {outputs = "plan", scale = "rows"}
        iteration = {sweeps = 3, first = "columns"}""",
    "torch_styles:hold_plan_fixed": """
        grad = "fixed_plan"
        arguments = {cost = "cost", eps = "eps"}
        returns.outputs = ["plan", "transport_cost"]
        iteration = {sweeps = 5, first = "columns"}""",
    "keras_styles:TripletLoss": """
        op = "triplet_loss"
        distance = "euclidean"
        reduction = "none"
        arguments.inputs = ["anchor", "positive", "negative"]
        returns.outputs = "loss"
        domain.dtype = "float32" """,
}


@pytest.mark.parametrize("name", EXPECTED_CONVENTIONS)
def test_style_is_identified_and_replaced(identify, run_port_cases, tmp_path, name):
    identification = identify(name)
    convention, framework = identification.convention, identification.convention.framework
    expected = {"op": "sinkhorn", "framework": framework} | parse_toml(
        EXPECTED_CONVENTIONS[name], name
    )
    assert (identification.causes, convention) == ([], decode_convention(expected))

    replacement = build_replacement(convention)
    (tmp_path / "replacement.py").write_text(replacement.source)
    source = f"{tmp_path}/replacement.py:solve"
    port = Port(source, convention.op, framework, convention=replacement.convention)
    tests, _ = run_port_cases(port, dtypes=["float32"], derivative_modes=["values"])
    assert {test.outcome for test in tests} == {Outcome.PASS}, replacement.source


@pytest.mark.parametrize(
    ("name", "expected_cause"),
    [
        ("compute_hinge_loss", "a hinge loss, max(0, d⁺ − d⁻ + 0.37)"),
        ("swap_named_samples", "samples are swapped"),
        ("ignore_eps", "epsilon has no effect, and eps is always 0.05"),
        ("ignore_count", "runs 3 sweeps, not 12"),
        ("add_parameter_to_kernel", "eps=1e-06 is an added constant"),
    ],
)
def test_fault_is_named_and_not_declared(identify, name, expected_cause):
    causes = identify(f"numpy_styles:{name}").causes
    assert any(expected_cause in cause for cause in causes), causes


def test_declarations_supply_what_no_probe_finds(identify):
    declarations = "constants.mode=balanced", "eps=0.037", "domain.batch=none"
    identification = identify("numpy_styles:compute_value_in_mode", *declarations)
    assert (identification.causes, identification.convention.iteration.sweeps) == ([], 30)


def test_declared_count_is_passed_to_the_port(identify):
    identification = identify("numpy_styles:assign_clusters", "iteration.sweeps=5")
    iteration = identification.convention.iteration
    assert (identification.causes, iteration.sweeps, iteration.first) == ([], 5, "columns")


def test_only_the_user_declares_an_added_constant(identify):
    reported = identify("numpy_styles:add_constant")
    assert reported.convention.deviations.added_constant is None
    assert "the constant 1e-06 is added to the denominators" in reported.causes[0]

    declared = identify("numpy_styles:add_constant", *reported.declarations)
    constant = declared.convention.deviations.get_added_constant()
    assert (declared.causes, constant.value, constant.form) == ([], 1e-6, "matrix")
    assert identify("numpy_styles:add_constant", "deviations.added_constant=1e-4").causes
