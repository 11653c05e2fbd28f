"""Cases of `sinkhorn` and `align`: ordinary problems, real data and every option."""

from operator import itemgetter

import numpy as np

from sinkspec.conformance import samples
from sinkspec.conformance.cases import problems
from sinkspec.conformance.cases.case import HALF_DTYPES, NATIVE_GRADIENTS, Case, Rng, declare_cases
from sinkspec.conformance.cases.problems import (
    PROBLEM_BATCH,
    SINGLE_PROBLEM,
    ArrayBuilder,
    make_cosine_builder,
    override_arrays,
    set_entries,
    zero_weights,
)
from sinkspec.spec import transport
from sinkspec.spec.operations import Arrays

CASES: list[Case] = []

add_core_case = declare_cases(CASES, "sinkhorn", core=True, eps=0.1, potentials=True)
add_core_case("uneven", "uneven weights on a 32×24 cosine cost", SINGLE_PROBLEM, **NATIVE_GRADIENTS)
add_core_case(
    "batch", "four problems, each with its own weights", PROBLEM_BATCH, all_derivatives=True
)
add_core_case("wide", "more columns than rows, at eps 0.5", make_cosine_builder(3, 17), eps=0.5)
add_core_case("sharp", "eps 0.04", SINGLE_PROBLEM, eps=0.04)
add_core_case(
    "square",
    "an asymmetric square cost with uniform weights, whose transposed plan is feasible too",
    override_arrays(make_cosine_builder(8, 8), a=None, b=None),
)
add_core_case(
    "far-apart",
    "mass that must cross a cost of 55·eps",
    problems.build_distant_masses,
    potentials=False,
)
add_core_case(
    "hard-among-easy",
    "one slow problem among 255 fast ones",
    problems.build_one_hard_problem,
    isolated=True,
    wrt=(),
)
add_core_case(
    "prompts", "real patch features against synthetic prompts, 49×4", problems.build_prompt_costs
)
# A call of squeeze() without an axis removes these axes too.
add_core_case("batch-of-one", "a batch axis of size 1", make_cosine_builder(1, 12, 5))
add_core_case("one-row-batch", "a batch with M = 1", make_cosine_builder(3, 1, 6), eps=0.5)
add_core_case("one-column-batch", "a batch with N = 1", make_cosine_builder(3, 6, 1), eps=0.5)

add_data_case = declare_cases(CASES, "sinkhorn")
add_data_case(
    "prompts-sharp",
    "patch features against synthetic prompts at eps 0.01",
    problems.build_prompt_costs,
    eps=0.01,
)
add_data_case(
    "image-pairs",
    "patches of one image against another's",
    problems.build_image_pair_costs,
    eps=0.05,
)
add_data_case(
    "digits",
    "handwritten digits as histograms, half empty",
    problems.build_digit_histograms,
    eps=0.02,
)
add_data_case(
    "colours-sharp",
    "512×512 pixel colours at eps 0.002",
    problems.make_colour_builder(512),
    eps=0.002,
    every_engine=True,
)
add_data_case(
    "colours-sharp-large",
    "2048×2048 pixel colours at eps 0.002",
    problems.make_colour_builder(2048),
    eps=0.002,
    wrt=(),
    slow=True,
)
add_data_case(
    "mixing",
    "a thousand 4×4 normal costs",
    lambda rng: {"cost": rng.normal(size=(1000, 4, 4))},
    eps=1.0,
)


def _make_warm_start_builder(eps: float) -> ArrayBuilder:
    def build_arrays(rng: Rng) -> Arrays:
        arrays = SINGLE_PROBLEM(rng)
        solution = transport.sinkhorn(arrays["cost"], arrays["a"], arrays["b"], eps=eps)
        return arrays | {"init_f": solution.f, "init_g": solution.g}

    return build_arrays


