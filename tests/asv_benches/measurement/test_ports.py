"""Ports in the pipeline: their conventions, their caches, and what is inside the timer."""

import itertools

import pytest

from sinkspec.asv_benches.commands.recommend import replacement
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.pipeline import prepare_benchmark
from sinkspec.asv_benches.measurement.ports.call import create_port_implementation
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.backends.registry import load_driver

PROBLEM = {"shape": "3x7x5", "eps": 0.1}


def create_verifier(selection, backward=False):
    ((name, task),) = selection.build_tasks({}).items()
    return selection.create_verifier(name, task, backward)


def prepare_port(selection, backward=False, device="cpu"):
    port = create_port_implementation(selection.port, selection.framework, "eager")
    return prepare_benchmark(port, create_verifier(selection, backward), LocalExecutor(device))


def assert_timed(benchmark):
    benchmark.measure_sample(0.001)
    measurement = benchmark.measurement
    assert (measurement.status, measurement.note, len(measurement.samples)) == (Status.TIMED, "", 1)


@pytest.mark.parametrize("shape", ["7x5", "3x7x5", "2x3x7x5"])
@pytest.mark.parametrize("name", ["solve_single", "solve_batch", "solve_value"])
def test_undeclared_port_is_called_with_the_rank_it_accepts(select_port, name, shape):
    assert_timed(prepare_port(select_port("numpy", name, shape=shape, eps=0.1)))


@pytest.mark.parametrize(
    ("framework", "name", "flags"),
    [
        ("numpy", "assign_scores", {"shape": "2x9x4"}),
        ("numpy", "normalize_in_place", {"shape": "6x6"}),
        ("numpy", "solve_plan", PROBLEM | {"sweeps": 60}),
        ("numpy", "add_constant", PROBLEM),
        ("torch", "solve_single", PROBLEM),
        ("torch", "iterate_in_log_domain", {"shape": "3x7x5"}),
        ("torch", "PointDistance", {"shape": "3x7x2,3x5x2"}),
        ("torch", "sum_triplet_losses", {"shape": "9x4"}),
    ],
)
def test_port_and_its_replacement_are_verified_and_timed(select_port, framework, name, flags):
    selection = select_port(framework, name, **flags)
    own = replacement.create_replacement_implementation(selection, framework, "native")
    for backward in (False, True) if framework == "torch" else (False,):
        assert_timed(prepare_port(selection, backward))
        verifier = create_verifier(selection, backward)
        verifier = replacement.create_replacement_verifier(selection, verifier)
        assert_timed(prepare_benchmark(own, verifier, LocalExecutor()))


def test_wrong_gradient_is_not_timed(select_port):
    selection = select_port("torch", "detach_scalings", shape="3x7x5")
    assert_timed(prepare_port(selection))
    benchmark = prepare_port(selection, backward=True)
    assert benchmark.measurement.status is Status.WRONG
    assert benchmark.error_ratios["plan"] <= 1 < benchmark.error_ratios["gradient"]


def test_standard_workloads_are_adapted_to_the_domain(select_port):
    square = TrackedCode(selection=select_port("numpy", "normalize_in_place")).build_tasks()
    assert [task.problem_shape for task in square.values()] == [
        (65, 49, 49),
        (8, 49, 49),
        (1, 49, 49),
        (4096, 4, 4),
        (1, 512, 512),
    ]
    assert {(task.dtype, task.options["sweeps"]) for task in square.values()} == {("float64", 5)}
    selection = select_port("numpy", "assign_scores")
    single = TrackedCode(selection=selection).build_tasks()
    assert {(task.batch_shape, task.options["eps"]) for task in single.values()} == {((), 0.05)}
    assert selection.create_verifier("sinkhorn", single["sinkhorn"], backward=True) is None


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("normalize_in_place", {"shape": "6x5"}, "only square problems"),
        ("normalize_in_place", {"dtype": "float32"}, "accepts only float64"),
        ("assign_scores", {"shape": "6x5", "eps": 0.1}, "solves only at eps 0.05"),
        ("assign_scores", {"eps": 0.1}, "solves only at eps 0.05"),
    ],
)
def test_problem_outside_the_domain_is_rejected(select_port, name, flags, message):
    with pytest.raises(MeasurementError, match=message):
        TrackedCode(selection=select_port("numpy", name, **flags)).build_tasks()


@pytest.mark.parametrize("backward", [False, True])
def test_conversions_are_outside_the_timer(select_port, backward):
    benchmark = prepare_port(select_port("torch", "iterate_in_log_domain", **PROBLEM), backward)
    port = benchmark.call._call.bound.port
    port.convert_arrays = port.convert_named_outputs = port.convert_outputs = None
    assert_timed(benchmark)


def test_overwritten_argument_is_the_same_in_every_call(select_port):
    call = prepare_port(select_port("numpy", "normalize_in_place", shape="6x6")).call._call
    first, second = (call()[0]["plan"].copy() for _ in range(2))
    assert (first == second).all()


@pytest.mark.parametrize("name", ["solve_into_buffer", "SingleUseSolver.solve"])
def test_port_with_harmless_state_is_timed(select_port, name):
    assert_timed(prepare_port(select_port("numpy", name, **PROBLEM)))


def test_plan_that_does_not_depend_on_the_cost_is_not_taken_for_cached(select_port):
    assert_timed(prepare_port(select_port("numpy", "solve_plan", shape="4x1", eps=0.1)))


def test_periodic_preemption_is_not_taken_for_a_cache(select_port, monkeypatch):
    times = itertools.cycle([1e-3, 4e-3])
    monkeypatch.setattr(timing, "time_call", lambda call: next(times))
    monkeypatch.setattr(timing, "time_call_without_preemption", timing.time_call)
    assert_timed(prepare_port(select_port("numpy", "solve_plan", **PROBLEM)))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("cache_first_result", "returned the same result after its inputs had changed"),
        ("cache_by_shape", "returned the same result after its inputs had changed"),
        ("cache_by_address", "returned the same result after its inputs had changed"),
        ("cache_scalings_by_address", "its result was out of date"),
        ("cache_by_values", "reuses an earlier result"),
    ],
)
def test_cached_result_gets_no_time(select_port, name, reason):
    benchmark = prepare_port(select_port("numpy", name, **PROBLEM))
    assert (benchmark.call, benchmark.measurement.status) == (None, Status.WRONG)
    assert reason in benchmark.measurement.note


@pytest.mark.parametrize("backward", [False, True])
def test_whole_gpu_is_synchronized_inside_the_timer(select_port, monkeypatch, backward):
    """The tensors stay on the CPU. `torch.cuda.synchronize` waits for every stream."""
    import torch

    driver, events = load_driver("torch"), []
    to_array, time_call = driver.to_array, timing.time_call
    monkeypatch.setattr(driver, "to_array", lambda x, dtype=None, device="": to_array(x, dtype))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("synchronize"))
    selection = select_port("torch", "iterate_in_log_domain", **PROBLEM)
    benchmark = prepare_port(selection, backward, "cuda")
    bound = benchmark.call._call.bound
    (function,) = bound.functions
    bound.functions = [lambda arguments: events.append("port") or function(arguments)]

    def record_timer(call):
        events.append("start")
        seconds = time_call(call)
        events.append("stop")
        return seconds

    monkeypatch.setattr(timing, "time_call", record_timer)
    events.clear()
    assert_timed(benchmark)
    assert events == ["start", "port", "synchronize", "stop"] * max(1, events.count("start"))
