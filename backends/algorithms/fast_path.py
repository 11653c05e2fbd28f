"""Runs an eager `sinkhorn` call that nothing differentiates from a cached call plan.

Validation takes longer than solving a small problem. It depends only on shapes, dtypes and
options, so its outcome is cached together with the kernel's launch parameters.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.array_ops import WORKING_DTYPES
from sinkspec.backends.algorithms.engine import Allocator
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Arrays
from sinkspec.backends.algorithms.transport.primitives import SINKHORN
from sinkspec.backends.algorithms.transport.status import check_status
from sinkspec.backends.algorithms.transport.types import TransportInputs
from sinkspec.backends.algorithms.validation import validate_transport_call
from sinkspec.spec.result import SinkhornResult

# Builds a named tuple in half the time of its constructor.
_build_record: Any = tuple.__new__


def solve_with_cached_plan(
    xp: Ops,
    cost: Any,
    a: Any,
    b: Any,
    eps: float,
    tol: Any,
    max_iter: Any,
    sweeps: Any,
    grad: Any,
    engine: Any,
) -> SinkhornResult[Any] | None:
    """Returns `None` if the call needs the general path."""
    if (cost := xp.get_numpy_view(cost)) is None:
        return None
    a_spec = b_spec = None
    if a is not None:
        if (a := xp.get_numpy_view(a)) is None:
            return None
        a_spec = a.shape, a.dtype
    if b is not None:
        if (b := xp.get_numpy_view(b)) is None:
            return None
        b_spec = b.shape, b.dtype
    try:
        run_plan = _build_call_plan(
            cost.shape, cost.dtype, a_spec, b_spec, eps, tol, max_iter, sweeps, grad, engine
        )
    except (TypeError, ValueError):  # the general path raises it for the caller's own arrays
        return None
    if run_plan is None:
        return None
    inputs = _build_record(TransportInputs, (cost, a, b, None, None, None))
    outputs = xp.call_numpy_function(run_plan, inputs)
    return outputs if type(outputs) is SinkhornResult else _build_record(SinkhornResult, outputs)


@lru_cache(maxsize=256, typed=True)
def _build_call_plan(
    shape: Any,
    dtype: np.dtype[Any],
    a_spec: Any,
    b_spec: Any,
    eps: float,
    tol: Any,
    max_iter: Any,
    sweeps: Any,
    grad: Any,
    engine: Any,
) -> Callable[[TransportInputs, Allocator], Arrays] | None:
    if eps == 0 or dtype not in WORKING_DTYPES:
        return None
    zero, weights = np.zeros((), dtype), {"a": None, "b": None}
    for name, spec in (("a", a_spec), ("b", b_spec)):
        if spec is not None:
            weight_shape, weight_dtype = spec
            if weight_dtype != dtype or weight_shape[:-1] not in ((), shape[:-2]):
                return None  # the general path casts and broadcasts
            weights[name] = np.broadcast_to(zero, weight_shape)  # type: ignore[assignment]
    call = validate_transport_call(
        NUMPY_OPS, "sinkhorn", {"cost": np.broadcast_to(zero, shape)}, **weights, eps=eps, tol=tol,
        max_iter=max_iter, sweeps=sweeps, init=None, grad=grad, engine=engine,
    )  # fmt: skip
    options = call.options
    if (kernel := call.engine.find_kernel(SINKHORN, call.inputs, options)) is None:
        return None
    launch = kernel.load_planner()(shape, dtype, options)
    output_shapes, output_dtypes = kernel.get_allocations((shape,), dtype, options)

    def run_plan(inputs: TransportInputs, allocate: Allocator) -> Arrays:
        result = _build_record(SinkhornResult, map(allocate, output_shapes, output_dtypes))
        have_all_converged = launch(result, inputs)
        if not have_all_converged:
            check_status(NUMPY_OPS, inputs, options, result)
        return result

    return run_plan