add_option_case = declare_cases(CASES, "sinkhorn", eps=0.1)
add_option_case(
    "only-a",
    "an omitted b takes the mass of a",
    override_arrays(PROBLEM_BATCH, a=lambda a: 3 * a, b=None),
)
add_option_case(
    "only-b",
    "an omitted a takes the mass of b",
    override_arrays(PROBLEM_BATCH, a=None, b=lambda b: 3 * b),
)
add_option_case(
    "shared-weights", "one b for the whole batch", override_arrays(PROBLEM_BATCH, b=lambda b: b[0])
)
add_option_case(
    "shared-cost",
    "one cost for a batch of weights",
    override_arrays(PROBLEM_BATCH, cost=lambda c: c[0]),
)
add_option_case(
    "array-eps",
    "an eps for each problem",
    override_arrays(PROBLEM_BATCH, eps=np.array([0.05, 0.1, 0.2, 0.4])),
    potentials=True,
    all_derivatives=True,
)
add_option_case(
    "scalar-array-eps",
    "one learned eps",
    override_arrays(PROBLEM_BATCH, eps=np.array(0.1)),
    potentials=True,
)
add_option_case("loose-tol", "tol=1e-2", SINGLE_PROBLEM, tol=1e-2, wrt=())
add_option_case("tight-tol", "tol=1e-5", SINGLE_PROBLEM, tol=1e-5, dtypes=("float32",), wrt=())
add_option_case("tightest-tol", "tol=1e-13", SINGLE_PROBLEM, tol=1e-13, dtypes=("float64",), wrt=())
add_option_case(
    "max-iter",
    "one iteration is too few",
    SINGLE_PROBLEM,
    eps=0.01,
    max_iter=1,
    exhausts_max_iter=True,
    wrt=(),
)
add_option_case(
    "fixed-plan", "the plan as a constant", PROBLEM_BATCH, grad="fixed_plan", potentials=True
)
add_option_case("sweeps-1", "one sweep from v = 1", PROBLEM_BATCH, sweeps=1, potentials=True)
add_option_case(
    "sweeps-5", "five sweeps", PROBLEM_BATCH, sweeps=5, potentials=True, all_derivatives=True
)
add_option_case(
    "sweeps-30",
    "thirty sweeps of a larger problem",
    make_cosine_builder(70, 45),
    sweeps=30,
    eps=0.05,
)
add_option_case("sweeps-sharp", "five sweeps at eps 1e-3", PROBLEM_BATCH, sweeps=5, eps=1e-3)
add_option_case(
    "sweeps-padded", "sweeps over padding", problems.make_padded_builder(np.inf), sweeps=5
)
add_option_case(
    "sweeps-forbidden", "sweeps with forbidden pairs", problems.build_forbidden_pairs, sweeps=5
)
add_option_case(
    "sweeps-stranded",
    "sweeps with a column that has no allowed pair, at mass 3",
    override_arrays(
        SINGLE_PROBLEM, cost=set_entries(np.s_[:, 2], np.inf), a=lambda a: 3 * a, b=lambda b: 3 * b
    ),
    sweeps=5,
)
add_option_case(
    "sweeps-fixed-plan",
    "five sweeps with a fixed plan, as in PLOT",
    PROBLEM_BATCH,
    sweeps=5,
    grad="fixed_plan",
)
add_option_case(
    "sweeps-array-eps",
    "sweeps, eps by problem",
    override_arrays(PROBLEM_BATCH, eps=[0.1, 0.2] * 2),
    sweeps=5,
)
add_option_case(
    "sweeps-nan",
    "sweeps beside a NaN cost",
    override_arrays(PROBLEM_BATCH, cost=set_entries(2, np.nan)),
    sweeps=5,
    wrt=(),
)
add_option_case(
    "warm-exact",
    "a warm start at the solution",
    _make_warm_start_builder(0.02),
    eps=0.02,
    max_iterations=2,
)
add_option_case(
    "warm-near", "a warm start from another eps", _make_warm_start_builder(0.05), eps=0.02
)
add_option_case(
    "warm-far",
    "a warm start thousands of times eps from the solution",
    override_arrays(
        _make_warm_start_builder(0.1), init_f=lambda f: 500 * f[::-1], init_g=lambda g: -500 * g
    ),
    eps=0.02,
)

