"""Sinkhorn transport and the distance-ratio loss, for NumPy, PyTorch, JAX and TensorFlow.

Each function returns the array type that it is given, on the same device.
"""

from typing import Any, TypeVar

from sinkspec.backends.algorithms.autograph import disable_autograph
from sinkspec.backends.algorithms.operations import Distance, EngineName, GradientMode, Reduction
from sinkspec.dispatch import Dispatcher
from sinkspec.spec.result import ConvergenceWarning, SinkhornResult, Status

__all__ = [
    "ConvergenceWarning",
    "SinkhornResult",
    "Status",
    "align",
    "cosine_cost",
    "distance_ratio_loss",
    "euclidean_cost",
    "sinkhorn",
    "sqeuclidean_cost",
    "triplet_loss",
]

_T = TypeVar("_T")
_dispatcher = Dispatcher()


@disable_autograph
def sinkhorn(
    cost: _T,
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
) -> SinkhornResult[_T]:
    """Solves a batch of entropic optimal transport problems.

    The plan T ≥ 0 has row sums `a` and column sums `b`, and minimises ⟨T, cost⟩ + eps·Σ T log T.

    Args:
        cost: An array `(..., M, N)`. An entry of +inf forbids that pair.
        a: The row weights `(..., M)`; uniform by default. A weight of 0 marks padding.
        b: The column weights `(..., N)`, with the same total as `a`; uniform by default.
        eps: The regularisation: a number, or an array that broadcasts over the batch. The number
            0 solves the unregularised linear program.
        tol: The residual at which each problem stops. The default is 1e-4 in float32 and 1e-9 in
            float64.
        max_iter: The most iterations for each problem. The default is 2,000.
        sweeps: If given, runs exactly this many unaccelerated sweeps, with no stopping test.
        init: Potentials `(f, g)`, or an earlier result, to start from.
        grad: "exact" for the true derivatives, or "fixed_plan" to treat the plan as a constant.
        engine: "native" for the framework's own operations, "fused" for compiled kernels, or
            "auto" for the kernels on the CPU and the native engine elsewhere.

    Returns:
        The plan, its cost and objective, the potentials, and each problem's convergence status.

    Raises:
        ValueError: A shape or an option is invalid. In eager code, also if a weight is negative,
            the totals of `a` and `b` differ, or an array `eps` is not positive.
        TypeError: An argument is not real numbers, or the arrays come from several frameworks.

    Warns:
        ConvergenceWarning: In eager code, if any problem did not converge.

    Examples:
        >>> sinkhorn([[0, 1], [1, 0]], eps=0.5).plan.round(2)
        array([[0.44, 0.06],
               [0.06, 0.44]])
    """
    return _dispatcher.sinkhorn(
        cost, a, b, eps=eps, tol=tol, max_iter=max_iter, sweeps=sweeps, init=init, grad=grad,
        engine=engine,
    )  # fmt: skip


@disable_autograph
def align(
    visual: _T,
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
) -> SinkhornResult[_T]:
    """Runs `sinkhorn` on the cosine cost between every image and every class.

    The logits of PLOT (prompt learning with optimal transport) are `scale * (1 - transport_cost)`.

    Args:
        visual: The features `(B, M, D)` of M patches of each of B images.
        text: The features `(C, N, D)` of N prompts for each of C classes.
        a: The patch weights: `(M,)`, `(B, M)` or `(B, C, M)`. They are uniform by default.
        b: The prompt weights: `(N,)`, `(C, N)` or `(B, C, N)`. They are uniform by default.
        eps, tol, max_iter, sweeps, init, grad, engine: As in `sinkhorn`.

    Returns:
        The result of `sinkhorn`, with batch shape `(B, C)`.

    Raises:
        ValueError, TypeError: As in `sinkhorn`.

    Examples:
        >>> image, classes = [[[1, 0], [0, 1]]], [[[1, 0], [0, 1]], [[-1, 0], [0, -1]]]
        >>> align(image, classes).transport_cost.round(2)
        array([[0., 1.]])
    """
    return _dispatcher.align(
        visual, text, a, b, eps=eps, tol=tol, max_iter=max_iter, sweeps=sweeps, init=init,
        grad=grad, engine=engine,
    )  # fmt: skip


