"""Operations of one family share their checks and diagnoses. The signature decides the family."""

from enum import Enum, auto
from functools import cache

import numpy as np

from sinkspec.spec.operations import OPERATIONS
from sinkspec.spec.signatures import Batching, Signature


class Family(Enum):
    ELEMENTWISE_LOSS = auto()
    EMBEDDING_LOSS = auto()
    PAIRWISE_COST = auto()
    COST_TRANSPORT = auto()  # the caller provides the cost
    FEATURE_TRANSPORT = auto()  # the operation computes the cost from features


def get_family(signature: Signature) -> Family:
    if signature.is_transport:
        has_cost = "cost" in signature.required_names
        return Family.COST_TRANSPORT if has_cost else Family.FEATURE_TRANSPORT
    return {
        Batching.PAIRED: Family.ELEMENTWISE_LOSS,
        Batching.EQUAL: Family.EMBEDDING_LOSS,
        Batching.BROADCAST: Family.PAIRWISE_COST,
    }[signature.batching]


@cache
def get_cost_degree(op: str) -> int:
    """k such that cost(s·f, s·g) = sᵏ·cost(f, g): 0 for a cosine, 1 or 2 for a distance."""
    operation = OPERATIONS[op]
    f, g = np.array([[1.0, 2.0]]), np.array([[3.0, 1.0]])
    return round(np.log2(operation.reference(2 * f, 2 * g) / operation.reference(f, g)).item())
