"""Builds a port from the options that the commands and `conformance_test` share."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.port_inputs import PortOptions
from sinkspec.conformance.ports import Port
from sinkspec.conformance.selection import CaseSelection
from sinkspec.conformance.storage.convention import Convention
from sinkspec.conformance.storage.convention_file import read_convention
from sinkspec.conformance.user_data import UserData, load_user_call


class PortDeclaration(NamedTuple):
    """The fields of a `Port` after its source."""

    op: str
    framework: str
    intent: PortOptions
    convention: Convention | None


class PortFlags(NamedTuple):
    """The values of the options with these names. `tol`, `sweeps` and `grad` override the file.

    The methods raise `CannotRunError`, `StorageError` or `BackendUnavailableError`.
    """

    op: str | None = None
    framework: str | None = None
    convention_path: Path | None = None
    tol: float | None = None
    sweeps: int | None = None
    grad: str | None = None

    def resolve_declaration(self) -> PortDeclaration:
        """Reads the convention, and needs no port."""

        op, framework, convention = self.op, self.framework, None
        options = PortOptions(self.tol, self.sweeps, self.grad or "exact")
        if self.convention_path is not None:
            convention = read_convention(self.convention_path)
            if op not in (None, convention.op):
                raise CannotRunError(
                    f'--op {op} contradicts op = "{convention.op}" in {self.convention_path}'
                )
            convention = replace(convention, grad=self.grad or convention.grad)
            convention = options.override_convention(convention)
            op, framework = convention.op, framework or convention.framework
            options = PortOptions.from_convention(convention)
        if not (op and framework):
            raise CannotRunError(
                "--impl needs --op and --framework, such as --op sinkhorn --framework torch, or a "
                "--convention that has them"
            )
        options.validate_for(op)
        return PortDeclaration(op, framework, options, convention)

    def build_port(self, impl: str) -> Port:

        return Port(impl, *self.resolve_declaration())


def load_optional_user_call(
    selection: CaseSelection, data: UserData, eps: float | None, convention: Convention | None
) -> OperationCall | None:
    """The problem of `--shape` or `--data` for a check, or None for the standard cases."""
    if not data.is_given:
        if eps is not None:
            raise CannotRunError("--eps describes your own problem; add --shape or --data")
        return None
    if selection.op is None:
        raise CannotRunError("--shape and --data need --op")
    dtype = "float64" if "float64" in selection.dtypes else None
    return load_user_call(selection.op, data, eps, dtype, convention=convention)
