"""Edge cases on which Sinkhorn implementations commonly fail."""

import numpy as np

from sinkspec.conformance.cases import problems
from sinkspec.conformance.cases.case import HALF_DTYPES, Case, declare_cases
from sinkspec.conformance.cases.problems import (
    PROBLEM_BATCH,
    SINGLE_PROBLEM,
    make_cosine_builder,
    make_uniform,
    override_arrays,
    set_entries,
    zero_weights,
)

CASES: list[Case] = []
add_case = declare_cases(CASES, "sinkhorn", eps=0.1)
# These reuse the program compiled for the case "uneven", so running every engine is cheap.
add_every_engine_case = declare_cases(CASES, "sinkhorn", eps=0.1, every_engine=True)
# Where the plan is nearly block-diagonal, tol does not determine derivatives in the weights.
add_small_eps_case = declare_cases(CASES, "sinkhorn", eps=0.1, wrt=("cost",))
add_value_case = declare_cases(CASES, "sinkhorn", eps=0.1, wrt=())

add_case("eps-1e-2", "eps 0.01", SINGLE_PROBLEM, eps=1e-2)
add_small_eps_case("eps-1e-3", "eps 0.001", SINGLE_PROBLEM, eps=1e-3)
add_small_eps_case("eps-1e-4", "eps 0.0001", SINGLE_PROBLEM, eps=1e-4)
add_small_eps_case(
    "cost-times-1e3",
    "the cost in other units",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: 1e3 * c),
)
add_every_engine_case(
    "cost-plus-1e3",
    "the kernel underflows",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: c + 1e3),
)
add_every_engine_case(
    "cost-minus-20", "the kernel overflows", override_arrays(SINGLE_PROBLEM, cost=lambda c: c - 20)
)
add_every_engine_case(
    "row-offsets",
    "each row shifted",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: c + 3 * np.c_[-16:16]),
)
add_every_engine_case(
    "column-offsets",
    "each column shifted",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: c + 4 * np.r_[-12:12]),
)
add_small_eps_case(
    "scores",
    "scores as a negative cost, far above eps",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: -30 * c),
)

add_every_engine_case(
    "zero-weights",
    "zeros on both sides",
    override_arrays(SINGLE_PROBLEM, a=zero_weights(np.s_[::3]), b=zero_weights(np.s_[1::4])),
)
add_every_engine_case(
    "one-hot", "all of a in one point", override_arrays(SINGLE_PROBLEM, a=np.eye(32)[5])
)
add_every_engine_case(
    "one-hot-both",
    "one pair has all the mass",
    override_arrays(SINGLE_PROBLEM, a=np.eye(32)[5], b=np.eye(24)[7]),
)
add_case(
    "tiny-weights",
    "weights from 1e-20 up",
    override_arrays(SINGLE_PROBLEM, a=set_entries(0, 1e-20), b=None),
)
add_every_engine_case(
    "padding-1e9", "zero weights over a cost of 1e9", problems.make_padded_builder(1e9)
)
add_every_engine_case(
    "padding-inf",
    "zero weights over a cost of +inf",
    problems.make_padded_builder(np.inf),
    potentials=True,
)
add_every_engine_case(
    "padding-nan", "zero weights over a NaN cost", problems.make_padded_builder(np.nan)
)
add_every_engine_case(
    "forbidden", "+inf on a third of the pairs", problems.build_forbidden_pairs, potentials=True
)
add_value_case(
    "forbidden-row",
    "a row with no allowed pair",
    override_arrays(SINGLE_PROBLEM, cost=set_entries(3, np.inf)),
    max_iterations=9,
)
add_value_case(
    "infeasible",
    "half the mass can only reach a few columns",
    override_arrays(SINGLE_PROBLEM, cost=set_entries(np.s_[:16, 4:], np.inf)),
)
add_value_case(
    "barely-feasible",
    "forbidden pairs that force further zeros",
    override_arrays(
        SINGLE_PROBLEM, cost=set_entries(np.s_[:16, 12:], np.inf), a=make_uniform, b=make_uniform
    ),
)

