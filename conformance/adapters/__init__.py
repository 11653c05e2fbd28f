"""Other libraries' solvers as ports, with default settings and this specification's values."""

from typing import Any


def convert_kl_value(value: Any, a: Any, b: Any, eps: float, xp: Any) -> Any:
    """Returns the objective, given a value that has eps·KL(T | a⊗b) instead of −eps·h(T)."""
    for weights in (a, b):
        positive = xp.where(weights > 0, weights, 0 * weights + 1)
        value = value + eps * xp.sum(weights * xp.log(positive))
    return value
