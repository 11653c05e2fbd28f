"""The roles that a convention may give to a port's arguments and outputs."""

from collections.abc import Collection

from sinkspec.spec.signatures import Batching, Signature

MATRIX_ROLES = ("cost", "scores", "logits", "gibbs_kernel")
POINT_ROLES = ("row_points", "column_points")
WEIGHT_ROLES = {"a": ("a", "log_a"), "b": ("b", "log_b")}
# A mask is true for a real point, and padding is true for the others.
MASK_ROLES = {"a": ("row_mask", "row_padding"), "b": ("column_mask", "column_padding")}
EPS_ROLES = ("eps", "inverse_eps")
EPS_DEPENDENT_ROLES = (*EPS_ROLES, "logits", "gibbs_kernel")
COUNT_ROLES = ("sweeps", "half_sweeps")
SIZE_ROLES = ("row_count", "column_count")
SCORE_ROLES = ("positive_scores", "negative_scores")
# "embeddings" is the anchors, the positives and the negatives, concatenated in that order.
INDEX_ROLES = ("anchor_indices", "positive_indices", "negative_indices")
SCALAR_ROLES = (*EPS_ROLES, *COUNT_ROLES, *SIZE_ROLES, "none")

PLAN_ROLES = ("plan", "log_plan")
VALUE_ROLES = ("transport_cost", "objective", "total_score")
POTENTIAL_ROLES = {"f": ("f", "log_u", "u"), "g": ("g", "log_v", "v")}
_DIAGNOSTIC_ROLES = ("converged", "iterations", "ignore")


def has_optional_batch_axis(signature: Signature) -> bool:
    """Whether a port of this operation may be written for one problem, for a batch, or both."""
    return signature.batching is Batching.BROADCAST and not signature.batch_dimensions


def get_port_array_names(signature: Signature) -> tuple[str, ...]:
    """The arrays that a port without a convention receives, in positional order."""
    roles = ("data", "weights") if has_optional_batch_axis(signature) else ("data",)
    return tuple(spec.name for spec in signature.arrays if spec.role in roles)


def get_default_roles(signature: Signature) -> list[str]:
    return [*get_port_array_names(signature), *["eps"] * signature.is_transport]


def get_data_alternatives(signature: Signature) -> list[tuple[str, ...]]:
    """Each set of roles that provides the operation's required arrays."""
    others: dict[str, list[tuple[str, ...]]] = {
        "sinkhorn": [(role,) for role in MATRIX_ROLES[1:]],
        "align": [POINT_ROLES],
        "distance_ratio_loss": [SCORE_ROLES],
        "triplet_loss": [("embeddings", *INDEX_ROLES)],
    }
    return [signature.required_names, *others.get(signature.name, [])]


def get_data_roles(signature: Signature) -> list[str]:
    return [role for alternative in get_data_alternatives(signature) for role in alternative]


def get_constructor_roles(signature: Signature) -> list[str]:
    return [*(EPS_ROLES + COUNT_ROLES) * signature.is_transport, "none"]


def get_argument_roles(signature: Signature) -> list[str]:
    tables = (WEIGHT_ROLES, MASK_ROLES)
    weights = [role for table in tables for side in table.values() for role in side]
    transport_roles = [*weights, *SIZE_ROLES] * signature.is_transport
    return [*get_data_roles(signature), *transport_roles, *get_constructor_roles(signature)]


def get_output_roles(signature: Signature) -> list[str]:
    if not signature.is_transport:
        return [signature.outputs[0].name, "ignore"]
    potentials = [role for side in POTENTIAL_ROLES.values() for role in side]
    return [*PLAN_ROLES, *VALUE_ROLES, *potentials, *_DIAGNOSTIC_ROLES]


def includes_result(output_roles: Collection[str]) -> bool:
    """Whether these outputs can be checked. One potential without the other cannot."""
    sides = [set(side) & set(output_roles) for side in POTENTIAL_ROLES.values()]
    return all(sides) or bool(set(output_roles).difference(_DIAGNOSTIC_ROLES, *sides))
