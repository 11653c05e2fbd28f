"""The sinkspec call that computes what a port computes under its convention."""

import keyword
from dataclasses import replace
from typing import Any, NamedTuple

from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention, Deviations, Parameters
from sinkspec.spec import rules

_MODULES = {
    "numpy": ("import numpy as np", "np"),
    "jax": ("import jax.numpy as jnp", "jnp"),
    "tensorflow": ("import tensorflow as tf", "tf.math"),
}
_RESERVED_NAMES = ("sinkspec", "result", "plan", "np", "jnp", "tf", "torch")


class Replacement(NamedTuple):
    source: str
    """A module that defines `solve`, which takes the port's arrays and returns what it returns."""
    options: dict[str, Any]
    """The keywords of `sinkspec.OP`, apart from eps, that do the same amount of work."""
    convention: Convention
    """That of `solve`."""


def build_replacement(
    convention: Convention, framework: str | None = None, engine: str | None = None
) -> Replacement:
    """sinkspec scales rows first and in whole sweeps, so only `source` has the exact result."""
    writer = _SourceWriter(convention, framework or convention.framework or "numpy", engine)
    options = _get_options(convention)
    if convention.iteration.has_half_sweep:
        options["sweeps"] += 1
    own_convention = replace(
        convention,
        arguments={name: role for role, name in writer.parameter_names.items()},
        constants={},
        constructor=Parameters(),
        iteration=replace(convention.iteration, max_sweeps=None),
        deviations=Deviations(),
    )
    return Replacement(writer.write_module(), options, own_convention)


def _get_options(convention: Convention) -> dict[str, Any]:
    # A port is checked at the dtype's default `tol` if that is larger, so the default will do.
    tol = convention.iteration.tol or 0
    options = {
        "sweeps": int(convention.iteration.sweeps or 0),
        "tol": not convention.iteration.sweeps and tol > rules.DEFAULT_TOL["float32"] and tol,
        "grad": convention.grad == "fixed_plan" and convention.grad,
        "distance": convention.op == "triplet_loss" and convention.distance,
        "reduction": convention.reduction,
    }
    return {name: value for name, value in options.items() if value}


