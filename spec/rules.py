"""Input rules, on shapes, dtype names and options, so that every backend shares them.

A size of `None` is one that a traced graph does not know yet; it agrees with any other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

Shape = tuple[Any, ...]

REDUCTIONS = ("batchmean", "mean", "sum", "none")
DISTANCES = ("euclidean", "sqeuclidean", "cosine")
GRADS = ("exact", "fixed_plan")
# The built-in types come first, since `isinstance(x, Real)` is slow.
NUMBERS = (float, int, Real)
ENGINES = ("auto", "native", "fused")
OPTION_CHOICES = {"reduction": REDUCTIONS, "distance": DISTANCES, "grad": GRADS, "engine": ENGINES}

DEFAULT_TOL = {"float32": 1e-4, "float64": 1e-9}
DEFAULT_MAX_ITER = 2000
# A positive eps lies between this and its reciprocal, so that dividing by it is safe.
SMALLEST_EPS = {"float32": 1e-20, "float64": 1e-200}
# Counts are reported as int32.
MAX_COUNT = 2**31 - 1
MAX_ADDED_TOLERANCE = 1e-2
MACHINE_EPSILON = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    "float32": 2.0**-23,
    "float64": 2.0**-52,
}
PAIRS_BROADCAST_ERROR = (
    "x and y pair element by element and are not broadcast. For all pairs, broadcast both to one "
    "shape first; for element-wise pairs, reshape y to the shape of x"
)


def get_working_dtype(dtypes: dict[str, str], default: str = "float64") -> str:
    """The dtype that a call computes in and returns, from those of its named arrays.

    It is the widest floating one, and at least float32. Integers, booleans and lists (whose
    dtype is "list") follow the floating arrays, or take `default` when there are none.
    """
    widest = None
    for name, dtype in dtypes.items():
        if dtype in MACHINE_EPSILON:
            widest = "float64" if "float64" in (dtype, widest) else "float32"
        elif not dtype.startswith(("int", "uint", "bool", "list")):
            raise TypeError(f"{name} must hold real numbers of at most 64 bits, got dtype {dtype}")
    return widest or default


def get_mass_tolerance(dtypes: Iterable[str]) -> float:
    """The relative difference that is allowed between the masses of weights in these dtypes.

    Within it, `b` is rescaled to the mass of `a`. The floor admits float32 weights that were
    normalised by a naive sum, and those that were widened afterwards.
    """
    return max([1e-5] + [2 * MACHINE_EPSILON.get(dtype, 0.0) for dtype in dtypes])


def get_mass_tolerance_per_point(dtypes: Iterable[str]) -> float:
    """What each of a problem's M + N points adds to the mass tolerance.

    A float32 sum that is not pairwise, as in a softmax, drops up to 2⁻²⁸ of the total per term.
    """
    return 2.0**-28 if any(MACHINE_EPSILON.get(dtype, 0.0) > 1e-8 for dtype in dtypes) else 0.0


def combine_mass_tolerance(
    base: float, per_point: float, point_count: Any, minimum: Callable[[Any, float], Any] = min
) -> Any:
    """The tolerance for M + N points. `point_count` may be an array, given a `minimum` for it."""
    return base + minimum(per_point * point_count, MAX_ADDED_TOLERANCE)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 1 <= int(value) <= MAX_COUNT:
        raise ValueError(f"{name} must be from 1 to {MAX_COUNT}, got {value}")
    return int(value)


def check_nonnegative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, NUMBERS):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)


def are_sizes_different(left: Any, right: Any) -> bool:
    return left is not None and right is not None and left != right


def are_shapes_equal(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and not any(map(are_sizes_different, left, right))


def _is_expanded_by_broadcast(shape: Shape, other: Shape) -> bool:
    """Whether `shape` broadcasts with `other`, of the same rank, and is repeated along an axis."""
    sizes = [(left, right) for left, right in zip(shape, other, strict=True) if right != 1]
    is_compatible = not any(left != 1 and are_sizes_different(left, right) for left, right in sizes)
    return is_compatible and any(left == 1 for left, _ in sizes)


def check_pairs(x: Shape, y: Shape) -> None:
    """Distances pair element by element, so they agree in count and first dimension.

    Shapes of one rank that would broadcast to a larger one suggest that all pairs were meant.
    """
    if (
        len(x) == len(y) > 1
        and x != y
        and _is_expanded_by_broadcast(x, y)
        and _is_expanded_by_broadcast(y, x)
    ):
        raise ValueError(f"{PAIRS_BROADCAST_ERROR}; got shapes {x} and {y}")
    counts = [None if None in shape else math.prod(shape) for shape in (x, y)]
    if are_sizes_different(*counts) or are_sizes_different((*x, 1)[0], (*y, 1)[0]):
        raise ValueError(
            f"x and y must agree in element count and first dimension, got shapes {x} and {y}"
        )


def broadcast_batch(batch: Shape, name: str, other: Shape) -> Shape:
    """The batch shape that `batch` and argument `name`'s batch shape broadcast to."""
    if not other or not batch:
        return batch or other
    rank = max(len(batch), len(other))
    sizes = []
    for left, right in zip(*[(1,) * (rank - len(s)) + s for s in (batch, other)], strict=True):
        if left != 1 and right != 1 and are_sizes_different(left, right):
            raise ValueError(f"{name} has batch shape {other}, which does not broadcast to {batch}")
        sizes.append(left if right == 1 or (right is None and left != 1) else right)
    return tuple(sizes)
