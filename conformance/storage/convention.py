"""A convention: how a port is called and what it computes. docs/conventions.md lists the keys."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.codec import Constraint, DecodeError, declare_field
from sinkspec.conformance.storage.files import StorageError
from sinkspec.spec import rules, variants
from sinkspec.spec.signatures import SIGNATURES, Signature

PORT_GRADS = ("exact", "fixed_plan", "objective", "none")
MAX_SWEEPS = 10_000

Constant = bool | int | float | str | list[int | float]
Fraction = Annotated[float, Constraint("a number between 0 and 1", lambda value: 0 < value < 1)]
PositiveNumber = Annotated[float, Constraint("a positive number", lambda value: value > 0)]
SmallSize = Annotated[int, Constraint("an integer from 1 to 64", lambda value: 1 <= value <= 64)]
SmallConstant = Annotated[
    float,
    Constraint(
        f"a number above 0 and at most {variants.MAX_ADDED_CONSTANT}",
        lambda value: 0 < value <= variants.MAX_ADDED_CONSTANT,
    ),
]
WholeSweepCount = Annotated[
    int, Constraint(f"an integer from 1 to {MAX_SWEEPS}", lambda value: 1 <= value <= MAX_SWEEPS)
]
SweepCount = Annotated[
    float,
    Constraint(
        f"a multiple of 0.5 from 1 to {MAX_SWEEPS}",
        lambda value: 1 <= value <= MAX_SWEEPS and value % 0.5 == 0,
    ),
]


class ConventionError(DecodeError, StorageError):
    """A convention contradicts itself or its operation. The message names the key and the value."""


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """What a function receives. A key is a parameter's name, or its position from "0"."""

    arguments: dict[str, str | list[str]] = declare_field(optional=True, default_factory=dict)
    """The role of each parameter, or the roles of the items of a tuple."""
    constants: dict[str, Constant] = declare_field(optional=True, default_factory=dict)

    def iterate_roles(self) -> Iterator[tuple[str, str]]:
        """Yields each parameter's name with each of its roles."""
        for name, value in self.arguments.items():
            yield from ((name, role) for role in ([value] if isinstance(value, str) else value))


@dataclass(frozen=True, kw_only=True)
class Returns:
    outputs: str | list[str] | dict[str, str] | None = declare_field(omit_if_none=True)
    """The role of the value, of each item, or of each key or attribute. None: as without one."""
    scale: Literal["mass", "rows", "columns"] = declare_field(optional=True, default="mass")
    """Whether the plan has the weights' mass, or its rows or its columns sum to 1."""
    transposed: bool = declare_field(optional=True, default=False)

    @property
    def roles(self) -> list[str]:
        outputs = self.outputs or []
        if isinstance(outputs, str):
            return [outputs]
        return list(outputs.values() if isinstance(outputs, dict) else outputs)


@dataclass(frozen=True, kw_only=True)
class Domain:
    batch: Literal["any", "none", "one_axis"] = declare_field(optional=True, default="any")
    """For transport and costs, "any" is one problem or one batch axis."""
    min_batch_size: SmallSize | None = declare_field(omit_if_none=True)
    max_batch_size: SmallSize | None = declare_field(omit_if_none=True)
    head_axis: bool = declare_field(optional=True, default=False)
    """Whether the arrays have a second batch axis, as in attention. It is given size 1."""
    square: bool = declare_field(optional=True, default=False)
    size: SmallSize | None = declare_field(omit_if_none=True)
    """The only number of rows and of columns that the port accepts."""
    uniform: bool = declare_field(optional=True, default=False)
    """Whether the weights must be uniform, even though the port has parameters for them."""
    dtype: Literal["float32", "float64"] | None = declare_field(omit_if_none=True)


