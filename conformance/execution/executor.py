"""Executes requests on a backend or a port in this process, and records their side effects."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from sinkspec.backends import registry
from sinkspec.backends.registry import load_driver
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution import backend_function
from sinkspec.conformance.execution.backend_function import NamedArrays
from sinkspec.conformance.execution.conversion import is_host_value
from sinkspec.conformance.execution.port_function import PortFunction, convert_to_host
from sinkspec.conformance.execution.port_loading import PortClass, load_function
from sinkspec.conformance.execution.protocol import (
    Capabilities,
    EmittedWarning,
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
    RaisedError,
)
from sinkspec.conformance.storage.check_results import CheckName, DerivativeMode
from sinkspec.conformance.storage.convention import Convention

# Frameworks emit these about their own code.
_IGNORED_WARNING_CATEGORIES = (
    DeprecationWarning,
    PendingDeprecationWarning,
    FutureWarning,
    ImportWarning,
    ResourceWarning,
)


def _copy_with_layout(array: np.ndarray, layout: str | None) -> np.ndarray:
    """Always a copy, so that a comparison with the original detects writes to it."""
    if layout == "strided":
        return np.stack([array, np.full_like(array, np.nan)], axis=-1)[..., 0]
    copy = np.array(array, order="F" if layout == "transposed" else "C")
    copy.flags.writeable = layout != "read-only"
    return copy


def _is_not_implemented(error: BaseException | None) -> bool:
    """Whether `error` or a cause of it is a `NotImplementedError`, or a tracer's proxy of one."""
    if error is None:
        return False
    type_names = [error_type.__name__ for error_type in type(error).__mro__]
    is_direct = any(name.endswith(NotImplementedError.__name__) for name in type_names)
    return is_direct or _is_not_implemented(error.__cause__)


def describe_error(error: BaseException) -> RaisedError:
    message, reason = str(error), None
    if _is_not_implemented(error):
        # A compiler quotes the original message after a traceback.
        lines = message.rpartition(NotImplementedError.__name__)[2].lstrip(":(' \"").splitlines()
        reason = lines[0].rstrip("')\"") if lines else ""
        reason = reason or "not implemented"
    return RaisedError(type(error).__name__, message, reason)


