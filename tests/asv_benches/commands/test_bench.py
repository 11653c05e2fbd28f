"""`sinkspec bench`, its speedups and its targets."""

import sys
from types import SimpleNamespace

import pytest

import sinkspec
from sinkspec.asv_benches.commands.bench import scaling, targets
from sinkspec.asv_benches.commands.bench.comparison import compute_speedups
from sinkspec.asv_benches.commands.bench.results import FORMAT, WorkloadComparison
from sinkspec.asv_benches.commands.bench.run import BenchOptions, run_benchmarks
from sinkspec.asv_benches.measurement.implementation import create_sinkspec_implementation
from sinkspec.asv_benches.measurement.results import Measurement, Speedup, Speedups, Status
from sinkspec.asv_benches.measurement.statistics import Estimate
from sinkspec.backends.registry import load_driver

BENCH_SINGLE = ("bench", "-w", "single", "-b", "numpy")


def test_workload_is_verified_timed_printed_and_stored(cli, tmp_path):
    result = cli(*BENCH_SINGLE, "--json", tmp_path / "bench.json", "--verbose")
    results = FORMAT.read_record(tmp_path / "bench.json")
    (comparison,) = results.comparisons
    timed = [measurement for measurement in comparison.measurements if measurement.samples]
    assert result.exit_code == 0
    assert results.complete
    assert {each.library for each in timed} >= {"sinkspec", "textbook", "POT"}
    assert {each.variant for each in timed if each.is_sinkspec} == {"auto", "fused", "native"}
    assert all(each.error_ratio <= 1 for each in timed)
    assert [target.goal for target in results.targets] == [2, 1, 2]
    assert "No baselines were run on torch, jax, tensorflow" in result.words


def test_wrong_output_is_not_timed_and_exits_1(cli, monkeypatch, tmp_path):
    correct, path = sinkspec.sinkhorn, tmp_path / "bench.json"
    monkeypatch.setattr(sinkspec, "sinkhorn", lambda cost, eps, engine: correct(cost, eps=2 * eps))
    result = cli(*BENCH_SINGLE, "-e", "auto", "--rivals-on", "none", "--json", path)
    results = FORMAT.read_record(path)
    (measurement,) = results.comparisons[0].measurements
    assert result.exit_code == 1
    assert (measurement.status, measurement.seconds) == (Status.WRONG, None)
    assert {target.status for target in results.targets} == {"missed"}


def test_interrupted_run_saves_finished_workloads(tmp_path):
    def interrupt_second_step(done, total, label):
        if done == 1:
            raise KeyboardInterrupt

    options = BenchOptions(["numpy"], ["single", "loss"], ["native"], baseline_backends=[])
    (tmp_path / "bench.json").write_text("an earlier result")
    with pytest.raises(KeyboardInterrupt):
        run_benchmarks(options, tmp_path / "bench.json", interrupt_second_step)
    results = FORMAT.read_record(tmp_path / "bench.partial.json")
    assert [comparison.workload for comparison in results.comparisons] == ["single"]
    assert not results.complete
    assert (tmp_path / "bench.json").read_text() == "an earlier result"


def test_growth_is_verified_and_timed(cli, tmp_path):
    result = cli(*BENCH_SINGLE, "-e", "native", "--part", "growth", "--json", tmp_path / "out")
    (growth,) = FORMAT.read_record(tmp_path / "out").growth
    assert result.exit_code == 0
    assert "ten times the size" in result.words
    assert (growth.status, len(growth.seconds)) == (Status.TIMED, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-w", "[red]x"], "no workload '[red]x'; choose from prompts"),
        (["-e", "x"], "no engine 'x'"),
        (["-b", "x"], "no backend 'x'"),
        (["--rivals-on", "x"], "no backend 'x'"),
        (["--part", "x"], "no part 'x'"),
        (["--device", "x"], "no device 'x'"),
        (["--json", "."], "it is a directory"),
        (["-b", "numpy", "-w", "align-exact", "--part", "growth"], "nothing to measure"),
    ],
)
def test_invalid_arguments(cli, arguments, message):
    result = cli("bench", *arguments)
    assert result.exit_code == 2
    assert message in result.words


