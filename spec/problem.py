"""A batch of transport problems, with every default and convention written out."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sinkspec.spec import rules
from sinkspec.spec.arrays import divide_or_zero, to_float64
from sinkspec.spec.result import Status
from sinkspec.spec.signatures import SIGNATURES


class Problem(NamedTuple):
    """float64 arrays of one batch shape. The masses are equal; unusable pairs cost +inf."""

    cost: np.ndarray
    a: np.ndarray
    b: np.ndarray
    eps: np.ndarray
    status: np.ndarray
    """`CONVERGED` where the input is valid. An invalid problem is held as one of zero mass."""
    given_cost: np.ndarray
    """The cost with its entries at padding, which only a port's first sweep may read."""

    @property
    def total_mass(self) -> np.ndarray:
        return self.a.sum(-1)

    @property
    def allowed_pairs(self) -> np.ndarray:
        return np.isfinite(self.cost)

    @property
    def finite_cost(self) -> np.ndarray:
        """The cost with 0 wherever the plan is 0 by definition."""
        return np.where(self.allowed_pairs, self.cost, 0)

    @property
    def log_kernel(self) -> np.ndarray:
        """−C / eps on the allowed pairs."""
        return -divide_or_zero(self.finite_cost, self.eps[..., None, None])

    @property
    def real_part(self) -> "Problem":
        return Problem(*(field.real for field in self))


def fill_weights(shape: rules.Shape, a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    """Weights that were left out are uniform, with the other side's mass or else mass 1."""
    row_count, column_count = shape[-2:]
    if a is None:
        a = (1 if b is None else b.sum(-1, keepdims=True)) * np.full(row_count, 1 / row_count)
    if b is None:
        b = a.sum(-1, keepdims=True) * np.full(column_count, 1 / column_count)
    return a, b


def build_problem(
    cost: ArrayLike,
    a: ArrayLike | None = None,
    b: ArrayLike | None = None,
    *,
    eps: ArrayLike,
    mass_tolerance: float | None = None,
) -> Problem:
    """The problem that a call of `sinkhorn` states.

    `mass_tolerance` is by default the one for the weights' dtypes; the sizes add to it.
    """
    given = {name: np.asarray(w) for name, w in (("a", a), ("b", b)) if w is not None}
    if mass_tolerance is None:
        mass_tolerance = rules.get_mass_tolerance(w.dtype.name for w in given.values())
    costs, eps_array = to_float64(cost), to_float64(eps)
    shapes = {name: x.shape for name, x in {"cost": costs, "eps": eps_array, **given}.items()}
    batch = SIGNATURES["sinkhorn"].resolve_sizes(shapes).batch_shape
    per_point = rules.get_mass_tolerance_per_point(w.dtype.name for w in given.values())
    mass_tolerance = rules.combine_mass_tolerance(mass_tolerance, per_point, sum(costs.shape[-2:]))
    if np.isscalar(eps):
        rules.check_nonnegative("eps", eps)
    filled = fill_weights(costs.shape, *(None if w is None else to_float64(w) for w in (a, b)))
    a, b = (np.broadcast_to(w, batch + w.shape[-1:]) for w in filled)

    masses = a.real.sum(-1), b.real.sum(-1)
    weighted = (a.real > 0)[..., :, None] & (b.real > 0)[..., None, :]
    usable_eps = np.isscalar(eps) | (eps_array.real > 0) & np.isfinite(eps_array)
    with np.errstate(invalid="ignore"):
        errors = {
            Status.NONFINITE_WEIGHT: ~np.isfinite(masses[0] + masses[1]),
            Status.NEGATIVE_WEIGHT: (a.real < 0).any(-1) | (b.real < 0).any(-1),
            Status.UNEQUAL_MASS: abs(masses[0] - masses[1]) > mass_tolerance * np.maximum(*masses),
            Status.INVALID_EPS: ~usable_eps,
            Status.INVALID_COST: (weighted & ~(costs.real > -np.inf)).any((-2, -1)),
        }
    status = np.select(list(errors.values()), list(errors), Status.CONVERGED).astype(np.int32)
    valid = status == Status.CONVERGED
    a, b = (np.where(valid[..., None] & (w.real > 0), w, 0) for w in (a, b))
    b = b * divide_or_zero(a.sum(-1), b.sum(-1))[..., None]
    masked_cost = np.where(weighted & valid[..., None, None], costs, np.inf)
    given_cost = np.broadcast_to(costs, masked_cost.shape)
    return Problem(masked_cost, a, b, np.where(valid, eps_array, 1), status, given_cost)
