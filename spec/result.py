"""What a transport solve returns."""

from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

ArrayT = TypeVar("ArrayT")

# The potential of a zero weight. Its exponential is 0, as that of -inf is, but weighted sums
# of potentials stay finite.
PADDING_POTENTIAL = -1e30


class Status(IntEnum):
    """Why a problem stopped. From `INVALID_COST` on, its floating outputs are NaN."""

    CONVERGED = 0
    NOT_CONVERGED = 1  # max_iter was reached
    INFEASIBLE = 2  # the forbidden pairs leave no plan with these marginals
    INVALID_COST = 3  # NaN or -inf between two points that have weight
    NONFINITE_WEIGHT = 4
    NEGATIVE_WEIGHT = 5
    UNEQUAL_MASS = 6
    INVALID_EPS = 7  # an entry of an array `eps` is not positive and finite


class ConvergenceWarning(RuntimeWarning):
    """Some problem of an eager call has `converged` false."""


class SinkhornResult(NamedTuple, Generic[ArrayT]):
    """The solution of a batch `(...)` of M×N problems, in the caller's array type."""

    plan: ArrayT
    """T, of shape `(..., M, N)`."""
    transport_cost: ArrayT
    """⟨T, C⟩."""
    objective: ArrayT
    """⟨T, C⟩ − eps·h(T), with h(T) = −Σ T log T."""
    f: ArrayT
    """Row potentials `(..., M)`: T = exp((f + g − C) / eps), and ⟨T·1, f⟩ = ⟨Tᵀ·1, g⟩."""
    g: ArrayT
    """Column potentials `(..., N)`."""
    residual: ArrayT
    """(‖T·1 − a‖₁ + ‖Tᵀ·1 − b‖₁) / mass."""
    iterations: ArrayT
    """int32."""
    converged: ArrayT
    """Whether `residual ≤ tol`."""
    status: ArrayT
    """A `Status`, as int32."""
