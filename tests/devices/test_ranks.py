"""Two real gloo processes: rows split unevenly between them, and DistributedDataParallel."""

import json

import pytest

RUNS = [
    {
        "patterns": ["wide", "array-eps", "only-b", "sweeps-array-eps", "fixed-plan", "one-column"],
        "dtypes": ["float64"],
        "derivative_modes": ["reverse", "second"],
    },
    {
        "patterns": ["padding-inf", "square", "nan-neighbour", "one-hot", "mass-0", "warm-near"],
        "dtypes": ["float32"],
        "derivative_modes": ["reverse"],
    },
    {"patterns": ["eps-1e-4", "forbidden-row"], "derivative_modes": ["values"]},  # Newton's method
]
SAME = "must be the same on every rank, got"


@pytest.fixture(scope="module")
def rank_reports(run_scripts, tmp_path_factory):
    rendezvous_file = tmp_path_factory.mktemp("gloo") / "rendezvous"
    return run_scripts(
        *[("two_ranks.py", rank, rendezvous_file, json.dumps(RUNS)) for rank in (0, 1)]
    )


def test_split_rows_conform(rank_reports):
    for rank in rank_reports:
        assert len(rank["outcomes"]) >= 30
        assert [text for outcome, text in rank["outcomes"] if outcome != "pass"] == []


@pytest.mark.parametrize(
    "name", ["different losses", "different losses through sweeps", "data parallel"]
)
def test_gradients_match_single_process(rank_reports, name):
    assert max(rank["errors"][name] for rank in rank_reports) < 1e-7  # the solves stop at 1e-9


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("columns", f"the number of columns {SAME} 2 on rank 0 and 3 on rank 1"),
        ("eps", f"eps {SAME} 0.1 on rank 0 and 1.1 on rank 1"),
        ("b", f"b {SAME} checksum"),
        ("a", f"the batch shape of a {SAME} None on rank 0"),
        ("requires_grad", f"requires_grad of cost, a, b and eps {SAME}"),
        ("no rows", "on rank 0: cost must have shape (..., M, N) with M, N ≥ 1"),
        ("exact", "on rank 0: eps must be positive when the rows are split"),
        ("negative", "a and b must not be negative, got -2 in a"),
        ("mass", "a and b must have equal total mass, got 6 and 3"),
        ("drift", "the ranks arrived at different potentials"),
    ],
)
def test_every_rank_raises(rank_reports, name, message):
    assert [rank["messages"][name][: len(message)] for rank in rank_reports] == [message] * 2
