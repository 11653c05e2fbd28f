"""The names under which a file may hold a port's own arguments, and their conversion back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import Convention
from sinkspec.spec.signatures import Signature

_CONVERSIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    **dict.fromkeys(("scores", *roles.SCORE_ROLES), lambda x, eps: -x),
    "logits": lambda x, eps: -eps * x,
    "gibbs_kernel": lambda x, eps: -eps * np.log(x),
    **dict.fromkeys(("log_a", "log_b"), lambda x, eps: np.exp(x)),
    **dict.fromkeys(("row_mask", "column_mask"), lambda x, eps: _normalize_mask(x)),
    **dict.fromkeys(("row_padding", "column_padding"), lambda x, eps: _normalize_mask(1 - x)),
}


def _normalize_mask(mask: np.ndarray) -> np.ndarray:
    return mask / mask.sum(-1, keepdims=True)


class Argument(NamedTuple):
    """What an array of a file is to the operation."""

    parameter: str
    """The operation's parameter that it provides."""
    role: str

    def convert_array(self, array: np.ndarray, eps: float) -> np.ndarray:
        """Invalid values become NaN, which the reference reports."""
        with np.errstate(all="ignore"):
            return _CONVERSIONS[self.role](array, eps) if self.role in _CONVERSIONS else array


def _find_parameter(signature: Signature, role: str) -> str | None:
    for alternative in roles.get_data_alternatives(signature):
        if role in alternative and len(alternative) == len(signature.required_names):
            return signature.required_names[alternative.index(role)]
    sides = roles.WEIGHT_ROLES.items()
    return next((side for side, names in sides if role in names + roles.MASK_ROLES[side]), None)


def list_arguments(signature: Signature, convention: Convention | None) -> dict[str, Argument]:
    """By name, in order of precedence: the port's parameters, their roles, then the operation's.

    The port's name wins, because a port may call its logits `cost`.
    """
    named_roles = list(convention.iterate_roles()) if convention else []
    named_roles += [(role, role) for _, role in named_roles]
    arguments: dict[str, Argument] = {}
    for name, role in named_roles:
        if not name.isdigit() and (parameter := _find_parameter(signature, role)):
            arguments.setdefault(name, Argument(parameter, role))
    for spec in signature.arrays:
        if spec.role in ("data", "weights"):
            arguments.setdefault(spec.name, Argument(spec.name, spec.name))
    return arguments
