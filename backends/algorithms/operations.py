"""The operations on one framework's arrays. `sinkspec.NAME` documents each of them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from sinkspec.backends.algorithms.autograph import disable_autograph
from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.fast_path import solve_with_cached_plan
from sinkspec.backends.algorithms.metric import losses, pairwise, triplets
from sinkspec.backends.algorithms.metric.types import (
    DistancePairs,
    PointSets,
    ReductionOptions,
    TripletOptions,
    Triplets,
)
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import NO_OPTIONS, Record
from sinkspec.backends.algorithms.transport import primitives as transport
from sinkspec.backends.algorithms.transport.status import check_status
from sinkspec.backends.algorithms.validation import validate_inputs, validate_transport_call
from sinkspec.backends.engines import select_engine
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import SIGNATURES

T = TypeVar("T")
EngineName = Literal["auto", "native", "fused"]
GradientMode = Literal["exact", "fixed_plan"]
Reduction = Literal["batchmean", "mean", "sum", "none"]
Distance = Literal["euclidean", "sqeuclidean", "cosine"] | Callable[[Any, Any], Any]


def _prepare_methods(cls: type[T]) -> type[T]:
    for name in SIGNATURES:
        # Python names a function by its `__qualname__` when an argument is unknown or missing.
        disable_autograph(vars(cls)[name]).__qualname__ = name
    return cls


@_prepare_methods
class Operations:
    """One method for each operation in `SIGNATURES`, computed with `xp`."""

    def __init__(self, xp: Ops) -> None:
        self._xp = xp

    def select_ops(self, *arguments: Any) -> Ops:
        """The `Ops` for a call with these array arguments."""
        return self._xp

    def _run_operation(
        self, algorithm: Algorithm, inputs: Record, options: Any, engine: str
    ) -> Any:
        xp = self.select_ops(*inputs)
        inputs = validate_inputs(xp, algorithm.signature, inputs, options)
        return xp.run_algorithm(algorithm, inputs, options, select_engine(xp, engine, inputs[0]))

    def distance_ratio_loss(
        self, x: T, y: Any, *, reduction: Reduction = "batchmean", engine: EngineName = "auto"
    ) -> T:
        """softplus(x − y), reduced. See `sinkspec.distance_ratio_loss`."""
        inputs, options = DistancePairs(x, y), ReductionOptions(reduction)
        return self._run_operation(losses.DISTANCE_RATIO_LOSS, inputs, options, engine)

    def triplet_loss(
        self,
        anchor: T,
        positive: Any,
        negative: Any,
        *,
        distance: Distance = "euclidean",
        reduction: Reduction = "batchmean",
        engine: EngineName = "auto",
    ) -> T:
        """The distance-ratio loss of triplets of samples. See `sinkspec.triplet_loss`."""
        if callable(distance):
            x, y = distance(anchor, positive), distance(anchor, negative)
            return self.distance_ratio_loss(x, y, reduction=reduction, engine=engine)
        inputs, options = Triplets(anchor, positive, negative), TripletOptions(distance, reduction)
        return self._run_operation(triplets.TRIPLET_LOSS, inputs, options, engine)

    def cosine_cost(self, f: T, g: Any, *, engine: EngineName = "auto") -> T:
        """1 − the cosine similarity of each pair of points. See `sinkspec.cosine_cost`."""
        return self._run_operation(pairwise.COSINE_COST, PointSets(f, g), NO_OPTIONS, engine)

    def euclidean_cost(self, f: T, g: Any, *, engine: EngineName = "auto") -> T:
        """The distance of each pair of points. See `sinkspec.euclidean_cost`."""
        return self._run_operation(pairwise.EUCLIDEAN_COST, PointSets(f, g), NO_OPTIONS, engine)

    def sqeuclidean_cost(self, f: T, g: Any, *, engine: EngineName = "auto") -> T:
        """The squared distance of each pair of points. See `sinkspec.sqeuclidean_cost`."""
        return self._run_operation(pairwise.SQEUCLIDEAN_COST, PointSets(f, g), NO_OPTIONS, engine)

    def sinkhorn(
        self,
        cost: T,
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
    ) -> SinkhornResult[T]:
        """Solves a batch of entropic transport problems. See `sinkspec.sinkhorn`."""
        xp = self.select_ops(cost, a, b, eps)
        if init is None and type(eps) in (float, int):
            result = solve_with_cached_plan(
                xp, cost, a, b, eps, tol, max_iter, sweeps, grad, engine
            )
            if result is not None:
                return result
        call = validate_transport_call(
            xp, "sinkhorn", {"cost": cost}, a=a, b=b, eps=eps, tol=tol, max_iter=max_iter,
            sweeps=sweeps, init=init, grad=grad, engine=engine,
        )  # fmt: skip
        result = xp.run_algorithm(transport.TRANSPORT, call.inputs, call.options, call.engine)
        return check_status(xp, call.inputs, call.options, result)

    def align(
        self,
        visual: T,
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
    ) -> SinkhornResult[T]:
        """`sinkhorn` on the cosine cost of each image with each class. See `sinkspec.align`."""
        xp = self.select_ops(visual, text, a, b, eps)
        call = validate_transport_call(
            xp, "align", {"visual": visual, "text": text}, a=a, b=b, eps=eps, tol=tol,
            max_iter=max_iter, sweeps=sweeps, init=init, grad=grad, engine=engine,
        )  # fmt: skip
        result = xp.run_algorithm(transport.ALIGNMENT, call.inputs, call.options, call.engine)
        return check_status(xp, call.inputs, call.options, result)


def export_functions(operations: Operations, module_name: str) -> dict[str, Callable[..., Any]]:
    """Each operation as a plain function of the module `module_name`, by name."""

    def build_function(method: Any) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        call_method.__module__ = module_name
        vars(call_method)["__signature__"] = inspect.signature(method)
        del call_method.__wrapped__  # `torch.compile` would take it for a decorated function
        return call_method

    return {name: build_function(getattr(operations, name)) for name in SIGNATURES}
