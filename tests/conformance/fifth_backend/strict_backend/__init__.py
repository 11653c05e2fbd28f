"""A backend for array-api-strict, written as a third party would."""

import array_api_strict

from sinkspec.backends.algorithms.operations import Operations
from sinkspec.backends.algorithms.ops import Ops

OPS = Ops(array_api_strict)
_operations = Operations(OPS)

distance_ratio_loss = _operations.distance_ratio_loss
triplet_loss = _operations.triplet_loss
cosine_cost = _operations.cosine_cost
euclidean_cost = _operations.euclidean_cost
sqeuclidean_cost = _operations.sqeuclidean_cost
sinkhorn = _operations.sinkhorn
align = _operations.align


def owns(array):
    return type(array).__module__.startswith("array_api_strict")
