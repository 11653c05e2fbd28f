"""The Triton engine without a GPU: checked under the interpreter, and compiled for real GPUs."""

import json
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton supports only Linux")

VALUES = {"dtypes": ["float32"], "derivative_modes": ["values"]}
# `DeviceProperties`. With the first two, small problems are tiled, in several tiles and chunks.
SMALL_GPU, TINY_GPU, REAL_GPU = [2, 16, 2], [1, 4, 8], [32, 16, 256]
RUNS = {
    # The interpreter is slow, so the cases of the smallest eps reach the fallback earlier than
    # they would. No GPU kernel takes part in eps=0.
    "transport": VALUES | {"op": "sinkhorn", "max_sweeps": 30, "excluded": ["exact", "colours"]},
    "align": {"op": "align", "patterns": ["weights", "plot", "padded", "half"]},
    "float64": {"patterns": ["wide", "tightest-tol", "sweeps-array-eps"], "dtypes": ["float64"]},
    "grouped": VALUES | {"patterns": ["batch-axes", "sweeps-array-eps"], "gpu": REAL_GPU},
    "tiled": VALUES | {"patterns": ["padding-inf", "warm-exact"], "gpu": SMALL_GPU},
    "tiled infeasible": VALUES | {"patterns": ["forbidden-column"], "gpu": SMALL_GPU},
    "tiled batch": VALUES | {"patterns": ["array-eps", "wide", "sweeps-1"], "gpu": TINY_GPU},
    "loss": {
        "op": "distance_ratio_loss",
        "derivative_modes": ["reverse"],
        "dtypes": ["float32", "float64"],
    },
    "auto": {"patterns": ["wide", "reduction-sum"], "engine": "auto"},
}
# Invalid input, and sweeps whose sums underflow.
REJECTED = {
    "forbidden-row", "mass-0", "masses-unequal", "nan-neighbour", "negative-array-eps",
    "negative-weight", "sweeps-nan", "sweeps-sharp", "sweeps-stranded",
    "forbidden-column",
}  # fmt: skip
UNCONVERGED = {
    "barely-feasible", "column-offsets", "cost-times-1e3", "eps-1e-2", "eps-1e-3",
    "eps-1e-4", "hard-neighbour", "infeasible", "infeasible-neighbour", "max-iter", "scores",
    "warm-far", "finite-mask", "raw-pixels", "shifted-histograms",
}  # fmt: skip


@pytest.fixture(scope="module")
def run_script(run_python):
    """Runs a script in this directory, and parses the JSON on its last line of output."""

    def run_and_parse(name, *arguments, **environment):
        script = Path(__file__).with_name(name)
        output = run_python(script, *arguments, OMP_NUM_THREADS="1", **environment)
        return json.loads(output.splitlines()[-1])

    return run_and_parse


@pytest.fixture(scope="module")
def interpreted_runs(run_script):
    return run_script("check_kernels.py", json.dumps(RUNS), TRITON_INTERPRET="1")


def select_labels(cases, event):
    return {name.partition("/")[2] for name, case in cases.items() if event in case["events"]}


@pytest.mark.parametrize("name", RUNS)
def test_kernels_conform(interpreted_runs, name):
    tests = [test for case in interpreted_runs[name].values() for test in case["tests"]]
    assert tests
    assert [description for outcome, description in tests if outcome != "pass"] == []


def test_only_invalid_or_small_eps_problems_use_the_fallback(interpreted_runs):
    cases = interpreted_runs["transport"]
    assert select_labels(cases, "rejected") == REJECTED
    assert select_labels(cases, "unconverged") <= UNCONVERGED
    assert len(select_labels(cases, "on_chip")) > 3 * len(REJECTED | UNCONVERGED)


@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("align", ["on_chip"]),
        ("float64", ["on_chip"]),
        ("grouped", ["on_chip"]),
        ("tiled", ["tiled"]),
        ("tiled batch", ["tiled"]),
        ("auto", []),
    ],
)
def test_selected_kernel_runs_without_fallback(interpreted_runs, name, events):
    cases = interpreted_runs[name]
    assert [case["events"] for case in cases.values()] == [events] * len(cases)


def test_loss_gradients_use_a_kernel(interpreted_runs):
    labels = select_labels(interpreted_runs["loss"], "gradients")
    assert labels >= {"pairs", "many", "reduction-none", "infinite"}


@pytest.fixture(scope="module")
def compiled_kernels(run_script):
    return run_script("compile_kernels.py", 80, 90, TRITON_INTERPRET="0")


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_kernels_compile(compiled_kernels, target):
    kernels = [kernel for kernel in compiled_kernels if kernel["target"].startswith(target)]
    assert {kernel["name"].removesuffix("_kernel") for kernel in kernels} == {
        "solve_on_chip", "initialize_state", "scale_chunk", "update_state", "store_results",
        "loss_forward", "loss_backward",
    }  # fmt: skip
    for kernel in kernels:
        assert kernel["binary_bytes"] > 0
        assert kernel["shared_bytes"] <= 48 * 1024  # every GPU allows a program this much
