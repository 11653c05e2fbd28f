"""A port with its own arguments on the device, so that a call runs none of the conversions."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sinkspec.asv_benches.errors import MeasurementError
from sinkspec.asv_benches.measurement.task import DeviceInputs, Output, Task
from sinkspec.conformance.errors import PortNotFoundError
from sinkspec.conformance.execution.conversion import NamedArrays
from sinkspec.conformance.execution.port_function import PortFunction, convert_to_host
from sinkspec.conformance.execution.port_loading import PortClass, PortTarget, load_function
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention

# The roles from which each transport output follows, in order of precedence.
_OUTPUT_ROLES: dict[str, list[tuple[str, ...]]] = {
    "transport_cost": [("transport_cost", "total_score")],
    "objective": [("objective",)],
    "plan": [roles.PLAN_ROLES, (*roles.POTENTIAL_ROLES["f"], *roles.POTENTIAL_ROLES["g"])],
}
_FORWARD_OUTPUTS = ("plan", "transport_cost", "objective")
_BACKWARD_OUTPUTS = {
    "exact": ("transport_cost", "objective", "plan"),
    "fixed_plan": ("transport_cost", "objective"),
    "objective": ("objective",),
}

BareFunction = Callable[[NamedArrays], Any]


def select_roles(output_name: str, output_roles: Collection[str]) -> list[str]:
    """Those of `output_roles` from which one of sinkspec's outputs is computed."""
    groups = _OUTPUT_ROLES.get(output_name, [(output_name,)])
    selections = ([role for role in group if role in output_roles] for group in groups)
    return next(filter(None, selections), [])


class PortSpec(NamedTuple):
    """What a worker needs to load and call a port."""

    source: str
    """FILE.py:FUNC or module:func. It is imported where the call is built."""
    convention: Convention | None = None
    grad: str = "exact"
    code: str | None = None
    """A module that defines `solve`, which is called instead of `source`."""

    def select_output(self, output_roles: Collection[str], backward: bool) -> str | None:
        """The transport output to verify. A gradient is that of a value, if there is one."""
        names = _BACKWARD_OUTPUTS.get(self.grad, ()) if backward else _FORWARD_OUTPUTS
        return next((name for name in names if select_roles(name, output_roles)), None)


@cache
def _load_target(source: str, code: str | None) -> PortTarget:
    if code is not None:
        namespace: dict[str, Any] = {}
        exec(code, namespace)
        return namespace["solve"]
    try:
        return load_function(source)
    except PortNotFoundError as error:  # unsupported in this revision, rather than broken
        raise NotImplementedError(str(error)) from None