class _SourceWriter:
    def __init__(self, convention: Convention, framework: str, engine: str | None) -> None:
        self._options = _get_options(convention) | ({"engine": engine} if engine else {})
        self._convention, self._is_tensorflow = convention, framework == "tensorflow"
        self._import, self._module = _MODULES.get(framework, (f"import {framework}", framework))
        self._names = {role: role for role in convention.argument_roles}
        for parameters in (convention, convention.constructor):
            for name, role in parameters.arguments.items():
                is_usable = name.isidentifier() and not keyword.iskeyword(name)
                is_free = name not in (*_RESERVED_NAMES, *self._names.values())
                if isinstance(role, str) and is_usable and is_free:
                    self._names[role] = name
        iteration = convention.iteration
        self._is_transposed = bool(iteration.sweeps) and iteration.first == "columns"

    @property
    def parameter_names(self) -> dict[str, str]:
        """By role."""
        omitted = (*roles.COUNT_ROLES, *roles.SIZE_ROLES, "none")
        return {role: name for role, name in self._names.items() if role not in omitted}

    def write_module(self) -> str:
        parameters = ", ".join(self.parameter_names.values())
        is_transport = self._convention.signature.is_transport
        body = self._write_transport() if is_transport else [f"return {self._write_other()}"]
        uses_module = any(f"{self._module.partition('.')[0]}." in line for line in body)
        imports = [*[self._import] * uses_module, "import sinkspec", ""]
        return "\n".join([*imports, f"def solve({parameters}):", *(f"    {x}" for x in body)])

    def _write_call(self, function: str, *arguments: str) -> str:
        options = [f"{k}={v!r}".replace("'", '"') for k, v in self._options.items()]
        return f"sinkspec.{function}({', '.join([*arguments, *options])})"

    def _write_function(self, name: str, argument: str) -> str:
        return f"{self._module}.{name}({argument})"

    def _write_transpose(self, matrix: str) -> str:
        return f"tf.linalg.matrix_transpose({matrix})" if self._is_tensorflow else f"{matrix}.mT"

    def _write_sum(self, array: str, axis: int) -> str:
        if self._is_tensorflow:
            return f"tf.reduce_sum({array}, {axis}, keepdims=True)"
        return f"{array}.sum({axis}, keepdims=True)"

    def _write_other(self) -> str:
        names, convention = self._names, self._convention
        if "embeddings" in names:
            pattern = "tf.gather({}, {})" if self._is_tensorflow else "{}[{}]"
            arrays = [pattern.format(names["embeddings"], names[r]) for r in roles.INDEX_ROLES]
        elif roles.SCORE_ROLES[0] in names:
            arrays = [f"-{names[role]}" for role in roles.SCORE_ROLES]
        else:
            arrays = [names[role] for role in convention.signature.required_names]
        call = self._write_call(convention.op, *arrays)
        return self._write_transpose(call) if convention.returns.transposed else call

    def _write_cost(self) -> str:
        names, convention = self._names, self._convention
        if convention.op == "align":
            points = [names.get(role) for role in roles.POINT_ROLES]
            if not convention.has_point_sets:
                points = [f"{names['visual']}[:, None]", names["text"]]
            return f"sinkspec.{convention.distance or 'cosine'}_cost({points[0]}, {points[1]})"
        role = str(convention.find_role(roles.MATRIX_ROLES))
        if role == "gibbs_kernel":
            return f"-{self._write_function('log', names[role])}"
        return names[role] if role == "cost" else f"-{names[role]}"

    def _write_eps(self) -> str:
        if self._convention.find_role(("logits", "gibbs_kernel")):
            return "1.0"
        if "inverse_eps" in self._names:
            return f"1 / {self._names['inverse_eps']}"
        return self._names.get("eps", repr(self._convention.eps))

    def _write_weights(self, side: str) -> str | None:
        role = self._convention.find_role(roles.WEIGHT_ROLES[side] + roles.MASK_ROLES[side])
        if role is None or role == side:
            return role and self._names[role]
        if role in roles.WEIGHT_ROLES[side]:
            return self._write_function("exp", self._names[role])
        mask = "~" * role.endswith("padding") + self._names[role]
        mask = f"tf.cast({mask}, tf.float32)" if self._is_tensorflow else f"(1.0 * {mask})"
        return f"({mask} / {self._write_sum(mask, -1)})"

    def _write_marginal(self, side: str) -> str:
        """One side's weights, in a shape that broadcasts against the plan."""
        axis, index = (-2, "[..., None]") if side == "a" else (-1, "[..., None, :]")
        weights = self._write_weights(side)
        return f"{weights}{index}" if weights else f"(1 / plan.shape[{axis}])"

    def _write_transport(self) -> list[str]:
        convention, cost, eps = self._convention, self._write_cost(), self._write_eps()
        iteration, (first, second) = convention.iteration, "ba" if self._is_transposed else "ab"
        matrix = self._write_transpose(cost) if self._is_transposed else cost
        fields = {name: f"result.{name}" for name in ("transport_cost", "f", "g")}
        is_adjusted = iteration.has_half_sweep
        if iteration.sweeps and iteration.start == "weights" and self._write_weights(second):
            shift = f"{eps} * {self._write_function('log', str(self._write_weights(second)))}"
            matrix, fields["g"] = f"{matrix} - {shift}[..., None, :]", f"(result.g + {shift})"
            is_adjusted = True
        if self._is_transposed:
            fields["f"], fields["g"] = fields["g"], fields["f"]
        sides = {"a": self._write_weights(first), "b": self._write_weights(second)}
        keywords = [f"{name}={weights}" for name, weights in sides.items() if weights]
        lines = [f"result = {self._write_call('sinkhorn', matrix, *keywords, f'eps={eps}')}"]
        if constant := convention.deviations.added_constant:
            lines.insert(0, f"# without the added constant {constant:g}")
        plan = self._write_transpose("result.plan") if self._is_transposed else "result.plan"
        if is_adjusted or convention.returns.scale != "mass":
            lines, plan = [*lines, f"plan = {plan}"], "plan"
        if iteration.has_half_sweep:
            sums = self._write_sum("plan", -1 if first == "a" else -2)
            lines.append(f"plan = plan * {self._write_marginal(first)} / {sums}")
        if is_adjusted:
            total = self._write_sum(self._write_sum(f"(plan * {cost})", -1), -2)
            fields["transport_cost"] = f"{total}[..., 0, 0]"
            if set(convention.returns.roles) - {*roles.PLAN_ROLES, "transport_cost", "ignore"}:
                lines.append("# the fields of `result` are those of the call above")
        return [*lines, f"return {self._write_outputs(self._write_scaled(plan), fields)}"]

    def _write_scaled(self, plan: str) -> str:
        returns, scaled = self._convention.returns, plan
        if returns.scale != "mass":
            side, axis = ("a", -2) if returns.scale == "rows" else ("b", -1)
            scaled = f"{plan} * plan.shape[{axis}]"
            if self._write_weights(side):
                scaled = f"{plan} / {self._write_marginal(side)}"
        if returns.transposed:
            return self._write_transpose(plan if scaled == plan else f"({scaled})")
        return scaled

    def _write_outputs(self, plan: str, fields: dict[str, str]) -> str:
        returns = self._convention.returns
        expressions = fields | {
            "plan": plan,
            "log_plan": self._write_function("log", plan),
            "total_score": f"-{fields['transport_cost']}",
            "ignore": "None",
        }
        for name, log_role, role in roles.POTENTIAL_ROLES.values():
            expressions[log_role] = f"{fields[name]} / ({self._write_eps()})"
            expressions[role] = self._write_function("exp", expressions[log_role])
        items = [expressions.get(role, f"result.{role}") for role in returns.roles or ["plan"]]
        if not isinstance(returns.outputs, dict):
            return ", ".join(items)
        pairs = zip(returns.outputs, items, strict=True)
        return "{" + ", ".join(f"{key!r}: {item}" for key, item in pairs) + "}"
