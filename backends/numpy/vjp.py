"""Explicit vector-Jacobian products. Each function returns its result and a pullback."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.metric import losses, pairwise, triplets
from sinkspec.backends.algorithms.metric.normalization import NORMALIZATION
from sinkspec.backends.algorithms.metric.types import (
    DistanceOptions,
    DistancePairs,
    PointSets,
    ReductionOptions,
    TripletOptions,
    Triplets,
    Vectors,
)
from sinkspec.backends.algorithms.operations import Distance, EngineName, GradientMode, Reduction
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import NO_OPTIONS, Array, Arrays, Record
from sinkspec.backends.algorithms.transport import primitives as transport
from sinkspec.backends.algorithms.transport.status import check_status
from sinkspec.backends.algorithms.transport.types import TransportInputs
from sinkspec.backends.algorithms.validation import (
    ValidatedCall,
    validate_inputs,
    validate_transport_call,
)
from sinkspec.backends.engines import select_engine
from sinkspec.backends.numpy.autodiff import (
    Pullback,
    convert_cotangent,
    linearize_primitive,
    protect_saved_outputs,
    sum_to_shape,
)
from sinkspec.backends.numpy.cupy import select_array_ops
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import SIGNATURES

__all__ = [
    "align_vjp",
    "cosine_cost_vjp",
    "distance_ratio_loss_vjp",
    "euclidean_cost_vjp",
    "sinkhorn_vjp",
    "sqeuclidean_cost_vjp",
    "triplet_loss_vjp",
]

_COTANGENT_NAMES = SIGNATURES["sinkhorn"].differentiable_outputs


class SinkhornGradients(NamedTuple):
    """`None` for a weight that was omitted, and for an `eps` that is not an array."""

    cost: Array
    a: Array
    b: Array
    eps: Array


class AlignGradients(NamedTuple):
    visual: Array
    text: Array
    a: Array
    b: Array
    eps: Array


def distance_ratio_loss_vjp(
    x: Any, y: Any, *, reduction: Reduction = "batchmean", engine: EngineName = "auto"
) -> tuple[Array, Pullback]:
    """`sinkspec.distance_ratio_loss`, with the same arguments and errors.

    Returns:
        The loss, and `pullback(cotangent=1.0)`, which returns the gradients in `x` and `y`.

    Examples:
        >>> loss, pullback = distance_ratio_loss_vjp([1.0], [1.0])
        >>> pullback()
        (array([0.5]), array([-0.5]))
    """
    inputs, options = DistancePairs(x, y), ReductionOptions(reduction)
    xp, call = _validate_arguments(losses.DISTANCE_RATIO_LOSS, inputs, options, engine)
    x, y = call.inputs
    loss_options = losses.build_loss_options(xp, x, reduction)
    primitive, pairs = losses.get_loss_primitive(loss_options), DistancePairs(x.ravel(), y.ravel())
    (loss,), pull_back_pairs = linearize_primitive(xp, primitive, pairs, loss_options, call.engine)
    loss = loss if loss_options.is_summed else loss.reshape(x.shape)

    def pull_back_loss(cotangent: Any = 1.0) -> Arrays:
        bar = convert_cotangent(xp, "cotangent", cotangent, loss)
        x_bar, y_bar = pull_back_pairs(bar if loss_options.is_summed else bar.ravel())
        return x_bar.reshape(x.shape), y_bar.reshape(y.shape)

    return loss, pull_back_loss


def triplet_loss_vjp(
    anchor: Any,
    positive: Any,
    negative: Any,
    *,
    distance: Distance = "euclidean",
    reduction: Reduction = "batchmean",
    engine: EngineName = "auto",
) -> tuple[Array, Pullback]:
    """`sinkspec.triplet_loss`, except that a callable `distance` must also return its pullback.

    Returns:
        The loss, and `pullback(cotangent=1.0)`, which returns the gradients in `anchor`,
        `positive` and `negative`.
    """
    inputs = Triplets(anchor, positive, negative)
    if callable(distance):
        distances, pull_back_distances = _linearize_custom_distance(distance, inputs)
    else:
        options = TripletOptions(distance, reduction)
        xp, call = _validate_arguments(triplets.TRIPLET_LOSS, inputs, options, engine)
        primitive, distance_options = triplets.get_distance_primitive(distance)
        distances, pull_back_distances = linearize_primitive(
            xp, primitive, call.inputs, distance_options, call.engine
        )
    loss, pull_back_loss = distance_ratio_loss_vjp(*distances, reduction=reduction, engine=engine)
    return loss, lambda cotangent=1.0: tuple(pull_back_distances(*pull_back_loss(cotangent)))


def cosine_cost_vjp(f: Any, g: Any, *, engine: EngineName = "auto") -> tuple[Array, Pullback]:
    """`sinkspec.cosine_cost`, and `pullback(cotangent=1.0)` for the gradients in `f` and `g`."""
    xp, call = _validate_arguments(pairwise.COSINE_COST, PointSets(f, g), NO_OPTIONS, engine)
    return _linearize_cosine_cost(xp, call.inputs, call.engine)


def euclidean_cost_vjp(f: Any, g: Any, *, engine: EngineName = "auto") -> tuple[Array, Pullback]:
    """`sinkspec.euclidean_cost`, and `pullback(cotangent=1.0)` for the gradients in `f` and `g`."""
    xp, call = _validate_arguments(pairwise.EUCLIDEAN_COST, PointSets(f, g), NO_OPTIONS, engine)
    return _linearize_distance_cost(xp, call, take_root=True)


def sqeuclidean_cost_vjp(f: Any, g: Any, *, engine: EngineName = "auto") -> tuple[Array, Pullback]:
    """`sinkspec.sqeuclidean_cost`, and `pullback(cotangent=1.0)` for the gradients in `f`, `g`."""
    xp, call = _validate_arguments(pairwise.SQEUCLIDEAN_COST, PointSets(f, g), NO_OPTIONS, engine)
    return _linearize_distance_cost(xp, call, take_root=False)


def sinkhorn_vjp(
    cost: Any,
    a: Any = None,
    b: Any = None,
    *,
    eps: Any,
    tol: float | None = None,
    max_iter: int | None = None,
    sweeps: int | None = None,
    init: Any = None,
    grad: GradientMode = "exact",
    engine: EngineName = "auto",
) -> tuple[SinkhornResult[Any], Callable[..., SinkhornGradients]]:
    """`sinkspec.sinkhorn`, with the same arguments and errors.

    Returns:
        The result, and a pullback that accepts a cotangent for any of `plan`, `transport_cost`,
        `objective`, `f` and `g`, and returns the gradients in `cost`, `a`, `b` and `eps`.

    Examples:
        >>> result, pullback = sinkhorn_vjp([[0, 1], [1, 0]], eps=0.5)
        >>> pullback(objective=1.0).cost.round(2)
        array([[0.44, 0.06],
               [0.06, 0.44]])
    """
    xp = select_array_ops(cost, a, b, eps)
    call = validate_transport_call(
        xp, "sinkhorn", {"cost": cost}, a=a, b=b, eps=eps, tol=tol, max_iter=max_iter,
        sweeps=sweeps, init=init, grad=grad, engine=engine,
    )  # fmt: skip
    return _linearize_transport(xp, call, call.inputs)


def align_vjp(
    visual: Any,
    text: Any,
    a: Any = None,
    b: Any = None,
    *,
    eps: Any = 0.1,
    tol: float | None = None,
    max_iter: int | None = None,
    sweeps: int | None = None,
    init: Any = None,
    grad: GradientMode = "exact",
    engine: EngineName = "auto",
) -> tuple[SinkhornResult[Any], Callable[..., AlignGradients]]:
    """`sinkspec.align`, with the same arguments and errors.

    Returns:
        The result, and a pullback that accepts the cotangents that `sinkhorn_vjp`'s does, and
        returns the gradients in `visual`, `text`, `a`, `b` and `eps`.
    """
    xp = select_array_ops(visual, text, a, b, eps)
    call = validate_transport_call(
        xp, "align", {"visual": visual, "text": text}, a=a, b=b, eps=eps, tol=tol,
        max_iter=max_iter, sweeps=sweeps, init=init, grad=grad, engine=engine,
    )  # fmt: skip
    visual, text = call.inputs.visual, call.inputs.text
    points = PointSets(*[x.reshape(-1, x.shape[-1]) for x in (visual, text)])
    flat_cost, pull_back_cost = _linearize_cosine_cost(xp, points, call.engine)
    cost = flat_cost.reshape(*visual.shape[:2], *text.shape[:2]).swapaxes(1, 2)
    result, pull_back_transport = _linearize_transport(xp, call, call.inputs.with_cost(cost))

    def pull_back_alignment(*cotangents: Any, **named_cotangents: Any) -> AlignGradients:
        cost_bar, a_bar, b_bar, eps_bar = pull_back_transport(*cotangents, **named_cotangents)
        visual_bar, text_bar = pull_back_cost(cost_bar.swapaxes(1, 2).reshape(flat_cost.shape))
        if a is not None:
            a_bar = a_bar.reshape(xp.asarray(a, xp.get_dtype(a_bar)).shape)
        visual_bar, text_bar = visual_bar.reshape(visual.shape), text_bar.reshape(text.shape)
        return AlignGradients(visual_bar, text_bar, a_bar, b_bar, eps_bar)

    return result, pull_back_alignment


def _validate_arguments(
    algorithm: Algorithm, inputs: Record, options: Any, engine: str
) -> tuple[Ops, ValidatedCall]:
    xp = select_array_ops(*inputs)
    inputs = validate_inputs(xp, algorithm.signature, inputs, options)
    return xp, ValidatedCall(inputs, options, select_engine(xp, engine, inputs[0]))


def _linearize_custom_distance(distance: Any, inputs: Triplets) -> tuple[DistancePairs, Pullback]:
    sides = [distance(inputs.anchor, other) for other in (inputs.positive, inputs.negative)]
    if not all(isinstance(side, tuple) and callable(side[-1]) for side in sides):
        raise TypeError("distance must return (distances, pullback), as a _vjp function does")
    (x, pull_back_x), (y, pull_back_y) = sides

    def pull_back_distances(x_bar: Array, y_bar: Array) -> Triplets:
        anchor_bar_from_x, positive_bar = pull_back_x(x_bar)
        anchor_bar_from_y, negative_bar = pull_back_y(y_bar)
        return Triplets(anchor_bar_from_x + anchor_bar_from_y, positive_bar, negative_bar)

    return DistancePairs(x, y), pull_back_distances


def _linearize_cosine_cost(xp: Ops, inputs: PointSets, engine: Engine) -> tuple[Array, Pullback]:
    (f, pull_back_f), (g, pull_back_g) = [
        linearize_primitive(xp, NORMALIZATION, Vectors(x), NO_OPTIONS, engine) for x in inputs
    ]
    cost = 1 - f.unit @ g.unit.mT

    def pull_back_cost(cotangent: Any = 1.0) -> Arrays:
        bar = -convert_cotangent(xp, "cotangent", cotangent, cost)
        (f_bar,) = pull_back_f(sum_to_shape(bar @ g.unit, f.unit))
        (g_bar,) = pull_back_g(sum_to_shape(bar.mT @ f.unit, g.unit))
        return f_bar, g_bar

    return cost, pull_back_cost


def _linearize_distance_cost(
    xp: Ops, call: ValidatedCall, take_root: bool
) -> tuple[Array, Pullback]:
    primitive, options = pairwise.get_distance_primitive(take_root), DistanceOptions(take_root)
    inputs = pairwise.broadcast_point_sets(xp, call.inputs)
    outputs, pull_back_distances = linearize_primitive(xp, primitive, inputs, options, call.engine)
    cost = protect_saved_outputs(primitive, outputs).distances

    def pull_back_cost(cotangent: Any = 1.0) -> Arrays:
        gradients = pull_back_distances(convert_cotangent(xp, "cotangent", cotangent, cost))
        return tuple(map(sum_to_shape, gradients, call.inputs))

    return cost, pull_back_cost


def _linearize_transport(
    xp: Ops, call: ValidatedCall, inputs: TransportInputs
) -> tuple[SinkhornResult[Any], Callable[..., SinkhornGradients]]:
    options, engine, primitive = call.options, call.engine, transport.select_primitive(call.options)
    result = xp.run_algorithm(transport.TRANSPORT, inputs, options, engine)
    check_status(xp, inputs, options, result)

    def pull_back_result(
        plan: Any = None,
        transport_cost: Any = None,
        objective: Any = None,
        f: Any = None,
        g: Any = None,
    ) -> SinkhornGradients:
        names = _COTANGENT_NAMES
        cotangents = [
            bar if bar is None else convert_cotangent(xp, name, bar, getattr(result, name))
            for name, bar in zip(names, (plan, transport_cost, objective, f, g), strict=True)
        ]
        if all(bar is None for bar in cotangents):
            raise TypeError(f"pass a cotangent for at least one of {', '.join(names)}")
        batched_inputs = transport.broadcast_inputs(xp, inputs)
        gradients = xp.call_eagerly(
            primitive.run_pullback, batched_inputs, result, cotangents, options, engine
        )
        pairs = [(getattr(inputs, k), getattr(gradients, k)) for k in SinkhornGradients._fields]
        return SinkhornGradients(
            *[
                x if x is None else xp.full_like(x, 0) if bar is None else sum_to_shape(bar, x)
                for x, bar in pairs
            ]
        )

    return protect_saved_outputs(primitive, result), pull_back_result