class BoundPort:
    """A port that accepts no batch is called in a loop. Each list has an item for each call.

    The task must have every array that the port receives, and at most one batch axis.
    """

    def __init__(self, spec: PortSpec, mode: str, inputs: DeviceInputs) -> None:
        self.spec, self.mode, self.inputs = spec, mode, inputs
        self.task, self.driver = task, driver = inputs.task, inputs.driver
        self.eps = task.options.get("eps")
        target = _load_target(spec.source, spec.code)
        self.port = PortFunction(target, task.op, spec.convention, driver.name)
        self._batch_support = self.port.detect_batch_support(driver, task.dtype, inputs.device)
        self.arguments = self.convert_arguments(task)
        if len(self.arguments) > 1 and mode != "eager":
            raise NotImplementedError("a loop over the problems of a batch is not compiled")
        self.functions = [self.port.bind_function(self.eps)] * len(self.arguments)
        # A layer is built to be called again. Any other object may keep its last call's state.
        self._needs_new_instances = isinstance(target, PortClass) and not any(
            hasattr(target.constructor, name) for name in ("forward", "call")
        )
        self._copies_arguments = False
        compiled = driver.compile(
            lambda arguments: list(map(self.call_function, self.functions, arguments)), mode
        )
        self.run_forward = inputs.bind_arguments(compiled, self.arguments)

    def reset_instances(self) -> None:
        if self._needs_new_instances:
            self.functions = [self.port.bind_function(self.eps) for _ in self.arguments]

    def call_function(self, function: BareFunction, arguments: NamedArrays) -> NamedArrays:
        """Returns the port's own outputs, by role."""
        if self._copies_arguments:
            arguments = {k: x * 1 if "float" in str(x.dtype) else x for k, x in arguments.items()}
        return self.port.name_outputs(function(arguments))

    def split_problems(self, task: Task) -> list[NamedArrays]:
        """sinkspec's arrays, on the host."""
        arrays = {name: task.named_arrays[name] for name in self.port.array_names}
        if roles.has_optional_batch_axis(task.signature):
            if task.batch_shape and not self._batch_support.batched:
                indices = range(task.batch_shape[0])
                return [{name: x[index] for name, x in arrays.items()} for index in indices]
            if not task.batch_shape and not self._batch_support.single:
                return [{name: x[None] for name, x in arrays.items()}]
        return [arrays]

    def copy_to_device(self, arrays: NamedArrays) -> NamedArrays:
        """Into new buffers, which the port may overwrite."""
        device = self.inputs.device
        return {
            k: self.driver.to_array(np.array(x, order="C"), None, device) for k, x in arrays.items()
        }

    def _convert_on_host(self, task: Task) -> list[NamedArrays]:
        with np.errstate(all="ignore"):
            return [self.port.convert_arrays(each, self.eps) for each in self.split_problems(task)]

    def convert_arguments(self, task: Task) -> list[NamedArrays]:
        arguments = list(map(self.copy_to_device, self._convert_on_host(task)))
        self.driver.wait(arguments, self.inputs.device)
        return arguments

    def write_arguments(self, new_arguments: Sequence[NamedArrays]) -> None:
        """Into the buffers that the port has already seen, if they are mutable."""
        for arguments, new in zip(self.arguments, new_arguments, strict=True):
            for role, array in new.items():
                try:
                    arguments[role][...] = array
                except TypeError:
                    arguments[role] = array
        self.driver.wait(self.arguments, self.inputs.device)

    def protect_arguments(self) -> None:
        """If the port has overwritten its arguments, restores them and from then on passes copies.

        Otherwise each timed call would solve a different problem.
        """
        pairs = zip(self.arguments, self._convert_on_host(self.task), strict=True)
        if not all(
            np.array_equal(self.driver.to_numpy(arguments[role]), array, equal_nan=True)
            for arguments, expected in pairs
            for role, array in expected.items()
        ):
            self._copies_arguments = True
            self.write_arguments(self.convert_arguments(self.task))

    def convert_outputs(self, returned: Sequence[NamedArrays], task: Task) -> list[NamedArrays]:
        """From what `run_forward` returned to host arrays, under sinkspec's names."""
        with np.errstate(all="ignore"):
            return [
                self.port.convert_named_outputs(
                    {k: np.array(convert_to_host(x, self.driver)) for k, x in named.items()},
                    arrays,
                    self.eps,
                )
                for named, arrays in zip(returned, self.split_problems(task), strict=True)
            ]

    def select_output(self, output_names: Collection[str], backward: bool) -> str:
        """The output to verify, among those that the port provides."""
        signature = self.task.signature
        name = first_name = signature.outputs[0].name
        if signature.is_transport:
            provided = [each for each in output_names if each in _OUTPUT_ROLES]
            name = self.spec.select_output(provided, backward) or ""
        if name in output_names:
            return name
        if backward:
            raise NotImplementedError(f"it returns no output that has a {self.spec.grad} gradient")
        raise MeasurementError(f"it returns no {first_name}")

    def build_forward_output(self, outputs: Sequence[NamedArrays]) -> Output:
        """From the result of `convert_outputs`."""
        name = self.select_output(outputs[0], backward=False)
        counts = [np.mean(each["iterations"]) for each in outputs if "iterations" in each]
        iterations = float(np.mean(counts)) if counts else None
        return Output(np.stack([each[name] for each in outputs]), (), iterations, name)
