"""OTT, under `jit`, with its implicit differentiation."""

from typing import Any

import jax
from ott.geometry.geometry import Geometry
from ott.solvers import linear


@jax.jit
def solve(cost: Any, a: Any, b: Any, eps: float) -> dict[str, Any]:
    result = linear.solve(Geometry(cost_matrix=cost, epsilon=eps), a, b)
    return {
        "plan": result.matrix,
        "transport_cost": result.primal_cost,
        "objective": result.dual_cost,
        "converged": result.converged,
    }
