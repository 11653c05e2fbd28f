"""The records of the metric operations. A name that ends in `_bar` is a cotangent."""

from typing import NamedTuple

from sinkspec.backends.algorithms.primitive import Array


class ReductionOptions(NamedTuple):
    reduction: str


class TripletOptions(NamedTuple):
    distance: str
    reduction: str


class DistanceOptions(NamedTuple):
    take_root: bool
    """False for squared distances."""


class LossOptions(NamedTuple):
    is_summed: bool
    """Whether the losses are summed along the last axis."""
    scale: float
    """The factor of that sum."""


class Vectors(NamedTuple):
    x: Array


class UnitVectors(NamedTuple):
    """Both are 0 for a zero vector."""

    unit: Array
    inverse_norm: Array


class NormalizationGradientInputs(NamedTuple):
    unit: Array
    inverse_norm: Array
    unit_bar: Array


class PointSets(NamedTuple):
    f: Array
    g: Array


class PairwiseDistances(NamedTuple):
    distances: Array


class DistanceGradientInputs(NamedTuple):
    f: Array
    g: Array
    distances: Array
    """Read only with `take_root`."""
    distances_bar: Array


class DistancePairs(NamedTuple):
    x: Array
    """The distances between similar samples."""
    y: Array
    """The distances between dissimilar samples."""


class Loss(NamedTuple):
    loss: Array


class LossWithGradients(NamedTuple):
    loss: Array
    x_gradient: Array
    y_gradient: Array


class LossGradientInputs(NamedTuple):
    x: Array
    y: Array
    loss_bar: Array


class Triplets(NamedTuple):
    anchor: Array
    positive: Array
    negative: Array


class TripletGradientInputs(NamedTuple):
    anchor: Array
    positive: Array
    negative: Array
    positive_weight: Array
    """The cotangent of a cosine distance, or `get_difference_weights` of a Euclidean one."""
    negative_weight: Array
