"""Cases of the two losses."""

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases.case import HALF_DTYPES, NATIVE_GRADIENTS, Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import ArrayBuilder, override_arrays, set_entries
from sinkspec.spec import costs, rules
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []


def _make_distance_builder(*shape: int) -> ArrayBuilder:
    return lambda rng: {"x": rng.uniform(0, 3, shape), "y": rng.uniform(0, 3, shape)}


def _make_pair_builder(x: object, y: object) -> ArrayBuilder:
    """Values repeated to one length, so that a compiler sees few signatures."""
    return lambda rng: {
        "x": np.resize(np.array(x, float), 64),
        "y": np.resize(np.array(y, float), 64),
    }


PAIRS, TABLE = _make_distance_builder(64), _make_distance_builder(6, 5)

add_case = declare_cases(CASES, "distance_ratio_loss")
add_case("pairs", "distances from 0 to 3", PAIRS, core=True, **NATIVE_GRADIENTS)
add_case("table", "(B, K) distances, divided by B alone", TABLE, core=True, all_derivatives=True)
add_case("one-pair", "a batch of one", _make_distance_builder(1), core=True)
for reduction in rules.REDUCTIONS[1:]:
    add_case(f"reduction-{reduction}", f"reduction={reduction!r}", TABLE, reduction=reduction)
add_case("many", "100,003 pairs", _make_distance_builder(100_003))
add_case(
    "column", "(B,) with (B, 1) does not broadcast", override_arrays(PAIRS, y=lambda y: y[:, None])
)
add_case(
    "equal", "x = y: gradient ½, second derivative ¼", _make_pair_builder([0, 1, 2.5], [0, 1, 2.5])
)
add_case(
    "equal-17.4", "e^−x underflows in float16", _make_pair_builder(17.4, 17.4), dtypes=HALF_DTYPES
)
add_case("equal-104", "e^−x underflows in float32", _make_pair_builder(104, 104), every_engine=True)
add_case("equal-800", "e^−x underflows in float64", _make_pair_builder(800, 800))
for difference in (-80, -40, -12, 21, 100, 800):
    add_case(
        f"gap{difference:+}",
        f"x − y = {difference}, to relative accuracy",
        _make_pair_builder(100 + difference, 100),
    )
add_case(
    "gaps", "x − y from −100 to 100", _make_pair_builder(np.r_[-100:101:4], 0), reduction="none"
)
add_case(
    "infinite", "x − y = ±inf", _make_pair_builder([np.inf, 0, 1], [0, np.inf, 2]), reduction="none"
)
add_case(
    "nan",
    "a NaN that must affect only its own pair",
    override_arrays(PAIRS, x=set_entries(3, np.nan)),
    reduction="none",
)
add_case("empty", "the loss of an empty batch is 0", _make_distance_builder(0))
add_case(
    "empty-mean", "the mean of an empty batch is 0", _make_distance_builder(4, 0), reduction="mean"
)
add_case("half", "half precision", PAIRS, dtypes=HALF_DTYPES)
add_case("autocast", "a call under autocast", PAIRS, context="autocast", dtypes=("float32",))
add_case("integer", "integer x", override_arrays(PAIRS, x=lambda x: x.astype("int32")), wrt=())
add_case("strided", "every other element of a larger array", PAIRS, layout="strided")
add_case("transposed", "Fortran order", TABLE, layout="transposed", reduction="none")
add_case("read-only", "arrays that cannot be written", PAIRS, layout="read-only")
add_case("wrong-count", "(B,) with (1,)", override_arrays(PAIRS, y=lambda y: y[:1]), malformed=True)
add_case(
    "wrong-first", "(B, K) with (K, B)", override_arrays(TABLE, y=np.transpose), malformed=True
)
add_case(
    "would-broadcast",
    "(B, K, 1) with (B, 1, K)",
    override_arrays(TABLE, x=lambda x: x[:, :, None], y=lambda y: y[:, None, :]),
    malformed=True,
)
add_case("unknown-reduction", "a misspelt option", PAIRS, reduction="average", malformed=True)

_TRIPLET_NAMES = ("anchor", "positive", "negative")


def _make_triplet_builder(*shape: int) -> ArrayBuilder:
    return lambda rng: dict(zip(_TRIPLET_NAMES, rng.normal(size=(3, *shape)) / 2, strict=True))


def _build_digit_triplets(rng: Rng) -> Arrays:
    images, labels = samples.digits()
    threes, eights = (images[labels == digit].reshape(-1, 64) / 16 for digit in (3, 8))
    return dict(zip(_TRIPLET_NAMES, (threes[:16], threes[16:32], eights[:16]), strict=True))


def _build_coincident_triplets(rng: Rng) -> Arrays:
    arrays = TRIPLETS(rng)
    arrays["positive"][:4], arrays["negative"][2:6] = arrays["anchor"][:4], arrays["anchor"][2:6]
    return arrays


def _make_distant_triplet_builder(positive: float, negative: float) -> ArrayBuilder:
    """The positives and negatives are at about these distances from their anchors."""

    def build_arrays(rng: Rng) -> Arrays:
        arrays = TRIPLETS(rng)
        for name, distance in (("positive", positive), ("negative", negative)):
            offsets = arrays[name] - arrays["anchor"]
            arrays[name] = arrays[name] + distance * offsets / costs.compute_norms(offsets)
        return arrays

    return build_arrays


TRIPLETS = _make_triplet_builder(12, 8)

add_case = declare_cases(CASES, "triplet_loss")
add_case(
    "random", "random embeddings", TRIPLETS, core=True, all_derivatives=True, **NATIVE_GRADIENTS
)
add_case("digits", "two threes and an eight", _build_digit_triplets, core=True)
add_case(
    "table", "(B, K, D) embeddings, divided by B alone", _make_triplet_builder(4, 3, 8), core=True
)
add_case("sqeuclidean", "squared distances", TRIPLETS, distance="sqeuclidean", reduction="mean")
add_case("cosine", "cosine distances", TRIPLETS, distance="cosine", reduction="none")
add_case(
    "transport",
    "a callable: transport between sets",
    _make_triplet_builder(4, 5, 8),
    distance="transport",
)
add_case("coincident", "the anchor is its own positive or negative", _build_coincident_triplets)
add_case(
    "zero-vector",
    "an anchor of length 0",
    override_arrays(TRIPLETS, anchor=set_entries(1, 0)),
    distance="cosine",
)
add_case(
    "lengths-1e25",
    "cosine distances, with squared norms outside the range of float32",
    override_arrays(TRIPLETS, positive=lambda x: x * np.logspace(-25, 25, len(x))[:, None]),
    distance="cosine",
    reduction="none",
)
for gap in (-40, 21, 100, 800):
    add_case(
        f"gap{gap:+}",
        f"distances that differ by about {gap}",
        _make_distant_triplet_builder(max(gap, 0), max(-gap, 0)),
    )
add_case("equal-800", "e^−distance underflows in float64", _make_distant_triplet_builder(800, 800))
add_case("one-triplet", "a batch of one", _make_triplet_builder(1, 8))
add_case("far", "far from the origin", lambda rng: {k: x + 1e3 for k, x in TRIPLETS(rng).items()})
add_case("empty", "the loss of an empty batch is 0", _make_triplet_builder(0, 8))
add_case("half", "half precision", TRIPLETS, dtypes=HALF_DTYPES)
add_case(
    "wrong-shape",
    "one negative for all",
    override_arrays(TRIPLETS, negative=lambda x: x[:1]),
    malformed=True,
)
