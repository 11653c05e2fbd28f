"""POT, on whichever framework the arrays belong to."""

import sys
from typing import Any

import ot

from sinkspec.conformance.adapters import convert_kl_value

if "tensorflow" in sys.modules:  # POT requires this; each adapter has its own process
    sys.modules["tensorflow"].experimental.numpy.experimental_enable_numpy_behavior()


def sinkhorn(cost: Any, a: Any, b: Any, eps: float) -> Any:
    """POT reports a failure by a warning, here and in `solve`."""
    return ot.sinkhorn(a, b, cost, eps)


def solve(cost: Any, a: Any, b: Any, eps: float, grad: str = "autodiff") -> dict[str, Any]:
    result = ot.solve(cost, a, b, reg=eps, grad=grad)
    objective = convert_kl_value(result.value, a, b, eps, ot.backend.get_backend(cost))
    return {"plan": result.plan, "transport_cost": result.value_linear, "objective": objective}


def solve_envelope(cost: Any, a: Any, b: Any, eps: float) -> dict[str, Any]:
    return solve(cost, a, b, eps, "envelope")


def solve_batch(cost: Any, a: Any, b: Any, eps: float) -> dict[str, Any]:
    """POT reports no failure here, by a flag or a warning; only the iteration count shows one."""
    result = ot.solve_batch(cost, reg=eps, a=a, b=b)
    return {"plan": result.plan, "transport_cost": result.value_linear, "objective": result.value}
