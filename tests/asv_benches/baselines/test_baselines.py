"""The baselines are correct, and are given the smallest sweep counts at which they are."""

import math
from dataclasses import replace

import numpy as np
import pytest

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.baselines import calibration
from sinkspec.asv_benches.baselines.catalog import list_baselines
from sinkspec.asv_benches.baselines.selection import CallLimits, select_baselines
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.backends import registry
from sinkspec.spec import transport
from sinkspec.spec.problem import build_problem


def build_small_task(eps, cost_offset=0):
    task = workloads.build_prompts(1, eps=eps)
    return replace(task, arrays=(task.arrays[0][:3] + cost_offset,))


def compute_errors(task, backend, sweep_count, is_selected=lambda baseline: True):
    executor, verifier, errors = LocalExecutor(), Verifier(task), {}
    for baseline in filter(is_selected, list_baselines(task, backend)):
        if sweep_count:
            baseline = baseline.with_sweeps(np.full(math.prod(task.batch_shape), sweep_count))
        output = executor.build_call(task, baseline).run_once().output
        errors[baseline.name] = verifier.compute_error_ratio(output)
    return errors


@pytest.mark.parametrize("backend", registry.BUILT_IN)
def test_every_baseline_is_correct(backend):
    errors = compute_errors(build_small_task(0.1), backend, 25, lambda b: b.library != "GeomLoss")
    assert len(errors) >= 14
    assert not {name: error for name, error in errors.items() if error > 1}
    assert max(compute_errors(workloads.build_loss(100), backend, None).values()) <= 1


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_geomloss_converges_to_reference(backend):
    # GeomLoss anneals eps until its last sweep, so it needs very many.
    errors = compute_errors(build_small_task(0.5), backend, 2000, lambda b: b.library == "GeomLoss")
    assert max(errors.values()) <= 1


@pytest.mark.parametrize(
    ("grad", "backend", "variant"),
    [
        ("fixed_plan", "torch", "matmul"),
        ("fixed_plan", "tensorflow", "batch last"),
        ("exact", "torch", "solve_batch sinkhorn"),
        ("exact", "jax", "scaling"),
    ],
)
def test_training_baseline_gradients(grad, backend, variant):
    task = workloads.build_training_step(grad, 2, 3)
    assert max(compute_errors(task, backend, 30, lambda b: b.variant == variant).values()) <= 1


@pytest.mark.parametrize("columns_first", [False, True])
def test_plain_sweep_counts_are_minimal(columns_first):
    costs = build_small_task(0.05).arrays[0]
    counts = calibration.count_plain_sweeps(build_problem(costs, eps=0.05), 1e-4, columns_first)
    for cost, count in zip(costs.mT if columns_first else costs, counts.tolist(), strict=True):
        enough, fewer = (transport.sinkhorn(cost, eps=0.05, sweeps=count - i) for i in (0, 1))
        assert enough.residual <= 1e-4 < fewer.residual


@pytest.mark.parametrize("start", [1, 7, 40, 650])
@pytest.mark.parametrize("factor", [0.1, 0.9, 1, 1.1, 2])
def test_search_finds_minimum_count_from_either_side(start, factor):
    expected = math.ceil(start * factor)
    found = calibration.find_minimum_count(lambda n: math.exp(9 * (1 - n / expected)), start)
    assert expected <= found <= expected + start // 50


@pytest.mark.parametrize("error", [math.inf, 50.0])
def test_search_stops_early_without_convergence(error):
    tried = []
    assert calibration.find_minimum_count(lambda count: tried.append(count) or error, 600) is None
    assert len(tried) <= 3


def create_calibrator(task):
    return calibration.BaselineCalibrator(Verifier(task, "workload"), LocalExecutor())


def calibrate_variant(task, variant):
    baseline = next(each for each in list_baselines(task, "numpy") if each.variant == variant)
    limits = calibration.TimeLimits(math.inf, math.inf)
    return create_calibrator(task).calibrate_baseline(baseline, limits).measurement


def test_calibrated_count_is_minimal_even_if_cached_count_fails():
    task = build_small_task(0.1)
    measurement = calibrate_variant(task, "matmul")
    name, count = measurement.name, int(measurement.iterations)
    enough, fewer = (compute_errors(task, "numpy", n)[name] for n in (count, count - 1))
    assert enough <= 1 < fewer
    create_calibrator(task).store_count(name, 2)
    assert calibrate_variant(task, "matmul").iterations == count


def test_underflowing_loop_is_rejected_and_stable_loop_is_not():
    task = build_small_task(0.1, cost_offset=20)
    underflowing = calibrate_variant(task, "matmul")
    assert underflowing.status is Status.WRONG
    assert "not finite" in underflowing.note
    assert calibrate_variant(task, "matmul, row shift").error_ratio <= 1


@pytest.mark.parametrize(("cost_offset", "expected"), [(0, "scaling"), (20, "row shift")])
def test_cheapest_correct_formulation_is_selected(cost_offset, expected):
    task = build_small_task(0.1, cost_offset)
    loops = {each.name: each for each in list_baselines(task, "numpy") if each.formulation}
    limits = CallLimits(max_seconds=math.inf)
    benchmarks = select_baselines(list(loops.values()), Verifier(task), LocalExecutor(), limits)
    assert {loops[b.measurement.name].formulation for b in benchmarks if b.call} == {expected}


def test_baseline_of_a_fixed_sweep_task_runs_those_sweeps():
    task = replace(workloads.build_mixing(3), options={"eps": 1.0, "sweeps": 2})
    loop = list_baselines(task, "numpy")[0]
    (benchmark,) = select_baselines([loop], Verifier(task), LocalExecutor(), CallLimits())
    assert (benchmark.measurement.status, benchmark.measurement.note) == (Status.TIMED, "")
