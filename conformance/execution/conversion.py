"""Converts sinkspec's arrays to a port's arguments, and its return value to sinkspec's outputs.

Every step is a differentiable operation of the arrays' own framework.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.array_ops import ArrayOps
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention

NamedArrays = dict[str, Any]
_HOST_OPS = ArrayOps(np)
_HOST_TYPES = (np.ndarray, np.generic)  # `torch.compile` cannot trace a union of these
# An object with only these attributes is not taken for a result: they are common names.
_AMBIGUOUS_ATTRIBUTES = ("f", "g")


def is_host_value(output: Any) -> bool:
    """Whether an output is a NumPy or Python value, rather than a framework's array."""
    return isinstance(output, _HOST_TYPES) or not hasattr(output, "dtype")


class Converter:
    """The conversions of one convention, for NumPy arrays and for those of `ops`."""

    def __init__(self, convention: Convention, ops: ArrayOps) -> None:
        self._convention, self._ops, self._signature = convention, ops, convention.signature
        self._array_roles = [r for r in convention.argument_roles if r not in roles.SCALAR_ROLES]
        # `torch.compile` traces this property, which compares two tuples by identity, as false.
        self._is_transport = self._signature.is_transport
        self._has_points = convention.has_point_sets
        self._matrix_role = convention.find_role(roles.MATRIX_ROLES)
        self._weighted_sides = [
            side for side in roles.WEIGHT_ROLES if convention.get_weight_kind(side) != "uniform"
        ]

    def convert_arrays(self, arrays: Mapping[str, Any], eps: float | None) -> NamedArrays:
        """The port's array arguments, by role."""
        paired = self._pair_point_sets(arrays)
        converted = {role: self._build_array(role, paired, eps) for role in self._array_roles}
        if self._convention.domain.head_axis:
            converted = {role: array[:, None] for role, array in converted.items()}
        if self._convention.deviations.overwrites_inputs:
            return {role: x * 1 if self._is_float(x) else x for role, x in converted.items()}
        return converted

    def convert_outputs(
        self, returned: Any, arrays: Mapping[str, Any], eps: float | None
    ) -> NamedArrays:
        """The outputs that the port provides, by sinkspec's names."""
        return self.convert_named_outputs(self.name_outputs(returned), arrays, eps)

    def convert_named_outputs(
        self, named: NamedArrays, arrays: Mapping[str, Any], eps: float | None
    ) -> NamedArrays:
        """`convert_outputs`, from the result of `name_outputs`."""
        outputs, returns = dict(named), self._convention.returns
        if self._convention.domain.head_axis:
            outputs = {k: x[:, 0] if _has_head_axis(x) else x for k, x in outputs.items()}
        if not self._is_transport:
            if returns.transposed:
                return {name: self._get_ops(x).transpose(x) for name, x in outputs.items()}
            return outputs
        outputs = self._convert_transport_outputs(outputs, self._pair_point_sets(arrays), eps)
        if self._has_points:
            batch_shape = _get_pair_shape(arrays)
        elif self._convention.domain.max_batch_size == 1 and "cost" in arrays:
            batch_shape = tuple(arrays["cost"].shape)[:-2]  # a mean over one problem is its value
        else:
            return outputs
        return {name: self._restore_batch(name, x, batch_shape) for name, x in outputs.items()}

    def _get_ops(self, array: Any) -> ArrayOps:
        return _HOST_OPS if is_host_value(array) else self._ops

    def _is_float(self, array: Any) -> bool:
        return "float" in self._get_ops(array).get_dtype(array)

    def _pair_point_sets(self, arrays: Mapping[str, Any]) -> NamedArrays:
        """For point sets, one problem for each image and class, along one batch axis or none."""
        if not self._has_points:
            return dict(arrays)
        visual = arrays["visual"]
        ops, batch_shape = self._get_ops(visual), _get_pair_shape(arrays)
        port_batch = () if self._convention.domain.batch == "none" else (math.prod(batch_shape),)
        paired = {}
        for name, array in {**arrays, "visual": visual[:, None]}.items():
            core_shape = tuple(array.shape)[-1 if name in roles.WEIGHT_ROLES else -2 :]
            broadcast = ops.broadcast_to(array, (*batch_shape, *core_shape))
            paired[name] = ops.reshape(broadcast, (*port_batch, *core_shape))
        return paired

    def _restore_batch(self, name: str, output: Any, batch_shape: tuple[int, ...]) -> Any:
        """An output of an unexpected size is unchanged, so that the checks report its shape."""
        shape = tuple(getattr(output, "shape", ()))
        core_rank = {"plan": 2, "f": 1, "g": 1}.get(name, 0)
        batch_rank = max(len(shape) - core_rank, 0)
        if math.prod(shape[:batch_rank]) != math.prod(batch_shape):
            return output
        return self._get_ops(output).reshape(output, (*batch_shape, *shape[batch_rank:]))

    def _build_array(self, role: str, arrays: NamedArrays, eps: Any) -> Any:
        first = arrays[self._signature.required_names[0]]
        ops = self._get_ops(first)
        if role in arrays:
            return arrays[role]
        if role == "scores":
            return -first
        if role in roles.MATRIX_ROLES:
            return -first / eps if role == "logits" else ops.exp(-first / eps)
        if role in roles.POINT_ROLES:
            return arrays[self._signature.required_names[roles.POINT_ROLES.index(role)]]
        if role in roles.SCORE_ROLES:
            return -arrays[self._signature.required_names[roles.SCORE_ROLES.index(role)]]
        if role == "embeddings":
            return ops.concat([arrays[name] for name in self._signature.required_names], 0)
        if role in roles.INDEX_ROLES:
            indices = np.arange(first.shape[0]) + first.shape[0] * roles.INDEX_ROLES.index(role)
            return ops.asarray(indices, "int64", ops.get_device(first))
        weights = arrays["a" if role in roles.WEIGHT_ROLES["a"] + roles.MASK_ROLES["a"] else "b"]
        if role.startswith("log_"):
            return self._compute_log(weights)
        return weights > 0 if role.endswith("mask") else weights <= 0

    def _compute_log(self, array: Any) -> Any:
        """The derivative at 0 is 0, so that only the port itself can make a gradient NaN."""
        ops, is_zero = self._get_ops(array), array == 0
        return ops.where(is_zero, -math.inf, ops.log(ops.where(is_zero, 1.0, array)))

    def name_outputs(self, returned: Any) -> NamedArrays:
        """By role. Outputs that are absent or ignored are left out."""
        declared = self._convention.returns.outputs
        if declared is None:
            outputs = self._name_undeclared_outputs(returned)
        elif isinstance(declared, str):
            outputs = {declared: returned}
        elif isinstance(declared, list):
            if not isinstance(returned, tuple | list) or len(returned) != len(declared):
                raise TypeError(f"it did not return the {len(declared)} items of returns.outputs")
            outputs = dict(zip(declared, returned, strict=True))
        elif isinstance(returned, Mapping):
            outputs = {role: returned[key] for key, role in declared.items()}
        else:
            outputs = {role: getattr(returned, key) for key, role in declared.items()}
        return {role: x for role, x in outputs.items() if x is not None and role != "ignore"}

    def _name_undeclared_outputs(self, returned: Any) -> NamedArrays:
        """Accepts an array, a tuple in the outputs' order, a mapping or an object."""
        signature = self._signature
        names = [spec.name for spec in signature.outputs]
        if isinstance(returned, Mapping):
            return {name: returned.get(name) for name in names}
        if any(hasattr(returned, name) for name in names if name not in _AMBIGUOUS_ATTRIBUTES):
            return {name: getattr(returned, name, None) for name in names}
        if not isinstance(returned, tuple):
            return {names[0]: returned}
        flags = [x for x in returned if "bool" in str(getattr(x, "dtype", type(x)))]
        numeric = [x for x in returned if not any(x is flag for flag in flags)]
        outputs = dict(zip(signature.differentiable_outputs, numeric, strict=False))
        return outputs | {"converged": flags[0] if flags and self._is_transport else None}

    def _convert_transport_outputs(
        self, outputs: NamedArrays, arrays: NamedArrays, eps: Any
    ) -> NamedArrays:
        for name, (_, log_role, role) in roles.POTENTIAL_ROLES.items():
            if role in outputs:
                outputs[log_role] = self._compute_log(outputs.pop(role))
            if log_role in outputs:
                outputs[name] = eps * outputs.pop(log_role)
        if "total_score" in outputs:
            unit = eps if self._matrix_role == "logits" else 1
            outputs["transport_cost"] = -unit * outputs.pop("total_score")
        returns = self._convention.returns
        if "log_plan" in outputs:
            outputs["plan"] = self._get_ops(outputs["log_plan"]).exp(outputs.pop("log_plan"))
        if "plan" in outputs and returns.transposed:
            outputs["plan"] = self._get_ops(outputs["plan"]).transpose(outputs["plan"])
        if returns.outputs and {"f", "g"} <= set(outputs) and "cost" in arrays:
            if "plan" not in outputs:
                slack = outputs["f"][..., :, None] + outputs["g"][..., None, :] - arrays["cost"]
                outputs["plan"] = self._get_ops(slack).exp(slack / eps)
            if returns.scale != "mass":  # they are those of the rescaled plan
                del outputs["f"], outputs["g"]
        if "plan" in outputs and returns.scale != "mass":
            outputs["plan"] = self._restore_mass(outputs["plan"], arrays)
        return outputs

    def _restore_mass(self, plan: Any, arrays: NamedArrays) -> Any:
        is_rows = self._convention.returns.scale == "rows"
        if (side := "a" if is_rows else "b") not in self._weighted_sides:
            return plan / plan.shape[-2 if is_rows else -1]
        ops = self._get_ops(plan)
        weights = ops.asarray(arrays[side], ops.get_dtype(plan), ops.get_device(plan))
        return plan * (weights[..., :, None] if is_rows else weights[..., None, :])


def _has_head_axis(output: Any) -> bool:
    return tuple(getattr(output, "shape", ()))[1:2] == (1,)


def _get_pair_shape(arrays: Mapping[str, Any]) -> tuple[int, ...]:
    return arrays["visual"].shape[0], arrays["text"].shape[0]
