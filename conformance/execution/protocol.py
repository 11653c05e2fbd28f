"""The messages between a tester and whatever runs the implementation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sinkspec.conformance.cases.case import OperationCall
from sinkspec.conformance.storage.check_results import CheckName, DerivativeMode
from sinkspec.spec.operations import Arrays


class Capabilities(NamedTuple):
    engines: tuple[str, ...]
    modes: tuple[str, ...]
    dtypes: tuple[str, ...]
    derivative_modes: tuple[str, ...]
    contexts: tuple[str, ...] = ()
    device_name: str = ""
    versions: dict[str, str] = {}  # noqa: RUF012 (never modified)
    compiles_per_shape: bool = False
    import_side_effect: str = ""
    """Says what importing a port changed for the rest of the program, if anything."""


@dataclass(frozen=True)
class ExecutionRequest:
    call: OperationCall
    engine: str = "native"
    mode: str = "eager"
    derivative_mode: str = DerivativeMode.VALUES
    cotangents: Arrays = field(default_factory=dict)
    tangents: Arrays = field(default_factory=dict)
    output_dtypes: dict[str, str] = field(default_factory=dict)
    """The dtypes of an earlier result for this call, which the cotangents must have."""


class RaisedError(NamedTuple):
    type_name: str
    message: str
    unsupported_reason: str | None = None
    """Set if this is a `NotImplementedError`, or wraps one as a compiler does."""


class EmittedWarning(NamedTuple):
    category: str
    message: str


@dataclass
class ExecutionResult:
    outputs: Arrays = field(default_factory=dict)
    """By output name or, for a reverse-mode or second derivative, by argument name."""
    dtypes: dict[str, str] = field(default_factory=dict)
    misplaced_outputs: list[str] = field(default_factory=list)
    """The outputs that are not the framework's arrays on the inputs' device."""
    warnings: list[EmittedWarning] = field(default_factory=list)
    error: RaisedError | None = None
    violations: dict[CheckName, str] = field(default_factory=dict)
    """Failures that need no reference, such as a crash or a side effect, with their messages."""

    @property
    def reports_failure(self) -> bool:
        converged = self.outputs.get("converged")
        return bool(self.error or self.warnings or (converged is not None and not converged.all()))


class ImplementationHost(ABC):
    """Runs one implementation: in this process, in a worker process, or from saved outputs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def get_capabilities(self) -> Capabilities:
        """Loads the implementation if necessary, and raises `CannotRunError` if that fails."""

    @abstractmethod
    def execute_request(self, request: ExecutionRequest) -> ExecutionResult:
        """Any failure of the implementation is part of the result."""

    def restart_if_expired(self) -> None:  # noqa: B027 (optional)
        """Releases whatever a long run has accumulated."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Releases the implementation permanently."""