add_exact_case = declare_cases(CASES, "sinkhorn", eps=0)
add_exact_case("exact", "eps=0, the linear program", PROBLEM_BATCH)
add_exact_case(
    "exact-ties",
    "eps=0 with many optimal plans",
    override_arrays(SINGLE_PROBLEM, cost=np.round),
    wrt=(),
)
add_exact_case("exact-padded", "eps=0 over padding", problems.make_padded_builder(np.inf))
add_exact_case("exact-forbidden", "eps=0 with forbidden pairs", problems.build_forbidden_pairs)
add_exact_case(
    "exact-infeasible",
    "eps=0 with no plan",
    override_arrays(SINGLE_PROBLEM, cost=set_entries(np.s_[1:, 1:], np.inf)),
    wrt=(),
)
add_exact_case(
    "exact-nan",
    "eps=0 beside a NaN cost",
    override_arrays(PROBLEM_BATCH, cost=set_entries((1, 2, 3), np.nan)),
    wrt=(),
)
add_exact_case(
    "exact-negative",
    "eps=0, negative costs",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: 1e3 * (c - 20)),
)
add_exact_case(
    "exact-light",
    "eps=0 with mass 1e-4 and costs of 1e-6",
    override_arrays(
        SINGLE_PROBLEM, cost=lambda c: c * 1e-6, a=lambda a: a * 1e-4, b=lambda b: b * 1e-4
    ),
)


def _build_patch_features(rng: Rng) -> Arrays:
    return {"visual": samples.draw_images(3, 49, rng), "text": samples.draw_prompts(5, 4, rng)}


def _build_random_features(rng: Rng) -> Arrays:
    return {"visual": 3 * rng.normal(size=(2, 7, 16)), "text": rng.normal(size=(3, 4, 16)) / 2}


def _make_sliced_feature_builder(visual: object, text: object) -> ArrayBuilder:
    return override_arrays(_build_random_features, visual=itemgetter(visual), text=itemgetter(text))


def _make_weighted_feature_builder(a: tuple[int, ...], b: tuple[int, ...]) -> ArrayBuilder:
    return lambda rng: (
        _build_random_features(rng)
        | {"a": problems.draw_weights(rng, *a), "b": problems.draw_weights(rng, *b)}
    )


add_align_case = declare_cases(CASES, "align", potentials=True)
add_align_case(
    "patches", "real patch features, synthetic prompts", _build_patch_features, core=True, eps=0.1
)
add_align_case(
    "unnormalised",
    "features of any length",
    _build_random_features,
    core=True,
    eps=0.2,
    **NATIVE_GRADIENTS,
)
add_align_case(
    "one-image", "B = 1 and N = 1", _make_sliced_feature_builder(np.s_[:1], np.s_[:, :1]), core=True
)
add_align_case(
    "one-class", "C = 1 and M = 1", _make_sliced_feature_builder(np.s_[:, :1], np.s_[:1]), core=True
)
add_align_case(
    "plot",
    "PLOT's recipe",
    _build_patch_features,
    sweeps=5,
    grad="fixed_plan",
    all_derivatives=True,
)
add_align_case(
    "fixed-plan", "a converged plan as a constant", _build_random_features, grad="fixed_plan"
)
add_align_case(
    "weights", "weights by image and by class", _make_weighted_feature_builder((2, 7), (3, 4))
)
add_align_case(
    "pair-weights", "weights by pair", _make_weighted_feature_builder((2, 3, 7), (2, 3, 4))
)
add_align_case(
    "padded",
    "masked patches",
    override_arrays(_make_weighted_feature_builder((2, 7), (4,)), a=zero_weights(np.s_[4:])),
)
add_align_case(
    "learned-eps", "an array eps", override_arrays(_build_random_features, eps=np.array(0.2))
)
add_align_case(
    "zero-vector",
    "a feature of length 0",
    override_arrays(_build_random_features, visual=set_entries((0, 1), 0)),
)
add_align_case("half", "half-precision features", _build_patch_features, dtypes=HALF_DTYPES)
add_align_case(
    "autocast",
    "a call under autocast",
    _build_patch_features,
    context="autocast",
    dtypes=("float32",),
)
add_align_case(
    "no-images", "an empty batch", override_arrays(_build_random_features, visual=lambda v: v[:0])
)
add_align_case(
    "wrong-width",
    "visual and text differ in D",
    override_arrays(_build_random_features, text=lambda t: t[..., 1:]),
    malformed=True,
)
