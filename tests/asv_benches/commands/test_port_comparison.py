"""`recommend --impl` and `bench --impl`: one answer for correct and fast."""

import numpy as np
import pytest

from sinkspec.asv_benches.commands.bench import results as bench_results
from sinkspec.asv_benches.commands.recommend import results as recommend_results


def test_port_is_ranked_forward_and_backward(cli, declare_port, tmp_path):
    source, convention = declare_port("torch", "iterate_in_log_domain")
    np.save(tmp_path / "logits.npy", np.random.default_rng(0).random((3, 6, 5), np.float32))
    port = ("--impl", source, "--convention", convention, "--data", tmp_path / "logits.npy")
    options = ("-b", "numpy", "--time-limit", 3000, "--json", tmp_path / "out.json")
    result = cli("recommend", *port, *options)
    results = recommend_results.FORMAT.read_record(tmp_path / "out.json")
    assert (result.exit_code, results.port.verdict.status) == (0, "conforms")
    assert (results.task.sweeps, results.backward.task.backward) == (4, True)
    in_torch = {("port", "torch"), ("sinkspec", "torch")}
    assert {(m.kind, m.backend) for m in results.ranking} == in_torch | {("sinkspec", "numpy")}
    assert {(m.kind, m.backend) for m in results.backward.ranking} == in_torch
    for each in (*results.ranking, *results.backward.ranking):
        assert each.memory_bytes is not None
        assert (each.port_speedup is None) == (each.kind == "port")
    assert results.choice == "sinkspec auto (torch, eager) on cpu"
    assert "def solve(logits, log_a, log_b)" in results.snippet
    assert results.snippet in result.output
    assert "4 Sinkhorn sweeps, rows first" in result.words


def test_bench_of_a_cached_port_has_its_verdict_and_no_time(cli, declare_port, tmp_path):
    source, _ = declare_port("numpy", "cache_by_address")
    port = ("--impl", source, "--op", "sinkhorn", "--framework", "numpy", "--sweeps", 60)
    options = ("-b", "numpy", "-e", "native", "-w", "sinkhorn-single")
    result = cli("bench", *port, *options, "--json", tmp_path / "bench.json")
    (row,) = bench_results.FORMAT.read_record(tmp_path / "bench.json").comparisons
    assert result.exit_code == 1
    assert "Not timed: your port (numpy), wrong: cached" in result.words
    assert {each.kind for each in row.measurements if each.samples} == {"sinkspec"}
    assert f"{source} conforms" in cli("report", tmp_path / "bench.json", "--out", tmp_path).words


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recommend", "--impl", "a.py:f", "--op", "sinkhorn"], "needs --op and --framework"),
        (["recommend", "--shape", "3x4", "--convention", "c.toml"], "add --impl"),
        (["recommend", "--shape", "3x4"], "need --op"),
        (["recommend", "--op", "sinkhorn", "--shape", "3x4", "--grad", "none"], "add --impl"),
        (["recommend", "--op", "cosine_cost", "--shape", "3x4", "--sweeps", 2], "not for cosine"),
        (
            ["bench", "--op", "cosine_cost", "--shape", "3x4", "--part", "growth"],
            "only --part speed",
        ),
        (["bench", "--op", "cosine_cost", "--shape", "3x4", "-w", "loss"], "omit it"),
        (["bench", "--impl", "a.py:f", "--op", "align", "--framework", "numpy"], "no such file"),
    ],
)
def test_invalid_arguments(cli, arguments, message):
    result = cli(*arguments, "-b", "numpy")
    assert result.exit_code == 2
    assert message in result.words
