"""Trial calls that show which shapes a port accepts, and whether it can be called at all."""

import shlex
from collections.abc import Sequence
from functools import cached_property

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.cases.case import FLOAT_DTYPES
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution import port_function
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult, RaisedError
from sinkspec.conformance.port_inputs import adapt_call
from sinkspec.conformance.storage import roles
from sinkspec.spec.operations import Arrays
from sinkspec.spec.signatures import SIGNATURES, Batching

_MAX_QUOTED_LENGTH = 300


def format_error(error: RaisedError) -> str:
    return f"{error.type_name}: {' '.join(error.message.split())[:_MAX_QUOTED_LENGTH]}"


class PortProbes:
    def __init__(
        self,
        host: ImplementationProcess,
        source: str,
        op: str,
        framework: str,
        dtypes: Sequence[str],
    ) -> None:
        self._host, self._source, self._framework = host, source, framework
        self._signature, self._dtypes = (
            SIGNATURES[op],
            list(dict.fromkeys([*dtypes, *FLOAT_DTYPES])),
        )

    @cached_property
    def batch_support(self) -> port_function.BatchSupport:
        def compute_outputs(arrays: Arrays) -> Arrays:
            return self._call_port(arrays, self._dtypes[0]).outputs

        return port_function.detect_batch_support(self._signature, compute_outputs)

    @property
    def is_square_only(self) -> bool:
        if self._signature.name != "sinkhorn":
            return False
        return self._find_error(square=False) is not None and not self._find_error(square=True)

    def require_callable(self) -> None:
        """Raises `CannotRunError` if the port raises an exception on every small input."""
        if not (error := self._find_error(square=False)) or not self._find_error(square=True):
            return
        if self._host.convention:
            arguments, advice = "under its convention", "Correct the convention, or find one with"
        else:
            arguments = f"with ({', '.join(roles.get_default_roles(self._signature))})"
            advice = "Declare its arguments in a --convention file, which this command writes"
        raise CannotRunError(
            f"cannot call {self._host.format_port_signature()} {arguments}: it raised "
            f"{format_error(error).rstrip('.')}. {advice}: {self.format_identify_command()}"
        )

    def format_identify_command(self) -> str:
        options = ["--impl", self._source, "--framework", self._framework]
        return shlex.join(["sinkspec", "identify", *options, "--op", self._signature.name])

    def _find_error(self, square: bool) -> RaisedError | None:
        """The first exception, if the port raises one for each batch shape and dtype."""
        signature, errors = self._signature, []
        batch_shapes: list[tuple[int, ...]] = [(3,), ()]
        if not roles.has_optional_batch_axis(signature):
            batch_shapes = [()] if signature.batching is Batching.BROADCAST else [(3,)]
        for dtype in self._dtypes:
            for batch_shape in batch_shapes:
                arrays = port_function.build_probe_arrays(signature, batch_shape, square)
                result = self._call_port(arrays, dtype)
                if result.error:
                    errors.append(result.error)
                elif result.outputs or result.violations:
                    return None
        return errors[0] if errors else None

    def _call_port(self, arrays: Arrays, dtype: str) -> ExecutionResult:
        options = {"eps": port_function.PROBE_EPS} if self._signature.is_transport else {}
        call = OperationCall(self._signature.name, {}, options, dtype).replace_arrays(**arrays)
        convention = self._host.convention
        adapted = adapt_call(convention, call) if convention else call
        return (
            self._host.execute_request(ExecutionRequest(adapted)) if adapted else ExecutionResult()
        )