class Executor(ImplementationHost):
    """Runs the backend `framework` or, given `port_source`, a port in that framework."""

    def __init__(
        self,
        framework: str,
        device: str = "cpu",
        port_source: str | None = None,
        convention: Convention | None = None,
    ) -> None:
        self.driver, self.device, self.convention = load_driver(framework), device, convention
        if device not in self.driver.devices():
            raise CannotRunError(f"{framework} finds no {device} device on this machine")
        initial_dtype = self.driver.get_default_dtype()
        self.port_target = load_function(port_source) if port_source else None
        self._import_side_effect = ""
        if (dtype := self.driver.get_default_dtype()) != initial_dtype:
            self._import_side_effect = (
                f"importing the port changed the default dtype of {framework} to {dtype}, as "
                "jax_enable_x64 and torch.set_default_dtype do; leave that to the main program"
            )
        self._converted_arguments: dict[str, tuple[Any, np.ndarray]] = {}
        """What a convention computed for the port in this request, with copies, by role."""
        self.backend: Any = registry.load_backend(framework)
        self._transformed_functions: dict[str, Callable[..., Any]] = {}

    @property
    def _uses_explicit_vjp(self) -> bool:
        return self.port_target is None and backend_function.has_explicit_vjp(self.backend)

    def get_capabilities(self) -> Capabilities:
        driver = self.driver
        return Capabilities(
            engines=driver.engines if self.port_target is None else ("native",),
            modes=driver.modes,
            dtypes=driver.dtypes,
            derivative_modes=driver.derivatives or ("reverse",) * self._uses_explicit_vjp,
            contexts=tuple(driver.contexts(self.device)),
            device_name=driver.describe_device(self.device),
            versions=driver.versions(),
            compiles_per_shape=driver.traces,
            import_side_effect=self._import_side_effect,
        )

    def execute_request(self, request: ExecutionRequest) -> ExecutionResult:
        call, driver, result = request.call, self.driver, ExecutionResult()
        context = driver.contexts(self.device).get(call.traits.context or "", nullcontext)
        with (
            driver.precision(call.dtype),
            context(),
            warnings.catch_warnings(record=True) as caught_warnings,
        ):
            warnings.simplefilter("always")
            arrays = {
                name: self._copy_to_device(host_array, call.dtype, call.traits.layout)
                for name, host_array in call.arrays.items()
            }
            initial_state, self._converted_arguments = driver.global_state(), {}
            try:
                for name, output in self._compute_outputs(request, arrays).items():
                    self._record_output(name, output, result)
            except (Exception, SystemExit) as error:
                result.outputs, result.error = {}, describe_error(error)
            if changed := [k for k, v in driver.global_state().items() if v != initial_state[k]]:
                message = f"the implementation changed {', '.join(changed)}"
                result.violations[CheckName.CHANGED_GLOBAL_STATE] = message
            inputs = {k: (arrays[k], call.arrays[k]) for k in arrays} | self._converted_arguments
            if written := [name for name, pair in inputs.items() if self._is_modified(*pair)]:
                message = f"the implementation wrote to {', '.join(written)}"
                result.violations[CheckName.CHANGED_INPUTS] = message
        result.warnings = [
            EmittedWarning(warning.category.__name__, str(warning.message))
            for warning in caught_warnings
            if not issubclass(warning.category, _IGNORED_WARNING_CATEGORIES)
            and "_inductor" not in Path(warning.filename).parts  # tuning advice on a GPU
        ]
        return result

    def _copy_to_device(self, host_array: np.ndarray, dtype: str, layout: str | None = None) -> Any:
        float_dtype = dtype if host_array.dtype.kind == "f" else None
        return self.driver.to_array(_copy_with_layout(host_array, layout), float_dtype, self.device)

    def _is_modified(self, array: Any, original: np.ndarray) -> bool:
        current = self.driver.to_numpy(array).astype(original.dtype)
        return not np.array_equal(current, original, equal_nan=True)

    def _record_output(self, name: str, output: Any, result: ExecutionResult) -> None:
        driver, host_array = self.driver, convert_to_host(output, self.driver)
        kind = host_array.dtype.kind
        if kind in "OUSc":
            message = f"the returned {name} is not an array of real numbers"
            result.violations[CheckName.WRONG_TYPE] = message
            return
        result.outputs[name] = np.array(host_array, None if kind in "biu" else np.float64)
        if is_host_value(output):
            result.dtypes[name], location = host_array.dtype.name, ("numpy", "cpu")
        else:
            result.dtypes[name] = driver.dtype_of(output)
            location = driver.name, driver.device_of(output)
        if location != (driver.name, self.device):
            result.misplaced_outputs.append(name)

    def _compute_outputs(self, request: ExecutionRequest, arrays: NamedArrays) -> NamedArrays:
        call, derivative_mode = request.call, request.derivative_mode
        if derivative_mode == DerivativeMode.VALUES:
            return self._transform_function(request, list(arrays), {})(*arrays.values())
        cotangents = {
            name: self._copy_to_device(cotangent, request.output_dtypes[name])
            for name, cotangent in request.cotangents.items()
        }
        if self._uses_explicit_vjp and derivative_mode == DerivativeMode.REVERSE:
            return backend_function.compute_explicit_vjp(
                self.backend, call, request.engine, arrays, cotangents
            )
        names = call.differentiable_names
        primals = [arrays[name] for name in names]
        constants = {name: array for name, array in arrays.items() if name not in names}
        differentiate = self._transform_function(request, names, constants)
        if derivative_mode == DerivativeMode.REVERSE:
            _, gradients = differentiate(primals, list(cotangents.values()))
            return dict(zip(names, gradients, strict=True))
        tangents = [self._copy_to_device(request.tangents[name], call.dtype) for name in names]
        if derivative_mode == DerivativeMode.FORWARD:
            _, output_tangents = differentiate(primals, tangents)
            return dict(zip(cotangents, output_tangents, strict=True))
        products = differentiate(primals, list(cotangents.values()), tangents)
        return dict(zip(names, products, strict=True))

    def _transform_function(
        self, request: ExecutionRequest, argument_names: list[str], constants: NamedArrays
    ) -> Callable[..., Any]:
        """The compiled or differentiated function, shared by all the cases that can share it."""
        call, output_names = request.call, list(request.cotangents)
        function = self._bind_function(request)

        def compute_all(*arrays: Any) -> NamedArrays:
            return function({**constants, **dict(zip(argument_names, arrays))})  # noqa: B905

        def compute_selected(*arrays: Any) -> tuple[Any, ...]:
            outputs = compute_all(*arrays)
            return tuple(outputs[name] for name in output_names)

        configuration = request.engine, request.mode, str(request.derivative_mode), self.convention
        key = repr((call.op, call.options, argument_names, output_names, configuration))
        # An instance may keep state, which must not carry over from one case to the next.
        is_stateful = isinstance(self.port_target, PortClass)
        if constants or is_stateful or key not in self._transformed_functions:
            if output_names:
                differentiate = getattr(self.driver, request.derivative_mode)
                self._transformed_functions[key] = differentiate(compute_selected, request.mode)
            else:
                self._transformed_functions[key] = self.driver.compile(compute_all, request.mode)
        return self._transformed_functions[key]

    def _bind_function(self, request: ExecutionRequest) -> Callable[[NamedArrays], NamedArrays]:
        call = request.call
        if self.port_target is None:
            return backend_function.bind_backend_function(self.backend, call, request.engine)
        port, eps = self.build_port_function(call.op), call.options.get("eps")
        call_port = port.bind_function(eps)
        is_eager = (request.mode, request.derivative_mode) == ("eager", DerivativeMode.VALUES)
        detects_writes = is_eager and not port.convention.deviations.overwrites_inputs

        def compute_outputs(arrays: NamedArrays) -> NamedArrays:
            port_arrays = port.convert_arrays(arrays, eps)
            if detects_writes:
                self._converted_arguments = {
                    role: (array, self.driver.to_numpy(array).copy())
                    for role, array in port_arrays.items()
                    if role not in arrays
                }
            return port.convert_outputs(call_port(port_arrays), arrays, eps)

        return compute_outputs

    def build_port_function(self, op: str) -> PortFunction:
        assert self.port_target is not None
        return PortFunction(self.port_target, op, self.convention, self.driver.name)
