"""The built-in backends conform, and so does one from outside the package."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sinkspec.backends import registry
from sinkspec.conformance.runner import FirstRunGate, run_backend_check
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.check_results import CHECK_FORMAT, Outcome
from sinkspec.conformance.storage.support_tables import format_support_tables
from sinkspec.spec.signatures import SIGNATURES


def assert_conforms(results, unsupported_reasons=()):
    """A backend could hide any defect behind "unsupported", so each reason must be expected."""
    unexpected = [
        f"{test.format_label()}: {test.outcome}: {test.reason}"
        for test in results.tests
        if test.outcome is not Outcome.PASS
        and not (test.outcome is Outcome.UNSUPPORTED and test.reason in unsupported_reasons)
    ]
    assert unexpected == []
    assert results.is_conforming


def select_compiled_gradients(patterns, dtype):
    return CaseSelection(
        "full",
        patterns=patterns,
        dtypes=[dtype],
        engines=["native"],
        modes=["compiled"],
        derivative_modes=["reverse"],
    )


@pytest.mark.parametrize("backend", registry.BUILT_IN)
def test_quick_level_conforms(backend):
    results = run_backend_check([backend])
    assert_conforms(results, ["numpy has no autodiff"])
    assert {each.op for each in results.largest_differences} == set(SIGNATURES)
    assert max(each.difference for each in results.largest_differences) < 1e-3
    assert f"| {backend} | native | eager |" in format_support_tables(results.tests)


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_compiled_mode_conforms_on_edge_cases(backend):
    patterns = ["padding-inf", "cost-plus-1e3", "masses-unequal", "infeasible", "equal-104"]
    assert_conforms(run_backend_check([backend], select_compiled_gradients(patterns, "float32")))


def test_xla_gradient_of_block_diagonal_plan():
    selection = select_compiled_gradients(["blocks"], "float64")
    assert_conforms(run_backend_check(["tensorflow"], selection))


def test_fifth_backend_registers_by_entry_point_and_conforms(tmp_path):
    package = Path(__file__).parent / "fifth_backend"
    assert sum(len(path.read_text().splitlines()) for path in package.rglob("*.py")) < 150
    (metadata := tmp_path / "strict_backend-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: strict-backend\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[sinkspec.backends]\narray_api_strict = strict_backend\n"
    )
    command = [sys.executable, "-c", "from sinkspec.cli import main; main()", "check"]
    process = subprocess.run(
        [*command, "--backend", "array_api_strict", "--json", "r.json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, package)))},
    )
    results = CHECK_FORMAT.read_record(tmp_path / "r.json")
    assert_conforms(results, ["array_api_strict has no autodiff"])
    assert process.returncode == 0


def test_gate_blocks_until_first_run_ends_even_if_it_raises():
    gate, entered_cases, entered = FirstRunGate(), [], threading.Event()

    def run_case(name):
        with gate.enter_case(name):
            entered_cases.append(name)
            entered.set()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt), gate.enter_case("first"):  # noqa: PT012
            run_case("other")
            entered.clear()
            second_run = pool.submit(run_case, "first")
            assert not entered.wait(0.2)
            raise KeyboardInterrupt
        second_run.result()
    assert entered_cases == ["other", "first"]
