"""`sinkspec recommend`: the ranking, and the code that it prints."""

import numpy as np
import pytest

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.recommend import run
from sinkspec.asv_benches.commands.recommend.ranking import rank_measurements
from sinkspec.asv_benches.commands.recommend.results import FORMAT
from sinkspec.asv_benches.commands.recommend.snippet import build_snippet
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.implementation import (
    create_sinkspec_implementation,
    get_modes,
)
from sinkspec.asv_benches.measurement.pipeline import (
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.asv_benches.measurement.statistics import estimate_median
from sinkspec.asv_benches.measurement.task import Output, Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.backends import registry
from sinkspec.backends.registry import load_driver
from sinkspec.conformance.user_data import UserData, load_user_call

COST = np.random.default_rng(0).random((3, 5, 4)).astype(np.float32)


def test_user_problem_is_ranked_with_baselines(cli, tmp_path):
    np.save(tmp_path / "cost.npy", COST + 20)  # the unshifted Gibbs kernel underflows
    problem = ("--op", "sinkhorn", "--eps", "0.1", "--data", tmp_path / "cost.npy")
    options = ("-b", "numpy", "--rivals", "--time-limit", 3000, "--json", tmp_path / "out.json")
    result = cli("recommend", *problem, *options)
    results = FORMAT.read_record(tmp_path / "out.json")
    ranked = {measurement.name for measurement in results.ranking}
    assert result.exit_code == 0
    assert ranked > {"sinkspec fused (numpy, eager)", "sinkspec native (numpy, eager)"}
    statuses = {measurement.name: measurement.status for measurement in results.unranked}
    assert statuses["textbook matmul (numpy, eager)"] is Status.WRONG
    assert results.snippet in result.output


def create_measurement(backend, mode, seconds, first_call_seconds=0.0, engine="fused"):
    samples = [seconds * factor for factor in (0.99, 1, 1.01, 1, 1)]
    return Measurement.from_implementation(
        create_sinkspec_implementation(backend, engine, mode),
        device="cpu",
        samples=samples,
        seconds=estimate_median(samples),
        first_call_seconds=first_call_seconds,
    )


def test_clear_winner_and_break_even_calls():
    measurements = [
        create_measurement("jax", "eager", 3.0),
        create_measurement("jax", "compiled", 1.0, first_call_seconds=21.0),
        create_measurement("torch", "eager", 2.0),
        create_measurement("torch", "compiled", 2.0, first_call_seconds=9.0),
    ]
    results = rank_measurements(workloads.build_single(), measurements, {})
    assert (results.is_tie, results.choice) == (False, "sinkspec fused (jax, compiled) on cpu")
    assert [each.break_even_calls for each in results.ranking] == [10, None, "never", None]


@pytest.mark.parametrize(("numpy_seconds", "torch_seconds"), [(1.0, 1.05), (1.05, 1.0)])
def test_tie_is_broken_by_preference_order(numpy_seconds, torch_seconds):
    times = {"numpy": numpy_seconds, "torch": torch_seconds, "jax": 2.0}
    measurements = [create_measurement(name, "eager", seconds) for name, seconds in times.items()]
    results = rank_measurements(workloads.build_single(), measurements, {})
    assert (results.is_tie, len(results.fastest)) == (True, 2)
    assert "numpy" in results.choice


@pytest.mark.parametrize(
    ("backend", "mode"), [(name, mode) for name in registry.BUILT_IN for mode in get_modes(name)]
)
def test_snippet_computes_correct_plan(backend, mode):
    task = Task("sinkhorn", (COST,), {"eps": 0.1}, weights={"a": np.arange(1, 6, dtype=np.float32)})
    engine = "native" if backend == "tensorflow" else "fused"
    code = build_snippet(task, create_measurement(backend, mode, 1.0, engine=engine))
    namespace = task.named_arrays
    exec(code.replace("fullgraph=True", "fullgraph=True, backend='eager'"), namespace)
    plan = load_driver(backend).to_numpy(namespace["result"].plan)
    assert Verifier(task).compute_error_ratio(Output(plan)) <= 1


@pytest.mark.parametrize("op", workloads.OPERATIONS)
def test_numpy_gradient_snippet_runs(op):
    eps = 0.5 if op in ("sinkhorn", "align") else None
    task = Task.from_call(load_user_call(op, UserData("3x5x4"), eps), backward=True)
    namespace = task.named_arrays
    exec(build_snippet(task, create_measurement("numpy", "eager", 1.0, engine="native")), namespace)
    assert namespace["gradients"][0].shape == (3, 5, 4)


@pytest.mark.parametrize(
    ("flags", "backward", "options"),
    [
        (["--sweeps", 3], False, {"sweeps": 3}),
        (["--grad", "--sweeps", 3], True, {"sweeps": 3}),
        (["--sweeps", 3, "--grad"], True, {"sweeps": 3}),
        (["--grad", "fixed_plan"], True, {"grad": "fixed_plan"}),
    ],
)
def test_sweeps_and_grad_describe_a_verified_task(cli, monkeypatch, flags, backward, options):
    tasks = []

    def rank_native_engine(task, *_):
        tasks.append(task)
        implementation = create_sinkspec_implementation("numpy", "native")
        benchmark = prepare_benchmark(implementation, Verifier(task), LocalExecutor())
        time_benchmarks([benchmark], TimingConfig(round_count=1))
        return rank_measurements(task, [benchmark.measurement], {})

    monkeypatch.setattr(run, "recommend_backend", rank_native_engine)
    result = cli("recommend", "--op", "sinkhorn", "--shape", "3x5x4", "--eps", 0.02, *flags)
    assert result.exit_code == 0
    assert (tasks[0].backward, tasks[0].options) == (backward, {"eps": 0.02} | options)
    assert all(f"{name}=" in result.output for name in options)
