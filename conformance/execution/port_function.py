"""Calls a user's function, for the conformance suite and the benchmarks."""

import inspect
from collections.abc import Callable, Mapping
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends import registry
from sinkspec.backends.driver import Driver
from sinkspec.conformance.execution import port_loading
from sinkspec.conformance.execution.conversion import Converter, NamedArrays, is_host_value
from sinkspec.conformance.execution.port_loading import PortClass, PortTarget
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention, Parameters
from sinkspec.spec.operations import Arrays
from sinkspec.spec.signatures import Signature

PROBE_EPS = 1.0
# Distinct sizes, so that no two axes can broadcast by accident.
_PROBE_BATCH_SIZE = 3
_PROBE_CORE_SIZES = (5, 4, 6, 7, 8)


class BatchSupport(NamedTuple):
    """Whether a port accepts one problem, a batch with one axis, or both."""

    single: bool = True
    batched: bool = True


def get_declared_batch_support(convention: Convention) -> BatchSupport:
    batch = convention.domain.batch
    return BatchSupport(single=batch != "one_axis", batched=batch != "none")


def get_array_names(convention: Convention) -> tuple[str, ...]:
    """The arrays of sinkspec's own call from which the port's arguments are computed."""
    signature, tables = convention.signature, (roles.WEIGHT_ROLES, roles.MASK_ROLES)
    has_weights = signature.is_transport and any(
        convention.find_role(side) for table in tables for side in table.values()
    )
    return (*signature.required_names, *(roles.WEIGHT_ROLES if has_weights else ()))


def build_probe_arrays(
    signature: Signature, batch_shape: tuple[int, ...], square: bool = False
) -> Arrays:
    """A small, ordinary input with the arrays that a port without a convention receives."""
    rng, arrays = np.random.default_rng(0), {}
    specs = [signature.get_array(name) for name in roles.get_port_array_names(signature)]
    dimensions = [name for spec in (*signature.outputs, *specs) for name in spec.core_dimensions]
    sizes = dict(zip(dict.fromkeys(dimensions), _PROBE_CORE_SIZES, strict=False))
    if square and "M" in sizes:
        sizes["N"] = sizes["M"]
    for spec in specs:
        shape = (*batch_shape, *[sizes[name] for name in spec.core_dimensions])
        is_weights = spec.role == "weights"
        arrays[spec.name] = np.full(shape, 1 / shape[-1]) if is_weights else rng.random(shape)
    return arrays


def detect_batch_support(
    signature: Signature, compute_outputs: Callable[[Arrays], Arrays]
) -> BatchSupport:
    """Calls a port on a small batch and a small problem, and examines its outputs' shapes.

    `compute_outputs` calls it on NumPy arrays, with `PROBE_EPS`, and returns {} if the call fails.
    """
    if not roles.has_optional_batch_axis(signature):
        return BatchSupport()
    core_ranks = {spec.name: len(spec.core_dimensions) for spec in signature.outputs}

    def score_batch_shape(batch_shape: tuple[int, ...], square: bool) -> int:
        """2 if every output has its rank, 1 if other outputs follow the batch, and otherwise 0."""
        outputs = compute_outputs(build_probe_arrays(signature, batch_shape, square))
        outputs.pop("converged", None)  # one flag may describe a whole batch
        if {x.ndim - core_ranks[k] for k, x in outputs.items()} == {len(batch_shape)}:
            return 2
        leading_shapes = {x.shape[: len(batch_shape)] for x in outputs.values()}
        return int(leading_shapes == {batch_shape})

    for square in (False, True):
        batched, single = (score_batch_shape(each, square) for each in ((_PROBE_BATCH_SIZE,), ()))
        if batched or single:
            return BatchSupport(single >= batched, batched >= single)
    return BatchSupport()


