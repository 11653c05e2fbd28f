"""Which cases run in which configurations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sinkspec.conformance.cases import LEVELS, Case, OperationCall, filter_cases, get_level_cases
from sinkspec.conformance.errors import CannotRunError
from sinkspec.conformance.execution.environment import DEVICES
from sinkspec.conformance.execution.protocol import Capabilities
from sinkspec.conformance.storage.check_results import DERIVATIVE_MODES
from sinkspec.spec import rules
from sinkspec.spec.signatures import SIGNATURES

MODES = ("eager", "graph", "compiled")
USER_CASE_LABEL = "user-data"
_VALUES_ONLY, _VALUES_AND_REVERSE = ("values",), ("values", "reverse")


class Configuration(NamedTuple):
    dtype: str
    engine: str
    mode: str
    derivative_modes: Sequence[str] = DERIVATIVE_MODES
    """The first is always "values"."""


def require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    try:
        rules.check_choice(name, value, choices)
    except ValueError as error:
        raise CannotRunError(error) from None


def _filter_choices(available: Sequence[str], requested: Sequence[str]) -> list[str]:
    return [choice for choice in available if not requested or choice in requested]


@dataclass(frozen=True)
class CaseSelection:
    """A level, restricted by each of the other fields that is not empty."""

    level: str = "quick"
    op: str | None = None
    patterns: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    engines: Sequence[str] = ()
    modes: Sequence[str] = ()
    derivative_modes: Sequence[str] = ()
    device: str = "cpu"

    def __post_init__(self) -> None:
        for option_name, values, choices in [
            ("level", [self.level], LEVELS),
            ("op", [self.op] if self.op else [], list(SIGNATURES)),
            ("dtype", self.dtypes, list(rules.MACHINE_EPSILON)),
            ("engine", self.engines, rules.ENGINES),
            ("mode", self.modes, MODES),
            ("aspect", self.derivative_modes, DERIVATIVE_MODES),
            ("device", [self.device], DEVICES),
        ]:
            for value in values:
                require_choice(option_name, value, choices)

    @property
    def compiles_many_programs(self) -> bool:
        """False for an unmodified core or quick level, which one process can run to the end."""
        overrides = (self.dtypes, self.engines, self.modes, self.derivative_modes)
        return self.level == "full" or any(overrides)

    def select_cases(self) -> list[Case]:
        return filter_cases(get_level_cases(self.level, self.op), self.patterns)

    def select_dtypes(self, case: Case, available: Sequence[str]) -> list[str]:
        return _filter_choices([dtype for dtype in case.dtypes if dtype in available], self.dtypes)

    def select_configurations(
        self, case: Case, capabilities: Capabilities
    ) -> Iterator[Configuration]:
        if case.traits.context not in (None, *capabilities.contexts):
            return
        # "auto" only selects one of the other engines, so it runs only on request.
        requested_engines = self.engines or capabilities.engines
        for dtype in self.select_dtypes(case, capabilities.dtypes):
            for engine in _filter_choices([*capabilities.engines, "auto"], requested_engines):
                for mode in _filter_choices(capabilities.modes, self.modes):
                    configuration = Configuration(dtype, engine, mode)
                    selected = self._select_derivative_modes(configuration, case, capabilities)
                    if selected and self.derivative_modes:
                        selected = tuple(dict.fromkeys([*_VALUES_ONLY, *self.derivative_modes]))
                    if selected:
                        yield configuration._replace(derivative_modes=selected)

    def _select_derivative_modes(
        self, configuration: Configuration, case: Case, capabilities: Capabilities
    ) -> tuple[str, ...]:
        """Empty if the level skips the configuration. What the user requested is not skipped."""
        if self.level == "full":
            return DERIVATIVE_MODES
        is_main_dtype = bool(self.dtypes) or configuration.dtype == case.dtypes[0]
        if (configuration.mode != "eager" and not self.modes) or not (is_main_dtype or case.core):
            return ()
        if not capabilities.compiles_per_shape:
            if case.all_derivatives and is_main_dtype:
                return DERIVATIVE_MODES
            return _VALUES_AND_REVERSE if case.core or case.gradients else _VALUES_ONLY
        has_reverse = case.gradients and case.every_engine
        if self.engines or configuration.engine == capabilities.engines[-1]:
            has_reverse = has_reverse or (case.all_derivatives and case.core)
        elif not (is_main_dtype and (case.every_engine or self.patterns)):
            return ()
        return _VALUES_AND_REVERSE if has_reverse and is_main_dtype else _VALUES_ONLY


def select_user_case(selection: CaseSelection, call: OperationCall) -> Case:
    """The user's own problem as a case, in the selected dtypes or else in its own."""
    if selection.patterns:
        raise CannotRunError("--case selects standard cases; omit it with --shape or --data")
    shapes = ", ".join(f"{name} {shape}" for name, shape in call.array_shapes.items())
    return Case(
        call.op,
        USER_CASE_LABEL,
        f"the user's problem: {shapes}",
        lambda _: call.arrays,
        call.options,
        call.traits,
        dtypes=tuple(selection.dtypes) or (call.dtype,),
        core=True,
        every_engine=True,
        gradients=True,
    )