@dataclass(frozen=True, kw_only=True)
class Iteration:
    sweeps: SweepCount | None = declare_field(omit_if_none=True)
    """A half means that the side which is scaled first is also scaled last."""
    first: Literal["rows", "columns"] = declare_field(optional=True, default="rows")
    start: Literal["ones", "weights"] = declare_field(optional=True, default="ones")
    """The initial scaling of the other side."""
    tol: Fraction | None = declare_field(omit_if_none=True)
    max_sweeps: WholeSweepCount | None = declare_field(omit_if_none=True)
    """The count at which the port stops, even if it has not reached `tol`."""

    @property
    def has_half_sweep(self) -> bool:
        return bool((self.sweeps or 0) % 1)


@dataclass(frozen=True, kw_only=True)
class Deviations:
    added_constant: SmallConstant | None = declare_field(omit_if_none=True)
    constant_form: variants.ConstantForm = declare_field(optional=True, default="scaling")
    constant_updates: variants.ConstantUpdates = declare_field(optional=True, default="both")
    constant_targets: variants.ConstantTargets = declare_field(optional=True, default="weights")
    overwrites_inputs: bool = declare_field(optional=True, default=False)

    def get_added_constant(self) -> variants.AddedConstant | None:
        if self.added_constant is None:
            return None
        return variants.AddedConstant(
            self.added_constant, self.constant_form, self.constant_updates, self.constant_targets
        )