def test_cuda_without_gpu_exits_2(cli, monkeypatch):
    monkeypatch.setattr(load_driver("numpy"), "devices", lambda: ["cpu"])
    result = cli(*BENCH_SINGLE, "--device", "cuda")
    assert result.exit_code == 2
    assert "needs a GPU" in result.words


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_backward_memory_is_independent_of_iteration_count():
    result = scaling.measure_backward_memory("numpy", "native", "cpu")
    assert result.iterations[1] > 10 * result.iterations[0]
    assert 0 < result.memory_bytes[1] <= targets.SIZE_TOLERANCE * result.memory_bytes[0]


def test_speedups_use_fastest_baseline_of_each_group():
    def create_timed(name, kind, backend, seconds):
        times = {"samples": [seconds] * 3, "seconds": Estimate.from_exact(seconds)}
        return Measurement(name=name, kind=kind, backend=backend, **times)

    def create_untimed_library(name, status, seconds):
        return Measurement(
            name=name, kind="library", backend="numpy", status=status, calibration_seconds=seconds
        )

    def create_speedup(baseline, ratio, is_lower_bound=False):
        ratio = Estimate.from_exact(ratio)
        return Speedup(baseline=baseline, ratio=ratio, is_lower_bound=is_lower_bound)

    baselines = [
        create_timed("torch loop", "loop", "torch", 2.0),
        create_timed("loop", "loop", "numpy", 3.0),
        create_timed("slower loop", "loop", "numpy", 4.0),
        create_untimed_library("wrong", Status.WRONG, 0.1),
        create_untimed_library("extrapolated", Status.TOO_SLOW, 40.0),
    ]
    speedups = compute_speedups(create_timed("sinkspec", "sinkspec", "numpy", 1.0), baselines)
    assert speedups.any_baseline == create_speedup("torch loop", 2)
    assert speedups.same_framework == create_speedup("loop", 3)
    assert speedups.same_framework_library == create_speedup("extrapolated", 20, True)


def evaluate_statuses(
    engine="auto",
    backend="numpy",
    workload="prompts",
    ratio=(20, 16, 25),
    is_lower_bound=False,
    device="cpu",
    **fields,
):
    speedup = ratio and Speedup(baseline="b", ratio=Estimate(*ratio), is_lower_bound=is_lower_bound)
    speedups = Speedups(
        any_baseline=speedup, same_framework=speedup, same_framework_library=speedup
    )
    implementation = create_sinkspec_implementation(backend, engine)
    comparison = WorkloadComparison(
        workload=workload,
        op="sinkhorn",
        shape=[1000, 1000],
        dtype="float32",
        backward=False,
        measurements=[Measurement.from_implementation(implementation, speedups=speedups, **fields)],
    )
    results = SimpleNamespace(
        device=device, comparisons=[comparison], backward_memory=[], growth=[], startup={}
    )
    return {target.group: target.status for target in targets.evaluate_targets(results)}


def test_gpu_headline_target_applies_to_triton_engine():
    statuses = evaluate_statuses("fused", "torch", ratio=(6, 5.5, 7), device="cuda")
    assert statuses == {"headline": "met"}


@pytest.mark.parametrize(
    ("arguments", "group", "expected"),
    [
        ({}, "headline", "met"),
        ({"ratio": (16, 14, 18)}, "headline", "unclear"),
        ({"ratio": (14, 12, 16)}, "headline", "missed"),
        ({"ratio": (14, 12, 16)}, "framework", "met"),
        ({"ratio": (14, 12, 16), "is_lower_bound": True}, "headline", "unclear"),
        ({"ratio": None}, "headline", "not measured"),
        ({"status": Status.FAILED}, "headline", "missed"),
        ({"engine": "native", "ratio": (1.5, 1.4, 1.6)}, "native", "missed"),
        ({"workload": "align-exact", "ratio": (2.5, 2.4, 2.6)}, "training", "missed"),
        ({"engine": "fused", "memory_bytes": 5e6}, "memory", "met"),
        ({"engine": "fused", "memory_bytes": 7e6}, "memory", "missed"),
        ({"engine": "fused", "memory_bytes": 0}, "memory", "not measured"),
    ],
)
def test_target_status(arguments, group, expected):
    assert evaluate_statuses(**arguments)[group] == expected
