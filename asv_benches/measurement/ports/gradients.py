"""A port's backward pass: alone, to time it, and with the conversions, to verify it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sinkspec.asv_benches.measurement import framework_functions
from sinkspec.asv_benches.measurement.ports.binding import BareFunction, BoundPort, select_roles
from sinkspec.asv_benches.measurement.task import BoundCall, Output
from sinkspec.conformance.execution.conversion import NamedArrays
from sinkspec.conformance.storage import roles


class BackwardPass:
    """`outputs` are the converted outputs of a forward call."""

    def __init__(self, bound: BoundPort, outputs: Sequence[NamedArrays]) -> None:
        self._bound, self._driver, self._task = bound, bound.driver, bound.task
        names = set(first := outputs[0])
        # Without a convention, the gradient is that of ⟨plan, cost⟩, as in stored asv series.
        self._derives_value = (
            not bound.spec.convention
            and bound.spec.grad != "objective"
            and names & {"plan", "transport_cost"} == {"plan"}
        )
        if self._derives_value:
            self._name, self._example = "transport_cost", first["plan"][..., 0, 0]
        else:
            self._name = bound.select_output(names, backward=True)
            self._example = first[self._name]

    def bind_timed_call(self, returned: Sequence[NamedArrays]) -> BoundCall:
        """From the port's own outputs, like `returned`, to its own arguments."""
        bound, rng = self._bound, np.random.default_rng(0)

        def compute_targets(function: BareFunction, arguments: NamedArrays) -> list[Any]:
            return self._select_targets(bound.call_function(function, arguments), arguments)

        cotangents = [
            self._copy_cotangent(rng.standard_normal(tuple(x.shape)), self._driver.dtype_of(x))
            for named, arguments in zip(returned, bound.arguments, strict=True)
            for x in self._select_targets(named, arguments)
        ]
        data_roles = set(roles.get_data_roles(self._task.signature)) - set(roles.INDEX_ROLES)
        names = [role for role in bound.arguments[0] if role in data_roles]
        return self._bind_call(compute_targets, bound.arguments, names, cotangents)

    def compute_output(self) -> Output:
        """sinkspec's output, and its gradients in the task's arrays under the task's cotangent."""
        bound, task, example = self._bound, self._task, self._example
        port, names = bound.port, task.signature.required_names

        def compute_targets(function: BareFunction, arrays: NamedArrays) -> list[Any]:
            named = bound.call_function(function, port.convert_arrays(arrays, bound.eps))
            outputs = port.convert_named_outputs(named, arrays, bound.eps)
            return self._select_targets(outputs, arrays)

        problems = list(map(bound.copy_to_device, bound.split_problems(task)))
        parts = replace(task, output=self._name).cotangent.reshape(len(problems), *example.shape)
        cotangents = [self._copy_cotangent(part, example.dtype.name) for part in parts]
        bound.reset_instances()
        values, gradients = self._bind_call(compute_targets, problems, names, cotangents)()

        def fetch_arrays(arrays: Sequence[Any]) -> np.ndarray:
            return np.stack([self._driver.to_numpy(array) for array in arrays])

        by_name = [fetch_arrays(gradients[index :: len(names)]) for index in range(len(names))]
        return Output(fetch_arrays(values), tuple(by_name), name=self._name)

    def _select_targets(self, outputs: NamedArrays, arrays: NamedArrays) -> list[Any]:
        """The arrays that receive a cotangent."""
        if not self._derives_value:
            return [outputs[role] for role in select_roles(self._name, outputs)]
        xp = framework_functions.load_framework_functions(self._driver.name)
        data = [arrays[name] for name in self._task.signature.required_names]
        cost = framework_functions.compute_cost(xp, *data)
        return [framework_functions.compute_transport_cost(xp, outputs["plan"], cost)]

    def _copy_cotangent(self, values: np.ndarray, dtype: str) -> Any:
        return self._driver.to_array(np.asarray(values), dtype, self._bound.inputs.device)

    def _bind_call(
        self,
        compute_targets: Callable[[BareFunction, NamedArrays], list[Any]],
        arrays: Sequence[NamedArrays],
        names: Sequence[str],
        cotangents: Sequence[Any],
    ) -> BoundCall:
        """Differentiates each call's targets in those of its `arrays` that have these `names`."""

        def compute_all_targets(*primals: Any) -> tuple[Any, ...]:
            values, targets = iter(primals), []
            for function, each in zip(self._bound.functions, arrays, strict=True):
                targets += compute_targets(function, each | {name: next(values) for name in names})
            return tuple(targets)

        with_gradients = self._driver.reverse(compute_all_targets, self._bound.mode)
        primals = [each[name] for each in arrays for name in names]
        return self._bound.inputs.bind_arguments(with_gradients, primals, cotangents)
