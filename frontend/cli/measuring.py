"""The options that the measuring commands share, and the workloads that they describe."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Self

import typer

from sinkspec.cli.common import exit_on_errors

if TYPE_CHECKING:
    from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
    from sinkspec.conformance.cases import OperationCall
    from sinkspec.conformance.storage.convention import Convention

BackendsOption = Annotated[
    list[str] | None, typer.Option("--backend", "-b", help="Repeatable; by default, all installed.")
]
FrameworksOption = Annotated[
    list[str] | None,
    typer.Option("--framework", help="The framework of --impl. Without --impl, as --backend."),
]
TrackedBackendsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        "--framework",
        "-b",
        help="Repeatable; by default, all installed. With --impl, its framework.",
    ),
]
WorkloadsOption = Annotated[
    list[str] | None, typer.Option("--workload", "-w", help="Repeatable; by default, all.")
]
EnginesOption = Annotated[
    list[str] | None, typer.Option("--engine", "-e", help="Repeatable; by default, all.")
]
OpOption = Annotated[str | None, typer.Option(help="The operation, such as sinkhorn or align.")]
SweepsOption = Annotated[
    int | None, typer.Option(help="Exactly this many sweeps, rather than convergence.")
]
TolOption = Annotated[float | None, typer.Option(help="The residual at which the solver stops.")]
JsonOption = Annotated[Path | None, typer.Option("--json", help="Write the results to this file.")]


@contextmanager
def exit_on_measurement_errors() -> Iterator[None]:
    from sinkspec.asv_benches.errors import MeasurementError
    from sinkspec.conformance.errors import CannotRunError

    with exit_on_errors(MeasurementError, CannotRunError):
        yield


class WorkloadFlags(NamedTuple):
    """The values of the options with these names."""

    impl: str | None
    op: str | None
    convention_path: Path | None
    tol: float | None
    sweeps: int | None
    grad: str | None
    shape: str | None
    data_path: Path | None
    array_assignments: list[str] | None
    eps: float | None
    dtype: str | None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of a command, which has a parameter for each field."""
        return cls(*(arguments[name] for name in cls._fields))

    def build_selection(
        self, frameworks: list[str] | None, default_framework: str | None = None
    ) -> "WorkloadSelection":
        """The port's framework is the first of `frameworks`, the convention's, or the default."""
        from sinkspec.asv_benches.commands.workload_selection import WorkloadSelection
        from sinkspec.asv_benches.errors import MeasurementError
        from sinkspec.asv_benches.measurement.ports.binding import PortSpec
        from sinkspec.conformance.port_flags import PortFlags
        from sinkspec.conformance.port_inputs import PortOptions
        from sinkspec.conformance.storage.convention_file import read_convention
        from sinkspec.conformance.user_data import validate_overrides

        op, framework, convention, port = self.op, None, None, None
        if self.impl is not None:
            declared = self.convention_path and read_convention(self.convention_path).framework
            framework = next(iter(frameworks or ()), declared or default_framework)
            flags = PortFlags(op, framework, self.convention_path, self.tol, self.sweeps, self.grad)
            op, framework, intent, convention = flags.resolve_declaration()
            port = PortSpec(self.impl, convention, intent.grad)
        elif self.convention_path is not None:
            raise MeasurementError("--convention describes a port; add --impl")
        else:
            intent = PortOptions(self.tol, self.sweeps, self.grad or "exact")
            intent.validate_for(op or "sinkhorn")
            if intent.grad not in ("exact", "fixed_plan"):
                raise MeasurementError(f"--grad {intent.grad} describes a port; add --impl")
        validate_overrides(op or "sinkhorn", self.eps, self.dtype)
        user_calls = self._load_user_calls(op, convention)
        return WorkloadSelection(op, intent, port, framework, user_calls, self.eps, self.dtype)

    def _load_user_calls(
        self, op: str | None, convention: "Convention | None"
    ) -> dict[str, "OperationCall"]:
        from sinkspec.asv_benches.errors import MeasurementError
        from sinkspec.conformance.user_data import UserData, load_user_call

        data = UserData(self.shape, self.data_path, self.array_assignments or ())
        if not data.is_given:
            return {}
        if op is None:
            raise MeasurementError("--shape and --data need --op")
        name = self.data_path.name if self.data_path else f"shape {self.shape}"
        return {name: load_user_call(op, data, self.eps, self.dtype, convention)}


def split_frameworks(
    impl: str | None, backends: list[str] | None, frameworks: list[str] | None
) -> tuple[list[str], list[str]]:
    """Returns the backends to measure, and the framework of the port, if one is given."""
    from sinkspec.asv_benches.errors import MeasurementError

    if impl is None:
        return [*(backends or ()), *(frameworks or ())], []
    if len(frameworks or ()) > 1:
        raise MeasurementError("--impl has one --framework; select the backends with --backend")
    return backends or [], frameworks or []