@dataclass(frozen=True, kw_only=True)
class Convention(Parameters):
    """Without `arguments`, the port receives the operation's arrays by position, and then eps."""

    op: str
    framework: str | None = declare_field(omit_if_none=True)
    eps: PositiveNumber | None = declare_field(omit_if_none=True)
    """The port's only eps if `has_fixed_eps`, and otherwise the default for a user's workload."""
    grad: str = declare_field(optional=True, default="exact")
    distance: str | None = declare_field(omit_if_none=True)
    reduction: str | None = declare_field(omit_if_none=True)
    constructor: Parameters = declare_field(optional=True, default_factory=Parameters)
    returns: Returns = declare_field(optional=True, default_factory=Returns)
    domain: Domain = declare_field(optional=True, default_factory=Domain)
    iteration: Iteration = declare_field(optional=True, default_factory=Iteration)
    deviations: Deviations = declare_field(optional=True, default_factory=Deviations)

    def __post_init__(self) -> None:
        _require_choice("op", self.op, SIGNATURES)
        self._validate_options()
        self._validate_roles()
        self._validate_iteration()

    def __hash__(self) -> int:
        return hash((self.op, self.eps, self.domain, self.iteration))

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.op]

    @property
    def argument_roles(self) -> list[str]:
        """Those of the call, and then those of the constructor."""
        own = [role for _, role in self.iterate_roles()] or roles.get_default_roles(self.signature)
        return [*own, *(role for _, role in self.constructor.iterate_roles())]

    def find_role(self, candidates: Collection[str]) -> str | None:
        """The first argument role that is one of `candidates`."""
        return next((role for role in self.argument_roles if role in candidates), None)

    @property
    def has_fixed_eps(self) -> bool:
        """Whether no argument depends on eps, so that the port solves only at `eps`."""
        return self.signature.is_transport and not self.find_role(roles.EPS_DEPENDENT_ROLES)

    @property
    def has_point_sets(self) -> bool:
        """Whether the port of `align` receives two point sets for each problem."""
        return self.find_role(roles.POINT_ROLES) is not None

    def get_weight_kind(self, side: str) -> Literal["any", "mask", "uniform"]:
        """Which weights the port accepts on its rows ("a") or its columns ("b")."""
        if not self.domain.uniform and self.find_role(roles.WEIGHT_ROLES[side]):
            return "any"
        return "mask" if self.find_role(roles.MASK_ROLES[side]) else "uniform"

    def _validate_options(self) -> None:
        signature, has_points = self.signature, self.has_point_sets
        constant = self.deviations.added_constant
        grads = PORT_GRADS if signature.is_transport else ("exact", "none")
        _require_choice("grad", self.grad, grads)
        is_loss, is_transport = "reduction" in signature.options, signature.is_transport
        for key, value, is_default, is_allowed in [
            ("eps", self.eps, self.eps is None, is_transport),
            ("distance", self.distance, not self.distance, has_points or self.op == "triplet_loss"),
            ("reduction", self.reduction, not self.reduction, is_loss),
            ("iteration", "a table", self.iteration == Iteration(), is_transport),
            ("returns.scale", self.returns.scale, self.returns.scale == "mass", is_transport),
            ("returns.transposed", True, not self.returns.transposed, not is_loss),
            ("domain.square", True, not self.domain.square, self.op == "sinkhorn" or has_points),
            ("domain.size", self.domain.size, not self.domain.size, self.op == "sinkhorn"),
            ("domain.head_axis", True, not self.domain.head_axis, self.op == "sinkhorn"),
            ("domain.batch", "none", self.domain.batch != "none", not is_loss),
            ("deviations.added_constant", constant, constant is None, is_transport),
        ]:
            if not is_default and not is_allowed:
                raise ConventionError(f"{key} = {json.dumps(value)} does not apply to {self.op}")
        if self.distance is not None:
            _require_choice("distance", self.distance, rules.DISTANCES)
        if self.reduction is not None:
            _require_choice("reduction", self.reduction, rules.REDUCTIONS)
        if self.domain.head_axis and self.domain.batch != "one_axis":
            raise ConventionError('domain.head_axis = true needs domain.batch = "one_axis"')
        smallest, largest = self.domain.min_batch_size, self.domain.max_batch_size
        if smallest and largest and smallest > largest:
            raise ConventionError(
                f"domain.min_batch_size = {smallest} exceeds domain.max_batch_size = {largest}"
            )

    def _validate_roles(self) -> None:
        signature = self.signature
        for prefix, parameters, choices in [
            ("", self, roles.get_argument_roles(signature)),
            ("constructor.", self.constructor, roles.get_constructor_roles(signature)),
        ]:
            for name, role in parameters.iterate_roles():
                _require_choice(f"{prefix}arguments.{name}", role, choices)
            for name in parameters.arguments.keys() & parameters.constants.keys():
                raise ConventionError(f"{name} is in both {prefix}arguments and {prefix}constants")
        data_roles = [
            role for role in self.argument_roles if role in roles.get_data_roles(signature)
        ]
        alternatives = roles.get_data_alternatives(signature)
        if sorted(data_roles) not in map(sorted, alternatives):
            expected = ", or ".join(" and ".join(map(json.dumps, each)) for each in alternatives)
            raise ConventionError(
                f"arguments must include {expected}; got {json.dumps(data_roles)}"
            )
        if self.op == "align" and not self.has_point_sets:
            for side in roles.WEIGHT_ROLES:
                if found := self.find_role(roles.WEIGHT_ROLES[side] + roles.MASK_ROLES[side]):
                    raise ConventionError(f'arguments has "{found}", which needs "row_points"')
        if self.has_fixed_eps and self.eps is None:
            raise ConventionError('eps is missing, and no argument is "eps" or "inverse_eps"')
        self._validate_outputs()

    def _validate_outputs(self) -> None:
        if self.returns.outputs is None:
            return
        output_roles = self.returns.roles
        for role, count in Counter(output_roles).items():
            _require_choice("returns.outputs", role, roles.get_output_roles(self.signature))
            if count > 1 and role != "ignore":
                raise ConventionError(f'returns.outputs has "{role}" {count} times')
        if not roles.includes_result(output_roles):
            raise ConventionError(
                f"returns.outputs = {json.dumps(self.returns.outputs)} leaves nothing to check"
            )

    def _validate_iteration(self) -> None:
        iteration = self.iteration
        if (role := self.find_role(roles.COUNT_ROLES)) and iteration.sweeps is None:
            raise ConventionError(f'iteration.sweeps is missing, and an argument is "{role}"')
        if iteration.has_half_sweep and role == "sweeps":
            raise ConventionError(
                f'iteration.sweeps = {iteration.sweeps} must be whole for the argument "sweeps"'
            )
        if iteration.sweeps and iteration.max_sweeps:
            raise ConventionError(
                f"iteration.max_sweeps = {iteration.max_sweeps} contradicts iteration.sweeps"
            )


def _require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(json.dumps, choices))
        raise ConventionError(f"{key} must be one of {listed}, not {json.dumps(value)}")
