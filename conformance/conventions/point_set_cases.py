"""Further cases for ports that take point sets, as hard as those that `sinkhorn` gets.

The cases of `align` have many features, and so costs with little spread.
"""

import numpy as np

from sinkspec.conformance.cases.case import Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import ArrayBuilder
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []


def _make_cloud_builder(batch_size: int, row_count: int, column_count: int) -> ArrayBuilder:
    return lambda rng: {
        "visual": rng.normal(size=(batch_size, row_count, 16)),
        "text": rng.normal(size=(1, column_count, 16)),
    }


def _build_distant_clusters(rng: Rng) -> Arrays:
    """Most rows are in one cluster, and most columns in the opposite one."""
    sides = [np.where(np.arange(count) < near, 1.0, -1.0) for count, near in ((12, 9), (5, 2))]
    visual, text = (side[:, None] + 0.2 * rng.normal(size=(len(side), 3)) for side in sides)
    return {"visual": visual[None], "text": text[None]}


def _build_one_hard_problem(rng: Rng) -> Arrays:
    """In every problem but the first, the rows nearly coincide."""
    arrays = _make_cloud_builder(64, 12, 5)(rng)
    arrays["visual"][1:] = arrays["visual"][1:, :1] + 0.01 * arrays["visual"][1:]
    return arrays


add_case = declare_cases(CASES, "align", core=True, eps=0.1)
add_case("points", "32 and 24 points", _make_cloud_builder(1, 32, 24))
add_case("points-batch", "four point sets against one", _make_cloud_builder(4, 12, 5))
add_case("points-sharp", "eps 0.04", _make_cloud_builder(1, 32, 24), eps=0.04)
add_case(
    "points-far-apart", "mass that must cross a cost of 40·eps", _build_distant_clusters, eps=0.05
)
add_case(
    "points-hard-among-easy",
    "one slow problem among 63 fast ones",
    _build_one_hard_problem,
    eps=0.04,
    isolated=True,
    wrt=(),
)
