"""Lists the baselines of a task as `Implementation`s."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from sinkspec.asv_benches.baselines import libraries, naive_loops
from sinkspec.asv_benches.measurement.framework_functions import (
    FRAMEWORKS,
    ArrayFunction,
    FrameworkFunctions,
    compute_cost,
    compute_transport_cost,
    load_framework_functions,
)
from sinkspec.asv_benches.measurement.implementation import Implementation
from sinkspec.asv_benches.measurement.task import BoundCall, DeviceInputs, Task

# The library name under which hand-written code is stored in results.
_NAIVE_LOOP = "textbook"


def _has_fixed_plan_gradient(task: Task) -> bool:
    return task.backward and task.options.get("grad") == "fixed_plan"


def _build_loop_solver(
    loop: Callable[..., Any], inputs: DeviceInputs, sweeps: np.ndarray
) -> ArrayFunction:
    xp = load_framework_functions(inputs.driver.name)
    return partial(loop, xp, eps=inputs.task.options["eps"], sweeps=int(sweeps.max()))


def _build_transport_call(
    build_solver: libraries.SolverBuilder, mode: str, inputs: DeviceInputs, sweeps: np.ndarray
) -> BoundCall:
    """The whole task around a solver. For `align` with a fixed plan, this is PLOT's recipe."""
    task, xp = inputs.task, load_framework_functions(inputs.driver.name)
    compute_plan, is_plan_fixed = build_solver(inputs, sweeps), _has_fixed_plan_gradient(task)
    *batch_shape, row_count, column_count = task.problem_shape

    def compute_outputs(*arrays: Any) -> tuple[Any]:
        cost = flat_cost = compute_cost(xp, *arrays)
        if len(batch_shape) > 1:
            flat_cost = xp.reshape(cost, (-1, row_count, column_count))
        plan = compute_plan(xp.detach(flat_cost) if is_plan_fixed else flat_cost)
        return (compute_transport_cost(xp, plan, cost) if task.backward else plan,)

    return inputs.build_call(compute_outputs, mode)


def _build_softplus_call(xp: FrameworkFunctions, mode: str, inputs: DeviceInputs) -> BoundCall:
    pair_count = len(inputs.task.arrays[0])
    return inputs.build_call(lambda x, y: (xp.sum_all(xp.softplus(x - y)) / pair_count,), mode)


def _build_closed_form_call(xp: FrameworkFunctions, mode: str, inputs: DeviceInputs) -> BoundCall:
    pair_count = len(inputs.task.arrays[0])

    def compute_outputs(x: Any, y: Any) -> Any:
        difference = x - y
        value = (xp.sum_all(xp.softplus(difference)) / pair_count,)
        if not inputs.task.backward:
            return value
        gradient = xp.sigmoid(difference) * (1 / pair_count)
        return value, (gradient, -gradient)

    return inputs.bind_arguments(inputs.driver.compile(compute_outputs, mode), *inputs.arrays)


def _get_fast_modes(backend: str, device: str) -> tuple[str, ...]:
    if backend == "torch" and device != "cpu":
        return ("eager", "compiled")
    return {"jax": ("compiled",), "tensorflow": ("graph", "compiled")}.get(backend, ("eager",))


def _iterate_loss_baselines(backend: str, device: str) -> Iterator[Implementation]:
    xp = load_framework_functions(backend)
    for mode in _get_fast_modes(backend, device):
        build_call = partial(_build_closed_form_call, xp, mode)
        yield Implementation("loop", _NAIVE_LOOP, "closed form", backend, mode, build_call)
        if backend == "numpy":
            from scipy.special import expit

            with_scipy = xp._replace(softplus=partial(np.logaddexp, 0), sigmoid=expit)
            build_call = partial(_build_closed_form_call, with_scipy, mode)
            yield Implementation("library", "SciPy", "expit", backend, mode, build_call)
        else:
            build_call = partial(_build_softplus_call, xp, mode)
            yield Implementation("library", backend, "softplus", backend, mode, build_call)


def _iterate_loop_baselines(task: Task, backend: str, device: str) -> Iterator[Implementation]:
    library = "PLOT recipe" if task.op == "align" else _NAIVE_LOOP
    for formulation, loops in naive_loops.FORMULATIONS.items():
        for (variant, loop), mode in product(loops.items(), _get_fast_modes(backend, device)):
            if task.batch_shape or variant not in naive_loops.BATCH_LAST_VARIANTS:
                build_call = partial(_build_transport_call, partial(_build_loop_solver, loop), mode)
                yield Implementation(
                    "loop", library, variant, backend, mode, build_call, formulation=formulation
                )


def _iterate_library_baselines(task: Task, backend: str) -> Iterator[Implementation]:
    for solver in libraries.list_library_solvers(backend, task.backward):
        yield Implementation(
            kind="library",
            library=solver.library.name,
            variant=solver.variant,
            backend=backend,
            mode=solver.library.mode,
            build_call=partial(_build_transport_call, solver.build_solver, solver.library.mode),
            columns_first=solver.columns_first,
            is_batched=solver.is_batched,
        )


def has_baselines(task: Task) -> bool:
    is_entropic = task.op in ("sinkhorn", "align") and bool(task.options.get("eps"))
    return is_entropic or task.op == "distance_ratio_loss"


def list_baselines(task: Task, backend: str, device: str = "cpu") -> list[Implementation]:
    """The baselines that can attempt `task` on a framework, the likely fastest first."""
    if backend not in FRAMEWORKS or not has_baselines(task):
        return []
    if task.op == "distance_ratio_loss":
        return list(_iterate_loss_baselines(backend, device))
    if task.backward and backend == "numpy":
        return []
    is_plan_fixed = _has_fixed_plan_gradient(task)
    use_loops = (is_plan_fixed or not task.backward) and not task.weights
    use_libraries = not (is_plan_fixed and use_loops)
    return [
        *(_iterate_loop_baselines(task, backend, device) if use_loops else ()),
        *(_iterate_library_baselines(task, backend) if use_libraries else ()),
    ]
