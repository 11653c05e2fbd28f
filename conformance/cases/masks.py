"""Cases of `eps=0` in which large finite costs mask pairs that the optimal plan does not use."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sinkspec.conformance.cases.case import Case, Rng, declare_cases
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []
_FLOAT32_MAX, _FLOAT64_MAX = (float(np.finfo(dtype).max) for dtype in ("float32", "float64"))


def _build_random_mask(values: Sequence[float], column_count: int, rng: Rng) -> Arrays:
    shape = (3, 12, column_count)
    is_masked = rng.random(shape) < 0.3
    return {"cost": np.where(is_masked, rng.choice(values, shape), rng.random(shape))}


def _build_block_mask(rng: Rng) -> Arrays:
    """Every spanning tree of this problem contains a masked pair."""
    is_masked = np.arange(12)[:, None] // 4 != np.arange(9) // 3
    return {"cost": np.where(is_masked, 1e32, rng.random((12, 9)))}


add_case = declare_cases(CASES, "sinkhorn", eps=0, wrt=())
add_case(
    "exact-mask", "eps=0, square, with a mask of 1e15", partial(_build_random_mask, [1e15], 12)
)
add_case(
    "exact-mask-scales",
    "eps=0 with masks from 1e6 to the float32 maximum, and +inf",
    partial(_build_random_mask, [1e6, 1e15, 1e32, _FLOAT32_MAX, np.inf], 17),
)
add_case(
    "exact-mask-maximum",
    "eps=0 with a mask of the float64 maximum",
    partial(_build_random_mask, [_FLOAT64_MAX], 17),
    dtypes=("float64",),
)
add_case("exact-mask-blocks", "eps=0 with a mask of 1e32 between three blocks", _build_block_mask)