class _Binding:
    """Passes the roles and constants of a `Parameters` table to a function with this signature.

    Names such as `args.epsilon` are attributes of one namespace. If the function has no parameter
    `args`, that namespace becomes a global of its module.
    """

    def __init__(
        self,
        parameters: Parameters,
        signature: inspect.Signature | None,
        module_globals: dict[str, Any],
        max_positional_count: int | None = None,
    ) -> None:
        self._parameters, self._module_globals = parameters, module_globals
        declared = port_loading.get_named_parameters(signature)
        keys = [*parameters.arguments, *parameters.constants]
        self._dotted_keys = [key for key in keys if "." in key]
        roots = {key.partition(".")[0] for key in self._dotted_keys}
        self._global_names = roots - {each.name for each in declared}
        names = {key.partition(".")[0] for key in keys} - self._global_names
        # Leading parameters are passed by position, which is all that some wrappers accept.
        positional = [each.name for each in declared if each.kind is not each.KEYWORD_ONLY]
        by_index = dict(enumerate(positional[:max_positional_count]))
        ordered = (str(i) if str(i) in names else by_index.get(i, "") for i in range(len(names)))
        self._positional_names = list(takewhile(names.__contains__, ordered))
        self._keyword_names = sorted(names.difference(self._positional_names))

    def call_function(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        """`values` has the value of each role."""
        named: dict[str, Any] = dict(self._parameters.constants)
        for name, role in self._parameters.arguments.items():
            named[name] = values[role] if isinstance(role, str) else tuple(values[r] for r in role)
        for key in self._dotted_keys:
            root, _, attribute = key.partition(".")
            setattr(named.setdefault(root, SimpleNamespace()), attribute, named[key])
        for name in self._global_names:
            self._module_globals[name] = named[name]
        arguments = [named[name] for name in self._positional_names]
        return function(*arguments, **{name: named[name] for name in self._keyword_names})


class PortFunction:
    """A user's function, called with the arguments of the operation `op`.

    A call has three steps, so that a benchmark can time only the second:

        port_arrays = port.convert_arrays(arrays, eps)
        returned = port.bind_function(eps)(port_arrays)
        outputs = port.convert_outputs(returned, arrays, eps)

    The conversions accept NumPy's arrays and those of `framework`. Only transport uses `eps`.
    """

    def __init__(
        self,
        target: PortTarget,
        op: str,
        convention: Convention | None = None,
        framework: str = "numpy",
    ) -> None:
        self._target, self._declared_convention = target, convention
        self.convention = convention = convention or Convention(op=op)
        self.signature, self.array_names = convention.signature, get_array_names(convention)
        converter = Converter(convention, registry.load_backend(framework).OPS)
        self.convert_arrays = converter.convert_arrays
        self.convert_outputs = converter.convert_outputs
        self.name_outputs = converter.name_outputs
        self.convert_named_outputs = converter.convert_named_outputs
        default_roles = enumerate(roles.get_default_roles(self.signature))
        arguments = convention.arguments or {str(index): role for index, role in default_roles}
        parameters = Parameters(arguments=dict(arguments), constants=convention.constants)
        # A Keras layer accepts only tensors by position.
        is_keras = hasattr(port_loading.get_definition(target), "compute_output_shape")
        self._module_globals = port_loading.get_module_globals(target)
        signature = port_loading.get_call_signature(target)
        self._binding = _Binding(
            parameters, signature, self._module_globals, 1 if is_keras else None
        )

    def bind_function(self, eps: float | None) -> Callable[[NamedArrays], Any]:
        """The bare call on the result of `convert_arrays`. A class gets a new instance."""
        convention, sweeps = self.convention, self.convention.iteration.sweeps or 0
        scalars = {"none": None, "eps": eps, "inverse_eps": 1 / eps if eps else np.inf}
        scalars |= {"sweeps": int(sweeps), "half_sweeps": int(2 * sweeps)}
        function = self._target
        if isinstance(function, PortClass):
            signature = port_loading.get_constructor_signature(function)
            binding = _Binding(convention.constructor, signature, self._module_globals)
            function = function.get_method(binding.call_function(function.constructor, scalars))
        elif convention.constructor != Parameters():
            raise TypeError("the convention has a constructor table, but the port is not a class")
        has_sizes = convention.find_role(roles.SIZE_ROLES) is not None

        def call_port(port_arrays: NamedArrays) -> Any:
            sizes = _get_sizes(port_arrays) if has_sizes else {}
            return self._binding.call_function(function, {**scalars, **sizes, **port_arrays})

        return call_port

    def compute_outputs(self, arrays: Mapping[str, Any], eps: float | None) -> NamedArrays:
        """All three steps. Returns the outputs that the function provides, by name."""
        returned = self.bind_function(eps)(self.convert_arrays(arrays, eps))
        return self.convert_outputs(returned, arrays, eps)

    def detect_batch_support(self, driver: Driver, dtype: str, device: str) -> BatchSupport:
        """What a convention declares, or else what trial calls in `driver.precision` show."""
        if self._declared_convention:
            return get_declared_batch_support(self._declared_convention)

        def compute_host_outputs(host_arrays: Arrays) -> Arrays:
            arrays = {name: driver.to_array(x, dtype, device) for name, x in host_arrays.items()}
            try:
                outputs = self.compute_outputs(arrays, PROBE_EPS)
                return {name: convert_to_host(x, driver) for name, x in outputs.items()}
            except Exception:
                return {}

        return detect_batch_support(self.signature, compute_host_outputs)


def _get_sizes(port_arrays: NamedArrays) -> dict[str, int]:
    sizes = [x.shape[-2:] for role, x in port_arrays.items() if role in roles.MATRIX_ROLES]
    if not sizes:
        names = roles.POINT_ROLES if roles.POINT_ROLES[0] in port_arrays else ("visual", "text")
        sizes = [[port_arrays[name].shape[-2] for name in names]]
    return dict(zip(roles.SIZE_ROLES, sizes[0], strict=True))


def convert_to_host(output: Any, driver: Driver) -> np.ndarray:
    return np.asarray(output) if is_host_value(output) else driver.to_numpy(output)
