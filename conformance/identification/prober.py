"""Calls a port under trial conventions, in a worker process and with a timeout."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from sinkspec.backends.driver import Driver
from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.executor import Executor, describe_error
from sinkspec.conformance.execution.implementation_process import ImplementationProcess
from sinkspec.conformance.execution.port_function import convert_to_host
from sinkspec.conformance.execution.protocol import ExecutionRequest, ExecutionResult, RaisedError
from sinkspec.conformance.execution.worker import WorkerCallError, WorkerError
from sinkspec.conformance.identification.declarations import Declarations
from sinkspec.conformance.identification.signatures import Parameter
from sinkspec.conformance.port_probes import format_error
from sinkspec.conformance.storage.check_results import CheckName
from sinkspec.conformance.storage.convention import Convention

# Each of these costs up to a whole timeout, and then a new process.
_MAX_LOST_WORKERS = 3
ItemKey = int | str | None
"""An index, a key or an attribute of a return value, or None for the value itself."""


class Returned(NamedTuple):
    """A port's return value. An item that is not an array or a number is None."""

    items: dict[ItemKey, np.ndarray | None]

    def declare_outputs(
        self, item_roles: Mapping[ItemKey, str]
    ) -> str | list[str] | dict[str, str]:
        """The value of `returns.outputs` that gives these roles, and ignores the other items."""
        if None in self.items:
            return item_roles[None]
        if 0 in self.items:
            return [item_roles.get(key, "ignore") for key in self.items]
        return {str(key): role for key, role in item_roles.items()}

    def rebuild_value(self) -> Any:
        if None in self.items:
            return self.items[None]
        return list(self.items.values()) if 0 in self.items else self.items


class Evidence(IntEnum):
    """How well a small probe supports a convention."""

    RUNS = auto()
    HAS_SHAPE = auto()
    NORMALIZED = auto()
    """The port returns a scaled kernel, in which one side's sums are equal or are the weights."""
    EXPLAINED = auto()
    """The arguments have been found, and the result is wrong in another way."""
    NEAR = auto()
    """The result agrees to within a few digits."""


@dataclass
class Inference:
    convention: Convention
    dtype: str
    """The widest one that the port accepted."""
    evidence: Evidence
    causes: list[str] = field(default_factory=list)
    """The faults that the probes themselves have shown."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_near(self) -> bool:
        return self.evidence is Evidence.NEAR


def _convert_item(item: Any, driver: Driver) -> np.ndarray | None:
    if not (hasattr(item, "dtype") or isinstance(item, int | float)):
        return None
    array = convert_to_host(item, driver)
    if array.dtype.kind in "OUSc":
        return None
    return np.array(array, None if array.dtype.kind in "biu" else np.float64)


def _split_items(returned: Any) -> dict[ItemKey, Any]:
    if isinstance(returned, tuple | list):
        return dict(enumerate(returned))
    if isinstance(returned, Mapping):
        return {key: item for key, item in returned.items() if isinstance(key, str)}
    if hasattr(returned, "dtype") or not hasattr(returned, "__dict__"):
        return {None: returned}
    return {key: item for key, item in vars(returned).items() if not key.startswith("_")}


def _call_in_worker(executor: Executor, call: OperationCall) -> Returned | RaisedError:
    driver, eps = executor.driver, call.options.get("eps")
    with driver.precision(call.dtype):
        arrays = {k: driver.to_array(x.copy(), call.dtype) for k, x in call.arrays.items()}
        try:
            port = executor.build_port_function(call.op)
            items = _split_items(port.bind_function(eps)(port.convert_arrays(arrays, eps)))
            return Returned({key: _convert_item(item, driver) for key, item in items.items()})
        except (Exception, SystemExit) as error:
            return describe_error(error)


class Prober:
    def __init__(self, host: ImplementationProcess, declarations: Declarations) -> None:
        self.host, self.declarations = host, declarations
        self.parameters: list[Parameter] = []
        """Those that the user has not declared."""
        self.first_failure: tuple[Convention, str] | None = None
        """The first call that returned nothing, which is the one that the signature suggests."""
        self._lost_worker_count = 0

    def call_port(self, convention: Convention, call: OperationCall) -> Returned | None:
        """What the port returns before any conversion, or None if the call fails."""
        self.host.convention = convention
        try:
            returned = self.host.call_with_executor(_call_in_worker, call)
        except WorkerError as error:
            self.first_failure = self.first_failure or (convention, str(error))
            if not isinstance(error, WorkerCallError):
                self._count_lost_worker(str(error))
            return None
        if isinstance(returned, Returned):
            return returned
        self.first_failure = self.first_failure or (
            convention,
            f"it raised {format_error(returned)}",
        )
        return None

    def execute_request(self, convention: Convention, request: ExecutionRequest) -> ExecutionResult:
        self.host.convention = convention
        result = self.host.execute_request(request)
        for name in {CheckName.TIMED_OUT, CheckName.CRASHED} & set(result.violations):
            self._count_lost_worker(result.violations[name])
        return result

    def execute_call(self, convention: Convention, call: OperationCall) -> ExecutionResult:
        return self.execute_request(convention, ExecutionRequest(call))

    def _count_lost_worker(self, reason: str) -> None:
        self._lost_worker_count += 1
        if self._lost_worker_count >= _MAX_LOST_WORKERS:
            raise CannotRunError(
                f"cannot probe {self.host.format_port_signature()}: {_MAX_LOST_WORKERS} calls on "
                f"small inputs did not return, and in the last, {reason}. If the port is slow, "
                "raise --timeout. If its loop needs a limit, pass --declare constants.NAME=VALUE"
            )
