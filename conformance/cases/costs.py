"""Cases of the pairwise costs."""

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases.case import HALF_DTYPES, NATIVE_GRADIENTS, Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import ArrayBuilder, override_arrays, set_entries
from sinkspec.spec import rules
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []


def _make_point_builder(f: tuple[int, ...], g: tuple[int, ...]) -> ArrayBuilder:
    return lambda rng: {"f": 2 * rng.normal(size=f), "g": rng.normal(size=g)}


POINTS = _make_point_builder((30, 16), (28, 16))


def _build_patch_features(rng: Rng) -> Arrays:
    return {"f": samples.draw_images(1, 49, rng)[0], "g": samples.draw_prompts(1, 4, rng)[0]}


def _build_coincident_points(rng: Rng) -> Arrays:
    f = POINTS(rng)["f"]
    return {"f": f, "g": f[2:]}


def _make_cluster_builder(*centres: float) -> ArrayBuilder:
    return lambda rng: {
        name: x / 20 + np.resize(centres, len(x))[:, None] for name, x in POINTS(rng).items()
    }


def _make_scaled_point_builder(exponent: int) -> ArrayBuilder:
    return lambda rng: {
        name: x * np.logspace(-exponent, exponent, len(x))[:, None]
        for name, x in POINTS(rng).items()
    }


for distance in rules.DISTANCES:
    add_case = declare_cases(CASES, f"{distance}_cost")
    add_case("points", "random points", POINTS, core=True, **NATIVE_GRADIENTS)
    add_case(
        "batch",
        "a batch of sets",
        _make_point_builder((3, 6, 16), (3, 6, 16)),
        core=True,
        all_derivatives=True,
    )
    add_case("patches", "real patch features", _build_patch_features, core=True)
    add_case(
        "broadcast", "batch axes that broadcast", _make_point_builder((2, 1, 5, 16), (3, 4, 16))
    )
    add_case("one-row", "a batch with M = 1", _make_point_builder((3, 1, 16), (3, 6, 16)))
    add_case("one-column", "a batch with N = 1", _make_point_builder((3, 6, 16), (3, 1, 16)))
    add_case("batch-of-one", "a batch axis of size 1", _make_point_builder((1, 6, 16), (1, 6, 16)))
    add_case("coincident", "points that are in both sets", _build_coincident_points)
    add_case(
        "zero-vector",
        "points of length 0",
        override_arrays(POINTS, f=set_entries(3, 0), g=set_entries(1, 0)),
    )
    add_case(
        "nan",
        "a NaN that must affect only its own row",
        override_arrays(POINTS, f=set_entries((3, 2), np.nan)),
        wrt=(),
    )
    add_case("empty", "an empty batch", _make_point_builder((0, 6, 16), (0, 6, 16)))
    add_case("half", "half precision", POINTS, dtypes=HALF_DTYPES)
    add_case("autocast", "a call under autocast", POINTS, context="autocast", dtypes=("float32",))
    add_case("transposed", "Fortran order", POINTS, layout="transposed")
    add_case(
        "wrong-width",
        "f and g differ in D",
        override_arrays(POINTS, g=lambda g: g[:, :1]),
        malformed=True,
    )
    if distance == "cosine":
        add_case(
            "lengths-1e25",
            "squared norms outside the range of float32",
            _make_scaled_point_builder(25),
        )
        add_case(
            "lengths-1e200",
            "squared norms outside the range of float64",
            _make_scaled_point_builder(200),
            dtypes=("float64",),
        )
    else:
        add_case("far", "close together and far from the origin", _make_cluster_builder(1e3))
        add_case(
            "two-clusters",
            "two distant clusters, so that centring does not prevent cancellation",
            _make_cluster_builder(1e3, -1e3),
        )
