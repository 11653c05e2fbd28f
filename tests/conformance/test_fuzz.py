import shlex
from pathlib import Path

import numpy as np
import pytest

from sinkspec.conformance.cases.random_cases import draw_case
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.fuzz import classify_result
from sinkspec.conformance.port_fuzz import MAX_PORT_FINDINGS
from sinkspec.conformance.storage.fuzz_results import (
    FUZZ_FORMAT,
    PORT_FUZZ_FORMAT,
    FuzzOutcome,
    FuzzResults,
)
from sinkspec.spec.signatures import SIGNATURES


def test_random_problems_are_solved_correctly(run_command):
    engines = ("--engine", "native", "--engine", "auto")
    result = run_command("fuzz", "--count", 60, *engines, "--json", "r.json")
    counts = FUZZ_FORMAT.read_record(Path("r.json")).outcome_counts
    assert result.exit_code == 0, result.output
    assert [sum(each.values()) for each in counts.values()] == [60, 60]


def test_wrong_result_differs_from_unconverged(build_input, build_correct_result):
    oracle = build_input("square").oracle
    result = build_correct_result(oracle)
    assert classify_result(result, oracle).outcome is FuzzOutcome.CORRECT
    result.outputs["plan"] = result.outputs["plan"].T
    assert classify_result(result, oracle).outcome is FuzzOutcome.WRONG
    result.outputs["converged"] = np.array(False)
    assert classify_result(result, oracle).outcome is FuzzOutcome.NOT_CONVERGED


def test_low_converged_fraction_fails():
    counts = {"native": {FuzzOutcome.CORRECT: 998, FuzzOutcome.NOT_CONVERGED: 2}}
    assert not FuzzResults(backend="numpy", device="cpu", seed=0, outcome_counts=counts).is_passing


SINKHORN = ("--op", "sinkhorn", "--framework", "numpy")
SQUARE_PORT = """
import numpy as np

def normalise_logits(logits):
    assert logits.ndim == 2 and logits.shape[0] == logits.shape[1]
    plan = np.exp(logits)
    for _ in range(4 if len(logits) < 20 else SWEEPS_WHEN_LARGE):
        plan = plan / plan.sum(0)
        plan = plan / plan.sum(1, keepdims=True)
    return plan
"""
SQUARE_CONVENTION = """
format = "sinkspec-convention"
version = 1
op = "sinkhorn"
framework = "numpy"
arguments = { logits = "logits" }
returns = { outputs = "plan", scale = "rows" }
domain = { batch = "none", square = true }
iteration = { sweeps = 4, first = "columns" }
"""


@pytest.mark.parametrize(
    ("name", "op", "level"),
    [
        ("solve_by_scaling", "sinkhorn", "core"),
        ("compute_loss", "distance_ratio_loss", "full"),
        ("compute_euclidean_cost", "euclidean_cost", "core"),
    ],
)
def test_correct_port_passes_every_problem(run_command, get_port_source, name, op, level):
    port = ("--impl", get_port_source("numpy", name), "--op", op, "--framework", "numpy")
    result = run_command("fuzz", *port, "--level", level, "--count", 30, "--json", "r.json")
    assert result.exit_code == 0, result.output
    assert PORT_FUZZ_FORMAT.read_record(Path("r.json")).passed_count == 30


def test_printed_command_repeats_failure_within_domain(run_command):
    port, convention = Path("my $port's file.py"), Path("my convention.toml")
    port.write_text(SQUARE_PORT.replace("SWEEPS_WHEN_LARGE", "1"))
    convention.write_text(SQUARE_CONVENTION)
    options = ("--convention", convention, "--seed", 7, "--count", 200, "--json", "r.json")
    result = run_command("fuzz", "--impl", f"{port}:normalise_logits", *options)
    results = PORT_FUZZ_FORMAT.read_record(Path("r.json"))
    assert (result.exit_code, len(results.findings)) == (1, MAX_PORT_FINDINGS)
    assert results.passed_count
    assert all(finding.shapes["cost"][0] >= 20 for finding in results.findings)
    assert "Likely cause: the port runs 1 sweep, not 4" in result.output

    finding = results.findings[-1]
    assert f"  {finding.command}" in result.output.splitlines()
    _, *arguments = shlex.split(finding.command)
    assert finding.test.reason in run_command(*arguments).output
    port.write_text(SQUARE_PORT.replace("SWEEPS_WHEN_LARGE", "4"))
    assert run_command(*arguments).exit_code == 0


def test_wrong_gradient_is_found(run_command, get_port_source):
    port = ("--impl", get_port_source("torch", "ignore_cotangent"), "--framework", "torch")
    result = run_command("fuzz", *port, "--op", "distance_ratio_loss", "--count", 2)
    assert result.exit_code == 1
    assert "the backward pass ignores its cotangent (fits 2 of 2" in result.output


@pytest.mark.parametrize("level", ["core", "full"])
@pytest.mark.parametrize("op", SIGNATURES)
def test_random_cases_are_valid_and_seeded(op, level):
    calls = [draw_case(op, seed, 3, level).build_call("float64") for seed in (0, 0, 1)]
    first, repeated, other = (next(iter(call.arrays.values())) for call in calls)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert [Oracle(call).validation_error for call in calls[1:]] == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "sinkhorn"], "--op describes a port; add --impl"),
        (["--impl", "port.py:f"], "needs --op and --framework"),
        (["--impl", "port.py:f", *SINKHORN, "--backend", "jax"], "omit them with --impl"),
        (["--impl", "port.py:f", *SINKHORN, "--level", "quick"], "level must be one of"),
        (["--impl", "port.py:f", *SINKHORN, "--dtype", "float16"], "dtype must be one of"),
        (["--impl", "port.py:f", *SINKHORN], "f(scores)"),
    ],
)
def test_invalid_port_arguments_are_rejected(run_command, arguments, message):
    Path("port.py").write_text("def f(scores): pass")
    result = run_command("fuzz", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
