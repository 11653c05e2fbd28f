"""The ways in which a port might be called, starting with those that its signature suggests."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sinkspec.conformance.identification.declarations import Declarations
from sinkspec.conformance.identification.name_hints import get_hints
from sinkspec.conformance.identification.signatures import Parameter
from sinkspec.conformance.storage import roles
from sinkspec.conformance.storage.convention import (
    Constant,
    Convention,
    ConventionError,
    Parameters,
)
from sinkspec.spec.signatures import SIGNATURES, Signature

# What a required parameter receives until a probe shows its role.
TRIAL_EPS, TRIAL_COUNT, TRIAL_THRESHOLD = 0.5, 10, 1e-6
_HINTED_CONSTANTS: dict[str, Constant] = {
    "eps": TRIAL_EPS,
    "count": TRIAL_COUNT,
    "threshold": TRIAL_THRESHOLD,
    "device": "cpu",
    "unit": 1,
    "offset": 0.0,
}
_ANNOTATED_CONSTANTS: dict[str, list[Constant]] = {
    "float": [TRIAL_EPS],
    "int": [TRIAL_COUNT, 1],
    "bool": [False, True],
}
_MAX_VISITED_COMBINATIONS = 30_000


class Candidate(NamedTuple):
    penalty: float
    """How far it is from what the names suggest."""
    convention: Convention


class _Choice(NamedTuple):
    """With neither a role nor a constant, the parameter keeps its default."""

    penalty: float
    role: str | tuple[str, ...] | None = None
    constant: Constant | None = None


def _get_declared_choice(role: str | list[str]) -> _Choice:
    """Probes pass the matrix as "cost", and numbers as constants."""
    if isinstance(role, list):
        return _Choice(0, tuple(role))
    if role in roles.EPS_ROLES + roles.COUNT_ROLES:
        return _Choice(0, constant=TRIAL_EPS if role in roles.EPS_ROLES else TRIAL_COUNT)
    return _Choice(0, "cost" if role in roles.MATRIX_ROLES else role)


def _iterate_transport_choices(signature: Signature, hints: Sequence[str]) -> Iterator[_Choice]:
    if signature.name == "sinkhorn":
        yield _Choice(0 if "matrix" in hints else 1, "cost")
    else:
        yield from (_Choice(1, role) for role in roles.POINT_ROLES)
        yield from (_Choice(1.2, role) for role in signature.required_names)
    for side, log_role in roles.WEIGHT_ROLES.values():
        yield _Choice(0 if side in hints else 1.5, side)
        yield _Choice(0 if log_role in hints else 1 if side in hints else 1.6, log_role)
    masks = [role for side in roles.MASK_ROLES.values() for role in side]
    yield from (_Choice(0, role) for role in masks if role in hints)


def _iterate_array_choices(signature: Signature, hints: Sequence[str]) -> Iterator[_Choice]:
    if signature.is_transport:
        yield from _iterate_transport_choices(signature, hints)
        return
    names = signature.required_names
    # A name that says "positive" is a claim. If the probes contradict it, the port is wrong.
    claims = {"anchor": ["anchor"], "positive": ["positive", "x"], "negative": ["negative", "y"]}
    claimed = [role for hint in hints for role in claims.get(hint, []) if role in names]
    yield from (_Choice(not claimed, role) for role in claimed or names)
    if signature.name == "triplet_loss":
        yield from (_Choice(2, role) for role in (names, "embeddings"))


def _iterate_choices(
    signature: Signature, parameter: Parameter, declarations: Declarations
) -> Iterator[_Choice]:
    role, constant = declarations.get_assignment(parameter)
    if role is not None or constant is not None:
        yield _get_declared_choice(role) if role is not None else _Choice(0, constant=constant)
        return
    hints, annotation = get_hints(parameter), parameter.annotation
    may_be_array = not (parameter.is_constructor or "." in parameter.name)
    may_be_array &= annotation not in (*_ANNOTATED_CONSTANTS, "str") and parameter.default is None
    if may_be_array and "index_tuple" in hints and signature.name == "triplet_loss":
        yield _Choice(0, roles.INDEX_ROLES)
    arrays = list(_iterate_array_choices(signature, hints)) if may_be_array else []
    if not parameter.is_required:
        # Optional weights are part of what the port claims, and so they are checked.
        weights = [role for side in roles.WEIGHT_ROLES.values() for role in side]
        hinted = [each for each in arrays if not each.penalty and each.role in weights]
        yield from [*hinted, _Choice(2 * bool(hinted))]
        yield from (x._replace(penalty=3) for x in arrays if x.role in signature.required_names)
        return
    yield from (x._replace(penalty=0) if x.role == parameter.name else x for x in arrays)
    if signature.name == "distance_ratio_loss" and may_be_array:
        pairs = zip(("positive", "negative"), roles.SCORE_ROLES, strict=True)
        is_score = any(word in parameter.name.lower() for word in ("score", "sim", "logit"))
        yield from (_Choice(0.5, role) for hint, role in pairs if hint in hints and is_score)
    neutral = _HINTED_CONSTANTS | ({} if signature.is_transport else {"eps": 1.0})
    yield from (_Choice(0, constant=neutral[hint]) for hint in hints if hint in neutral)
    for index, value in enumerate(_ANNOTATED_CONSTANTS.get(annotation, [])):
        yield _Choice(0.5 + index, constant=value)
    if signature.is_transport and not parameter.is_constructor:
        # A count goes first: a size would do as a count, but a count fails as a size.
        yield from [_Choice(0.2, constant=TRIAL_COUNT)] * ("size" in hints)
        yield from (_Choice(0.6 if "size" in hints else 4, role) for role in roles.SIZE_ROLES)
    if annotation not in _ANNOTATED_CONSTANTS:
        yield _Choice(0 if "none" in hints else 3, "none")
        yield _Choice(2.5, constant=neutral["eps"])
        yield from (_Choice(2.6, constant=TRIAL_COUNT), _Choice(3, constant=False))


def _iterate_combinations(choices: Sequence[Sequence[_Choice]]) -> Iterator[list[_Choice]]:
    """In the order of their total penalties. Each list of choices must be sorted by penalty."""
    heap = [(0.0, (0,) * len(choices), 0)]
    for _ in range(_MAX_VISITED_COMBINATIONS):
        if not heap:
            return
        penalty, indices, first_position = heapq.heappop(heap)
        yield [options[index] for options, index in zip(choices, indices, strict=True)]
        # Advancing only this position and later ones reaches each combination once.
        for position in range(first_position, len(choices)):
            options, index = choices[position], indices[position]
            if index + 1 < len(options):
                advanced = (*indices[:position], index + 1, *indices[position + 1 :])
                increase = options[index + 1].penalty - options[index].penalty
                heapq.heappush(heap, (penalty + increase, advanced, position))


def _build_convention(
    signature: Signature, parameters: Sequence[Parameter], choices: Sequence[_Choice]
) -> Convention | None:
    used = [each.role for each in choices if each.role not in (None, "none")]
    weight_roles = {role for side in roles.WEIGHT_ROLES.values() for role in side if role in used}
    mixes_logarithms = len({role.startswith("log_") for role in weight_roles}) > 1
    if len(set(used)) < len(used) or (mixes_logarithms and any(each.penalty for each in choices)):
        return None
    tables: list[dict[str, Any]] = [{"arguments": {}, "constants": {}} for _ in range(2)]
    for parameter, (_, role, constant) in zip(parameters, choices, strict=True):
        if role is not None:
            value = role if isinstance(role, str) else list(role)
            tables[parameter.is_constructor]["arguments"][parameter.name] = value
        elif constant is not None:
            tables[parameter.is_constructor]["constants"][parameter.name] = constant
    if not tables[0]["arguments"]:
        return None
    eps = 1.0 if signature.is_transport else None
    try:
        return Convention(
            op=signature.name, eps=eps, constructor=Parameters(**tables[1]), **tables[0]
        )
    except ConventionError:  # the roles do not provide the operation's arrays
        return None


def iterate_candidates(
    op: str, parameters: Sequence[Parameter], declarations: Declarations
) -> Iterator[Candidate]:
    """Conventions that say only which parameter receives which array, and how else to fill them."""
    signature = SIGNATURES[op]
    choices = [
        sorted(_iterate_choices(signature, each, declarations), key=lambda x: x[0])
        for each in parameters
    ]
    seen = set()
    for combination in _iterate_combinations(choices):
        key = repr([each[1:] for each in combination])
        if key not in seen and (
            convention := _build_convention(signature, parameters, combination)
        ):
            seen.add(key)
            yield Candidate(sum(each.penalty for each in combination), convention)