add_every_engine_case(
    "mass-1e-4",
    "a small total mass",
    override_arrays(SINGLE_PROBLEM, a=lambda a: a * 1e-4, b=lambda b: b * 1e-4),
)
add_every_engine_case(
    "mass-100",
    "a large total mass",
    override_arrays(SINGLE_PROBLEM, a=lambda a: a * 100, b=lambda b: b * 100),
)
add_case(
    "mass-0",
    "one problem of the batch is all padding",
    override_arrays(PROBLEM_BATCH, a=set_entries(1, 0), b=set_entries(1, 0)),
)
add_case(
    "masses-rounded",
    "sums that differ by rounding",
    override_arrays(SINGLE_PROBLEM, b=lambda b: b * (1 + 5e-7)),
    dtypes=("float32",),
)
add_value_case(
    "masses-unequal", "mass 1 against mass 2", override_arrays(SINGLE_PROBLEM, b=lambda b: 2 * b)
)
add_value_case(
    "negative-weight",
    "a weight below 0",
    override_arrays(PROBLEM_BATCH, b=set_entries(2, [-0.2, 0.3, 0.3, 0.3, 0.3])),
)
add_value_case("negative-eps", "eps below 0", SINGLE_PROBLEM, eps=-0.1, malformed=True)
add_value_case(
    "negative-array-eps",
    "an entry of eps below 0",
    override_arrays(PROBLEM_BATCH, eps=[0.1, -0.1, 0.1, 0.1]),
)
add_value_case(
    "wrong-length",
    "a has the length of b",
    override_arrays(SINGLE_PROBLEM, a=np.full(24, 1 / 24)),
    malformed=True,
)
add_value_case("unknown-grad", "a misspelt option", SINGLE_PROBLEM, grad="envelope", malformed=True)

add_value_case(
    "integer-cost",
    "an int32 cost",
    override_arrays(SINGLE_PROBLEM, cost=lambda c: (3 * c).astype("int32")),
)
add_case("strided", "every other element of a larger array", SINGLE_PROBLEM, layout="strided")
add_case("transposed", "Fortran order", PROBLEM_BATCH, layout="transposed")
add_case("read-only", "arrays that cannot be written", SINGLE_PROBLEM, layout="read-only")
add_case("half", "half precision", SINGLE_PROBLEM, dtypes=HALF_DTYPES)
add_case(
    "autocast", "a call under autocast", SINGLE_PROBLEM, context="autocast", dtypes=("float32",)
)
add_value_case("no-grad", "a call with gradients switched off", SINGLE_PROBLEM, context="no_grad")
add_value_case(
    "no-grad-raises",
    "an invalid call with gradients switched off",
    override_arrays(SINGLE_PROBLEM, b=lambda b: b[1:]),
    context="no_grad",
    malformed=True,
)

add_case("one-row", "M = 1", make_cosine_builder(1, 6), potentials=True)
add_case("one-column", "N = 1", make_cosine_builder(6, 1), potentials=True)
add_case("empty-batch", "no problems", make_cosine_builder(0, 12, 5))
add_case("batch-axes", "three batch axes", make_cosine_builder(2, 1, 3, 12, 5))
add_small_eps_case(
    "nan-neighbour",
    "a NaN cost",
    override_arrays(PROBLEM_BATCH, cost=set_entries((2, 1, 3), np.nan)),
    isolated=True,
)
add_value_case(
    "hard-neighbour",
    "an easy problem beside much harder ones",
    override_arrays(PROBLEM_BATCH, cost=lambda c: c * np.array([1, 100, 1000, 10])[:, None, None]),
    isolated=True,
)
add_value_case(
    "infeasible-neighbour",
    "a problem with no plan beside ordinary ones",
    override_arrays(PROBLEM_BATCH, cost=set_entries(np.s_[3, 1:, 1:], np.inf)),
    isolated=True,
)

add_small_eps_case(
    "perfect-match",
    "C = 1 − I",
    override_arrays(make_cosine_builder(8, 8), cost=1 - np.eye(8), a=make_uniform, b=make_uniform),
    eps=0.05,
)
add_small_eps_case("blocks", "a block-diagonal cost", problems.make_block_builder(5))
add_small_eps_case(
    "blocks-apart", "blocks with +inf between them", problems.make_block_builder(np.inf)
)
