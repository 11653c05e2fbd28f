"""Turns the statuses of an eager transport call into an exception or a warning."""

import sys
import warnings
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport.types import AlignInputs, SolveOptions, TransportInputs
from sinkspec.spec.result import ConvergenceWarning, SinkhornResult, Status

_ERRORS = {
    Status.NEGATIVE_WEIGHT: "a and b must not be negative, got {}",
    Status.UNEQUAL_MASS: "a and b must have equal total mass, got {}; divide each by its sum",
    Status.INVALID_EPS: "an array eps must be positive and finite, got {}",
}
_WARNING_CAUSES = {
    Status.INFEASIBLE: "had no feasible plan, because of the pairs that a cost of +inf forbids",
    Status.INVALID_COST: "had a NaN or -inf cost",
    Status.NONFINITE_WEIGHT: "had a weight that is not finite",
}


def check_status(
    xp: Ops,
    inputs: TransportInputs | AlignInputs,
    options: SolveOptions,
    result: SinkhornResult[Any],
) -> SinkhornResult[Any]:
    """Raises for invalid values and warns once for non-convergence, unless the call is traced."""
    status = xp.get_concrete_value(result.status)
    if status is None or not np.count_nonzero(status):
        return result
    for error, message in _ERRORS.items():
        if (status == error).any():
            index = tuple(map(int, np.argwhere(status == error)[0]))
            value = _format_invalid_value(xp, inputs, error, status.shape, index)
            raise ValueError(
                message.format(f"{value} in problem {list(index)}" if index else value)
            )

    causes = dict(_WARNING_CAUSES)
    if options.sweeps is None and (is_unconverged := status == Status.NOT_CONVERGED).any():
        residual = np.max(xp.get_concrete_value(xp.detach(result.residual))[is_unconverged])
        cause = (
            f"stopped with a residual of up to {residual:.3g}, above tol={options.tol:g} "
            f"(max_iter={options.max_iter}; increase max_iter, tol or eps)"
        )
        causes = {Status.NOT_CONVERGED: cause} | causes
    counts = {cause: int((status == code).sum()) for code, cause in causes.items()}
    if failure_count := sum(counts.values()):
        details = "; ".join(f"{count} {cause}" for cause, count in counts.items() if count)
        warnings.warn(
            f"{failure_count} of {status.size} transport problems did not converge: {details}. "
            "See `status` in the result.",
            ConvergenceWarning,
            stacklevel=_get_caller_stack_level(),
        )
    return result


def _format_invalid_value(
    xp: Ops,
    inputs: TransportInputs | AlignInputs,
    error: Status,
    batch_shape: tuple[int, ...],
    index: tuple[int, ...],
) -> str:
    def get_values(x: Array, core_rank: int) -> Any:
        x = xp.get_concrete_value(xp.detach(x))
        return np.broadcast_to(x, batch_shape + x.shape[x.ndim - core_rank :])[index]

    if error == Status.INVALID_EPS:
        return f"{get_values(inputs.eps, 0):g}"
    given = (("a", inputs.a), ("b", inputs.b))
    weights = {name: get_values(w, 1) for name, w in given if w is not None}
    if error == Status.UNEQUAL_MASS:
        return " and ".join(f"{w.sum():.7g}" for w in weights.values())
    return " and ".join(f"{w.min():g} in {name}" for name, w in weights.items() if (w < 0).any())


def _get_caller_stack_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "sinkspec":
        level, frame = level + 1, frame.f_back
    return level
