"""What can be timed on a task, and the implementations that call sinkspec's public functions."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np

from sinkspec.asv_benches.measurement.task import BoundCall, DeviceInputs
from sinkspec.backends import registry

ENGINES = ("auto", "fused", "native")

# The drivers have these too, but loading a driver imports its framework.
_MODES = {
    "torch": ("eager", "compiled"),
    "jax": ("eager", "compiled"),
    "tensorflow": ("eager", "graph", "compiled"),
}

Kind = Literal["sinkspec", "library", "loop", "port"]


class Implementation(NamedTuple):
    """One way to compute a task. Those of sinkspec and of ports can be sent to a worker."""

    kind: Kind
    library: str
    variant: str
    """For sinkspec, the engine."""
    backend: str
    mode: str
    build_call: Callable[..., BoundCall]
    """Accepts `DeviceInputs`. A transport baseline also needs `with_sweeps`."""
    columns_first: bool = False
    is_batched: bool = True
    formulation: str = ""
    """The arithmetic of a naive loop, which loops with other memory layouts share."""

    @property
    def name(self) -> str:
        return f"{self.library} {self.variant} ({self.backend}, {self.mode})"

    def with_sweeps(self, sweeps: np.ndarray) -> "Implementation":
        """Binds a transport baseline's sweep counts, of which there is one per problem."""
        return self._replace(build_call=partial(self.build_call, sweeps=sweeps))


def get_modes(backend: str) -> tuple[str, ...]:
    return _MODES.get(backend, ("eager",))


def get_default_mode(backend: str, engine: str, op: str = "sinkhorn") -> str:
    """The mode in which a framework's users would run this engine for speed."""
    is_training_step = engine == "auto" and op == "align"
    if backend == "tensorflow" and (engine == "native" or is_training_step):
        return "graph"
    return "compiled" if backend == "jax" else "eager"


def build_sinkspec_call(
    inputs: DeviceInputs, engine: str, mode: str, return_iterations: bool = False
) -> BoundCall:
    """Uses only documented names, because in a worker `sinkspec` may be another revision."""
    task = inputs.task
    options = task.options | inputs.weights | {"engine": engine}
    if task.backward and "reverse" not in inputs.driver.derivatives:
        return _build_vjp_call(inputs, options)
    operation = partial(getattr(import_module("sinkspec"), task.op), **options)
    is_transport = task.signature.is_transport

    def compute_outputs(*arrays: Any) -> tuple[Any, ...]:
        result = operation(*arrays)
        if not is_transport:
            return (result,)
        if task.backward:
            return (result.transport_cost,)
        return (result.plan, result.iterations) if return_iterations else (result.plan,)

    return inputs.build_call(compute_outputs, mode)


def _build_vjp_call(inputs: DeviceInputs, options: dict[str, Any]) -> BoundCall:
    """The backward task on a framework without autodiff, through its `_vjp` function."""
    op, backend = inputs.task.op, inputs.driver.name
    vjp = getattr(registry.load_backend(backend), f"{op}_vjp", None)
    if vjp is None:
        raise NotImplementedError(f"{backend} has no gradient of {op}")
    (cotangent,), is_transport = inputs.cotangents, inputs.task.signature.is_transport

    def compute_value_and_gradients(*arrays: Any) -> Any:
        result, pullback = vjp(*arrays, **options)
        if not is_transport:
            return (result,), pullback(cotangent)
        # The gradients in the weights and in eps follow, and are no part of the task.
        return (result.transport_cost,), pullback(transport_cost=cotangent)[: len(arrays)]

    return inputs.bind_arguments(compute_value_and_gradients, *inputs.arrays)


def create_sinkspec_implementation(
    backend: str, engine: str, mode: str | None = None, return_iterations: bool = True
) -> Implementation:
    mode = mode or get_default_mode(backend, engine)
    build_call = partial(
        build_sinkspec_call, engine=engine, mode=mode, return_iterations=return_iterations
    )
    return Implementation("sinkspec", "sinkspec", engine, backend, mode, build_call)
