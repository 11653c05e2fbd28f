"""The unregularised problem, and whether forbidden pairs leave any plan at all."""

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.csgraph import maximum_flow

_UNITS = 2**30  # of flow per unit of mass: SciPy's maximum flow works in int32
_NEGLIGIBLE_FLOW = 1e-14  # a smaller one can result from the rounding errors of the weights
_OPTIONS = {
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "presolve": False,  # it reports some problems with tiny weights as infeasible
}


def is_infeasible(allowed: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Whether less than the whole mass of 1 can flow, even with every weight rounded up."""
    rows, columns = allowed.shape
    if (~allowed.any(1) & (a > 0)).any() or (~allowed.any(0) & (b > 0)).any():
        return True
    source, sink = rows + columns, rows + columns + 1
    capacity = np.zeros((sink + 1, sink + 1), np.int32)
    capacity[source, :rows] = np.ceil(a * _UNITS)
    capacity[:rows, rows:source] = allowed * _UNITS
    capacity[rows:source, sink] = np.ceil(b * _UNITS)
    return maximum_flow(sparse.csr_array(capacity), source, sink).flow_value < _UNITS


def solve_linear_program(cost: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    """An optimal plan and potentials f, g of one feasible problem of mass 1, by HiGHS.

    HiGHS's tolerances are absolute, so it is given reduced costs in units of the largest that
    the plan uses. Until that unit is known, the problem is solved again with the last plan's.
    A cycle that improves a plan removes flow from at most min(M, N) pairs, so clipping the costs
    above that many units changes no solution.
    """
    rows, columns = np.nonzero(np.isfinite(cost))
    pairs = np.tile(np.arange(len(rows)), 2)
    sums = sparse.coo_array(
        (np.ones(len(pairs)), (np.concatenate([rows, len(a) + columns]), pairs)),
        shape=(len(a) + len(b), len(rows)),
    )
    # Halved, so that a difference of two finite costs cannot overflow.
    row_minima = np.nan_to_num(cost.min(1) / 2, posinf=0)
    reduced = cost / 2 - row_minima[:, None]
    column_minima = np.nan_to_num(reduced.min(0), posinf=0)
    reduced = (reduced - column_minima)[rows, columns]
    plan, unit = np.zeros_like(cost), reduced.max()
    while True:
        with np.errstate(over="ignore"):
            clipped = np.minimum(reduced / (unit or 1.0), 2 * min(cost.shape))
        solution = optimize.linprog(
            clipped, A_eq=sums, b_eq=np.concatenate([a, b]), method="highs-ds", options=_OPTIONS
        )
        if not solution.success:  # the empty plan's residual reports the failure
            return plan, np.zeros(len(a)), np.zeros(len(b))
        largest_used = reduced[solution.x > _NEGLIGIBLE_FLOW].max()
        if not 0 < largest_used < unit / 16:
            break
        unit = largest_used
    is_used = (solution.x > _NEGLIGIBLE_FLOW) | (reduced / min(cost.shape) <= largest_used)
    plan[rows, columns] = np.where(is_used, np.maximum(solution.x, 0), 0)
    # If the plan uses only reduced costs of 0, the minima are optimal potentials.
    potentials = solution.eqlin.marginals * (unit if largest_used else 0.0)
    return plan, 2 * (potentials[: len(a)] + row_minima), 2 * (potentials[len(a) :] + column_minima)
