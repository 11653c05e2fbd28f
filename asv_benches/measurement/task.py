"""The inputs of one call to be measured, on the host and on a framework's device."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.driver import Driver
from sinkspec.conformance.cases.case import OperationCall
from sinkspec.conformance.storage.traits import Traits
from sinkspec.spec.signatures import SIGNATURES, Signature, Sizes

# Takes no arguments, and returns its outputs once the device has computed them.
BoundCall = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class Task:
    """One call of an operation.

    A task computes the output `output_name`. A backward task also computes that output's gradient
    in each of `arrays`, under `cotangent`.
    """

    op: str
    arrays: tuple[np.ndarray, ...]
    """The signature's required arrays, in order."""
    options: dict[str, Any] = field(default_factory=dict)
    backward: bool = False
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    traits: Traits = field(default_factory=Traits)
    """How a port's iteration differs from sinkspec's."""
    output: str | None = None
    """For a port that does not return the default output."""

    @classmethod
    def from_call(cls, call: OperationCall, backward: bool = False) -> "Task":
        weights = dict(call.arrays)
        arrays = tuple(weights.pop(name) for name in call.signature.required_names)
        return cls(call.op, arrays, dict(call.options), backward, weights, call.traits)

    def to_call(self) -> OperationCall:
        return OperationCall(self.op, self.named_arrays, self.options, self.dtype, self.traits)

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.op]

    @property
    def named_arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(self.signature.required_names, self.arrays, strict=True)) | self.weights

    @property
    def dtype(self) -> str:
        return self.arrays[0].dtype.name

    @property
    def working_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def is_reduced(self) -> bool:
        """Whether the output is a scalar for the whole batch, as a loss is."""
        return self.signature.is_reduced(self.options)

    @property
    def output_name(self) -> str:
        """By default the plan, the loss or the cost, and `transport_cost` for a plan's gradient."""
        is_value = self.backward and self.signature.is_transport
        return self.output or ("transport_cost" if is_value else self.signature.outputs[0].name)

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.is_reduced:
            return ()
        is_first = self.output_name == self.signature.outputs[0].name
        return self.problem_shape if is_first else self.batch_shape

    # Not cached: a task is pickled for workers in which `sinkspec.spec` is another revision's.
    def _resolve_sizes(self) -> Sizes:
        return self.signature.resolve_sizes({k: x.shape for k, x in self.named_arrays.items()})

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._resolve_sizes().batch_shape

    @property
    def problem_shape(self) -> tuple[int, ...]:
        """The shape of the first output or, if that is reduced, of the first input."""
        if self.is_reduced:
            return self.arrays[0].shape
        return self._resolve_sizes().get_shape(self.signature.outputs[0])

    @cached_property
    def cotangent(self) -> np.ndarray:
        if self.is_reduced:
            return np.ones((), self.working_dtype)
        rng = np.random.default_rng(0)
        return rng.standard_normal(self.output_shape).astype(self.working_dtype)

    def compute_digest(self) -> str:
        """A hash that is equal for equal tasks."""
        arrays = self.named_arrays
        specs = [(name, array.shape, array.dtype.name) for name, array in arrays.items()]
        settings = self.op, self.options, self.traits, self.backward, self.output_name
        digest = hashlib.sha256(repr((*settings, specs)).encode())
        for array in arrays.values():
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def to_forward(self) -> "Task":
        return replace(self, backward=False, output=None) if self.backward else self

    def to_backward(self) -> "Task":
        return replace(self, backward=True, output=None)

    def perturb_values(self, fraction: float) -> "Task":
        """A task as hard as this one, whose values move by `fraction` towards their neighbours."""

        def perturb_array(array: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                mixed = (1 - fraction) * array + fraction * np.roll(array, 1)
            return np.where(np.isfinite(mixed), mixed, array).astype(array.dtype)

        return replace(self, arrays=tuple(map(perturb_array, self.arrays)))


class Output(NamedTuple):
    """What a call returned, in host memory."""

    value: np.ndarray
    gradients: tuple[np.ndarray, ...] = ()
    iterations: float | None = None
    """The mean over the batch, if the call returns iteration counts."""
    name: str | None = None
    """Which output `value` is, for a port. By default it is the task's `output_name`."""


class DeviceInputs:
    """A task's arrays on a device. Create and use it inside `driver.precision(task.dtype)`."""

    def __init__(self, task: Task, driver: Driver, device: str = "cpu") -> None:
        if task.dtype not in driver.dtypes:
            raise NotImplementedError(f"{driver.name} does not support {task.dtype}")
        self.task, self.driver, self.device = task, driver, device
        self._copy_to_device(np.zeros(1, np.float32))  # initialises the device, outside the timer
        start = time.perf_counter()
        self.arrays = tuple(map(self._copy_to_device, task.arrays))
        self.weights = {name: self._copy_to_device(array) for name, array in task.weights.items()}
        self.transfer_seconds = time.perf_counter() - start
        self.cotangents = [self._copy_to_device(task.cotangent)] if task.backward else []

    def _copy_to_device(self, host_array: np.ndarray) -> Any:
        array = self.driver.to_array(host_array, device=self.device)
        self.driver.wait(array, self.device)
        return array

    def build_marginals(self) -> list[Any]:
        """`a` and `b` for every problem, along one batch axis."""
        task, signature = self.task, self.task.signature
        given = {
            name: array.reshape(signature.get_aligned_shape(signature.get_array(name), array.shape))
            for name, array in task.weights.items()
        }
        mass = next((weights.sum(-1, keepdims=True) for weights in given.values()), 1)
        marginals = []
        for name, size in zip(("a", "b"), task.problem_shape[-2:], strict=True):
            weights = np.broadcast_to(given.get(name, mass / size), (*task.batch_shape, size))
            weights = weights.reshape(-1, size).astype(task.working_dtype)
            marginals.append(self._copy_to_device(weights))
        return marginals

    def build_call(self, function: Callable[..., tuple[Any, ...]], mode: str) -> BoundCall:
        """Compiles or differentiates `function` as the task requires, and binds the arrays.

        `function` maps `arrays` to `(value,)` or `(plan, iterations)`.
        """
        if self.task.backward:
            with_gradients = self.driver.reverse(function, mode)
            return self.bind_arguments(with_gradients, self.arrays, self.cotangents)
        return self.bind_arguments(self.driver.compile(function, mode), *self.arrays)

    def bind_arguments(self, function: Callable[..., Any], *arguments: Any) -> BoundCall:
        launch, synchronize, device = partial(function, *arguments), self.driver.wait, self.device

        def call_and_synchronize() -> Any:
            outputs = launch()
            synchronize(outputs, device)
            return outputs

        return call_and_synchronize

    def fetch_output(self, returned: Any) -> Output:
        """Copies what a `BoundCall` returned to the host."""

        def copy_to_host(array: Any) -> np.ndarray:
            return self.driver.to_numpy(array) if hasattr(array, "dtype") else np.asarray(array)

        if self.task.backward:
            (value,), gradients = returned
            return Output(copy_to_host(value), tuple(map(copy_to_host, gradients)))
        value, *counts = map(copy_to_host, returned)
        return Output(value, iterations=float(np.mean(counts)) if counts else None)
