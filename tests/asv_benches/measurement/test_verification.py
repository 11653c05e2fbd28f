"""Only outputs within the spec's bounds pass verification."""

from dataclasses import replace

import numpy as np
import pytest

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.bench import scaling
from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement.executor import LocalExecutor
from sinkspec.asv_benches.measurement.implementation import create_sinkspec_implementation
from sinkspec.asv_benches.measurement.task import Output, Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.spec import transport


def compute_output(task):
    implementation = create_sinkspec_implementation("numpy", "native")
    return LocalExecutor().build_call(task, implementation).run_once().output


@pytest.mark.parametrize(
    ("name", "shape", "eps"),
    [
        ("prompts", (3200, 49, 4), 0.1),
        ("prompts-large", (10_000, 196, 4), 0.1),
        ("prompts-sharp", (3200, 49, 4), 0.01),
        ("single", (49, 4), 0.1),
        ("mixing", (65_536, 4, 4), 1),
        ("pairs", (64, 196, 196), 0.05),
        ("colours", (2048, 2048), 0.05),
        ("colours-sharp", (2048, 2048), 0.002),
        ("loss", (10**6,), None),
    ],
)
def test_workload_shapes_and_eps(name, shape, eps):
    task = workloads.SPEED[name]()
    assert (task.problem_shape, task.options.get("eps"), task.dtype) == (shape, eps, "float32")


@pytest.mark.parametrize("op", workloads.OPERATIONS)
def test_correct_outputs_pass_and_perturbed_outputs_fail(op):
    task = workloads.OPERATIONS[op]()
    task = replace(task, arrays=tuple(x[:8, :12] if x.ndim == 3 else x[:8] for x in task.arrays))
    for directed_task in (task.to_forward(), task.to_backward()):
        verifier, output = Verifier(directed_task), compute_output(directed_task)
        assert verifier.compute_error_ratio(output) <= 1
        assert verifier.compute_error_ratio(output._replace(value=1.01 * output.value)) > 1
        assert verifier.compute_error_ratio(output._replace(value=np.nan * output.value)) == np.inf
        assert verifier.compute_error_ratio(output._replace(value=np.zeros(3))) == np.inf
    *others, last = output.gradients
    assert verifier.compute_error_ratio(output._replace(gradients=(*others, 1.02 * last))) > 1
    assert verifier.compute_error_ratio(output._replace(gradients=tuple(others))) == np.inf


def test_plan_with_correct_marginals_and_wrong_eps_fails():
    task = workloads.build_colours(32)
    other = transport.sinkhorn(task.arrays[0], eps=1.1 * task.options["eps"]).plan
    assert Verifier(task).compute_error_ratio(Output(other)) > 1


def test_fixed_plan_gradient_fails_as_exact_gradient():
    exact, fixed = (workloads.build_training_step(grad, 2, 3) for grad in ("exact", "fixed_plan"))
    assert (
        Verifier(fixed).compute_error_ratio(compute_output(fixed))
        <= 1
        < Verifier(exact).compute_error_ratio(compute_output(fixed))
    )


def test_any_optimal_linear_program_plan_passes():
    verifier = Verifier(Task("sinkhorn", (np.array([[0, 0, 1.0]] * 2 + [[1, 1, 0]]),), {"eps": 0}))
    errors = [
        verifier.compute_error_ratio(Output(np.eye(3)[o] / 3))
        for o in ([0, 1, 2], [1, 0, 2], [2, 1, 0])
    ]
    assert [error <= 1 for error in errors] == [True, True, False]


def test_data_without_solution_raises():
    task = Task("sinkhorn", (np.array([[np.nan, 1], [1, 0]]),), {"eps": 0.1})
    with pytest.raises(MeasurementError, match="INVALID_COST"):
        Verifier(task).compute_error_ratio(Output(np.eye(2)))


def test_cached_reference_is_keyed_on_data(cache_directory, monkeypatch):
    first, second = workloads.build_colours(16), workloads.build_colours(16, eps=0.5)
    for task in (first, second):
        assert Verifier(task, "entry").compute_error_ratio(compute_output(task)) <= 1
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:200])
    assert Verifier(second, "entry").compute_error_ratio(compute_output(second)) <= 1
    monkeypatch.delattr(transport, "solve_problem")
    assert Verifier(second, "entry").compute_error_ratio(compute_output(second)) <= 1


@pytest.mark.parametrize(
    "task", [workloads.build_single(), workloads.build_mixing(5), workloads.build_loss(7)]
)
def test_tiled_task_contains_ten_copies(task):
    tiled = scaling.TiledVerifier(Verifier(task)).task
    assert tiled.arrays[0].size == 10 * task.arrays[0].size
    errors = [
        Verifier(task).compute_error_ratio(copy)
        for copy in scaling.split_tiled_output(compute_output(tiled))
    ]
    assert len(errors) == 10
    assert max(errors) <= 1
