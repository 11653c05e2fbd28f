"""POT, OTT and GeomLoss in their fastest form: compiled where possible, with no stopping test.

`conformance.adapters` instead runs these libraries as their users do.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from sinkspec.asv_benches.measurement.framework_functions import (
    ArrayFunction,
    load_framework_functions,
)
from sinkspec.asv_benches.measurement.task import DeviceInputs

# From the inputs and a sweep count per problem, to a function that maps a cost of shape (B, M, N)
# or (M, N) to its plan.
SolverBuilder = Callable[[DeviceInputs, np.ndarray], ArrayFunction]


class Library(NamedTuple):
    name: str
    import_name: str
    frameworks: tuple[str, ...]
    mode: str


# POT and GeomLoss branch on array values, so they cannot be compiled.
_POT = Library("POT", "ot", ("numpy", "torch", "jax", "tensorflow"), "eager")
_OTT = Library("OTT", "ott", ("jax",), "compiled")
_GEOMLOSS = Library("GeomLoss", "geomloss", ("numpy", "torch"), "eager")


class LibrarySolver(NamedTuple):
    library: Library
    variant: str
    build_solver: SolverBuilder
    columns_first: bool = False
    is_batched: bool = True


def list_missing_libraries(backends: Sequence[str]) -> list[str]:
    return [
        library.name
        for library in (_POT, _OTT, _GEOMLOSS)
        if set(library.frameworks) & set(backends) and not find_spec(library.import_name)
    ]


def _accept_unbatched(solve: ArrayFunction) -> ArrayFunction:
    return lambda cost: solve(cost) if len(cost.shape) == 3 else solve(cost[None])[0]


def _add_numpy_methods(backend: str) -> AbstractContextManager[Any]:
    """POT needs `T` and `reshape` on tensors. TensorFlow's NumPy mode slows every operator."""
    if backend != "tensorflow":
        return nullcontext()
    tf = import_module("tensorflow")

    def reshape_tensor(tensor: Any, *shape: Any) -> Any:
        return tf.reshape(tensor, np.ravel(shape))

    return patch.multiple(tf.Tensor, create=True, T=property(tf.transpose), reshape=reshape_tensor)


def _build_pot_solver(method: str, inputs: DeviceInputs, sweeps: np.ndarray) -> ArrayFunction:
    solve = partial(import_module("ot").sinkhorn, method=method, stopThr=0, warn=False)
    eps, stack = inputs.task.options["eps"], load_framework_functions(inputs.driver.name).stack
    problems = list(zip(*inputs.build_marginals(), sweeps.tolist(), strict=True))
    numpy_methods = _add_numpy_methods(inputs.driver.name)

    def compute_plans(cost: Any) -> Any:
        costs = [cost] if len(cost.shape) == 2 else cost
        with numpy_methods:
            plans = [
                solve(a, b, c, eps, numItermax=sweep_count)
                for c, (a, b, sweep_count) in zip(costs, problems, strict=True)
            ]
        return plans[0] if len(cost.shape) == 2 else stack(plans)

    return compute_plans


def _build_pot_batch_solver(method: str, inputs: DeviceInputs, sweeps: np.ndarray) -> ArrayFunction:
    def match_scaling_dtype(array: Any) -> Any:
        """POT's "sinkhorn" starts from float64 scalings, and TensorFlow does not promote."""
        needs_float64 = (method, inputs.driver.name) == ("sinkhorn", "tensorflow")
        return import_module("tensorflow").cast(array, "float64") if needs_float64 else array

    a, b = map(match_scaling_dtype, inputs.build_marginals())
    options = {"max_iter": int(sweeps.max()), "tol": 0, "method": method, "grad": "autodiff"}
    solve = partial(import_module("ot").solve_batch, reg=inputs.task.options["eps"], **options)

    def compute_plans(cost: Any) -> Any:
        plan = solve(match_scaling_dtype(cost), a=a, b=b).plan
        needs_cast = inputs.driver.name == "tensorflow" and plan.dtype != cost.dtype
        return import_module("tensorflow").cast(plan, cost.dtype) if needs_cast else plan

    return _accept_unbatched(compute_plans)


def _build_geomloss_solver(inputs: DeviceInputs, sweeps: np.ndarray) -> ArrayFunction:
    solve, (a, b) = import_module("geomloss.ot").solve_batch, inputs.build_marginals()
    options = {"reg": inputs.task.options["eps"], "a": a, "b": b, "max_iter": int(sweeps.max())}
    return _accept_unbatched(lambda cost: solve(cost, **options).plan)


def _build_ott_solver(
    lse_mode: bool, unrolled: bool, inputs: DeviceInputs, sweeps: np.ndarray
) -> ArrayFunction:
    import jax
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.implicit_differentiation import ImplicitDiff
    from ott.solvers.linear.sinkhorn import Sinkhorn

    sweep_count, (a, b) = int(sweeps.max()), inputs.build_marginals()
    # With its default ridge and tolerance, its linear solve returns NaN in float32.
    linear_solve = {"ridge_kernel": 1e-2, "ridge_identity": 1e-7, "rtol": 1e-4}
    implicit = None if unrolled else ImplicitDiff(solver_kwargs=linear_solve)
    counts = dict.fromkeys(("min_iterations", "max_iterations", "inner_iterations"), sweep_count)
    solver = Sinkhorn(lse_mode=lse_mode, implicit_diff=implicit, **counts)

    def compute_plan(cost: Any, a: Any, b: Any) -> Any:
        geometry = Geometry(cost_matrix=cost, epsilon=inputs.task.options["eps"])
        return solver(LinearProblem(geometry, a, b)).matrix

    if not inputs.task.weights:  # OTT's own uniform weights are constants that XLA folds
        uniform = partial(compute_plan, a=None, b=None)
        return lambda cost: jax.vmap(uniform)(cost) if cost.ndim == 3 else uniform(cost)
    return _accept_unbatched(lambda cost: jax.vmap(compute_plan)(cost, a, b))


def _iterate_solvers(backward: bool) -> Iterator[LibrarySolver]:
    for variant, lse_mode in (("scaling", False), ("log domain", True)):
        implicit, unrolled = (partial(_build_ott_solver, lse_mode, flag) for flag in (False, True))
        yield LibrarySolver(_OTT, variant, implicit, columns_first=True)
        if backward:
            yield LibrarySolver(_OTT, f"{variant}, unrolled", unrolled, columns_first=True)
    for batch_method, method in (("sinkhorn", "sinkhorn"), ("log_sinkhorn", "sinkhorn_log")):
        batched = partial(_build_pot_batch_solver, batch_method)
        yield LibrarySolver(_POT, f"solve_batch {batch_method}", batched)
        unbatched = partial(_build_pot_solver, method)
        yield LibrarySolver(_POT, method, unbatched, columns_first=True, is_batched=False)
    if not backward:  # GeomLoss's plan has no true derivative
        yield LibrarySolver(_GEOMLOSS, "solve_batch", _build_geomloss_solver)


def list_library_solvers(backend: str, backward: bool) -> list[LibrarySolver]:
    """The installed solvers for a framework, the likely fastest first."""
    return [
        solver
        for solver in _iterate_solvers(backward)
        if backend in solver.library.frameworks and find_spec(solver.library.import_name)
    ]
