"""The input of a test, with the reference's results for it."""

from collections.abc import Sequence
from functools import cached_property

from sinkspec.conformance.cases.case import OperationCall
from sinkspec.conformance.checks.derivatives import Directions
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec.operations import Arrays


class TestInput:
    """Caches the reference's results, so that all the implementations can share them."""

    __test__ = False  # for pytest

    def __init__(self, case_name: str, call: OperationCall, oracle: Oracle | None = None) -> None:
        self.case_name, self.call, self.oracle = case_name, call, oracle or Oracle(call)
        self._derivatives: dict[tuple[str, ...], Arrays] = {}

    def match_port_outputs(self, outputs: Arrays) -> "TestInput":
        """This input with the oracle that `Oracle.match_port_outputs` selects."""
        oracle = self.oracle.match_port_outputs(outputs)
        return self if oracle is self.oracle else TestInput(self.case_name, self.call, oracle)

    @cached_property
    def directions(self) -> Directions:
        return Directions(self.oracle)

    @property
    def has_derivatives(self) -> bool:
        return self.call.traits.wrt != () and not self.oracle.validation_error

    def get_expected_derivative(self, derivative_mode: str, output_names: Sequence[str]) -> Arrays:
        if (key := (derivative_mode, *output_names)) not in self._derivatives:
            self._derivatives[key] = self.directions.compute_expected(derivative_mode, output_names)
        return self._derivatives[key]