@disable_autograph
def distance_ratio_loss(
    x: _T, y: Any, *, reduction: Reduction = "batchmean", engine: EngineName = "auto"
) -> _T:
    """Computes −log(e^−x / (e^−x + e^−y)), which equals softplus(x − y).

    Args:
        x: Distances between similar samples.
        y: Distances between dissimilar samples. They pair with `x` element by element, and are
            never broadcast.
        reduction: "batchmean" divides the sum by the size of the first dimension, and "mean"
            divides it by the element count. "sum" does not divide, and "none" does not sum.
        engine: As in `sinkhorn`.

    Returns:
        A scalar, or an array with the shape of `x` if `reduction` is "none".

    Raises:
        ValueError: `x` and `y` differ in element count or first dimension, or an option is invalid.
        TypeError: An argument is not real numbers, or the arrays come from several frameworks.

    Examples:
        >>> round(float(distance_ratio_loss([1.0], [1.0])), 4)
        0.6931
    """
    return _dispatcher.distance_ratio_loss(x, y, reduction=reduction, engine=engine)


@disable_autograph
def triplet_loss(
    anchor: _T,
    positive: Any,
    negative: Any,
    *,
    distance: Distance = "euclidean",
    reduction: Reduction = "batchmean",
    engine: EngineName = "auto",
) -> _T:
    """Computes `distance_ratio_loss` of the distances from each anchor to two other samples.

    Args:
        anchor: Embeddings `(..., D)`.
        positive: Embeddings of samples that are similar to the anchors, with the same shape.
        negative: Embeddings of samples that are dissimilar to the anchors, with the same shape.
        distance: "euclidean", "sqeuclidean", "cosine", or a function `(anchor, other)` that returns
            distances. With a function, the samples may be anything that it accepts.
        reduction, engine: As in `distance_ratio_loss`.

    Returns:
        A scalar, or one loss for each triplet if `reduction` is "none".

    Raises:
        ValueError: The shapes differ, or an option is invalid.
        TypeError: An argument is not real numbers, or the arrays come from several frameworks.

    Examples:
        >>> round(float(triplet_loss([[0, 0]], [[0, 1]], [[3, 4]])), 4)
        0.0181
    """
    return _dispatcher.triplet_loss(
        anchor, positive, negative, distance=distance, reduction=reduction, engine=engine
    )


@disable_autograph
def cosine_cost(f: _T, g: Any, *, engine: EngineName = "auto") -> _T:
    """Computes 1 minus the cosine similarity of every pair of points.

    A zero vector has cost 1 and gradient 0.

    Args:
        f: Points `(..., M, D)`.
        g: Points `(..., N, D)`. The batch axes broadcast.
        engine: As in `sinkhorn`.

    Returns:
        An array `(..., M, N)`.

    Raises:
        ValueError: The shapes do not match, or `engine` is invalid.
        TypeError: An argument is not real numbers, or the arrays come from several frameworks.

    Examples:
        >>> cosine_cost([[2, 0]], [[5, 0], [0, 1], [-1, 0]])
        array([[0., 1., 2.]])
    """
    return _dispatcher.cosine_cost(f, g, engine=engine)


@disable_autograph
def euclidean_cost(f: _T, g: Any, *, engine: EngineName = "auto") -> _T:
    """Computes the Euclidean distance of every pair of points.

    Coincident points have distance 0 and gradient 0.

    Args:
        f, g, engine: As in `cosine_cost`.

    Returns:
        An array `(..., M, N)`.

    Raises:
        ValueError, TypeError: As in `cosine_cost`.

    Examples:
        >>> euclidean_cost([[0, 0]], [[3, 4], [0, 0]])
        array([[5., 0.]])
    """
    return _dispatcher.euclidean_cost(f, g, engine=engine)


@disable_autograph
def sqeuclidean_cost(f: _T, g: Any, *, engine: EngineName = "auto") -> _T:
    """Computes the squared Euclidean distance of every pair of points.

    Args:
        f, g, engine: As in `cosine_cost`.

    Returns:
        An array `(..., M, N)`.

    Raises:
        ValueError, TypeError: As in `cosine_cost`.

    Examples:
        >>> sqeuclidean_cost([[0, 0]], [[3, 4], [0, 0]])
        array([[25.,  0.]])
    """
    return _dispatcher.sqeuclidean_cost(f, g, engine=engine)
