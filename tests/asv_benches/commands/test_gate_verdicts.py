"""The gate's decisions, on simulated rounds whose true ratio is known."""

from collections import Counter

import numpy as np
import pytest

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.gate import verdicts
from sinkspec.asv_benches.commands.gate.results import Outcome, Verdict
from sinkspec.asv_benches.commands.gate.run import MAX_ROUND_COUNT
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.measurement.task import Output
from sinkspec.spec import transport


def simulate_rounds(rng, change, noise, benchmark_count):
    ratios = change * rng.lognormal(0, noise, MAX_ROUND_COUNT)
    for count in range(1, len(ratios) + 1):
        verdict, _ = verdicts.compare_times(ratios[:count].tolist(), 0.07, benchmark_count)
        if verdict != "inconclusive":
            break
    return verdict, count


@pytest.mark.parametrize("noise", [0.01, 0.05])
@pytest.mark.parametrize(
    ("change", "expected"), [(1, "same"), (1.15, "slower"), (1 / 1.15, "faster")]
)
def test_sequential_sampling_reaches_true_verdict(noise, change, expected):
    rng = np.random.default_rng(1)
    found = Counter(simulate_rounds(rng, change, noise, 26)[0] for _ in range(300))
    assert found[expected] >= 294


def test_noise_adds_rounds_and_few_false_positives():
    rng = np.random.default_rng(2)
    quiet, noisy = ([simulate_rounds(rng, 1, s, 26) for _ in range(260)] for s in (0.005, 0.3))
    assert {count for _, count in quiet} == {verdicts.MIN_ROUND_COUNT}
    found = Counter(verdict for verdict, _ in noisy)
    assert found["inconclusive"] > 240
    assert found["slower"] <= 1


ABSENT, FAILED = Outcome("unsupported"), Outcome("failed")


@pytest.mark.parametrize(
    ("base", "head", "verdict"),
    [
        (Outcome(), FAILED, "broken"),
        (FAILED, FAILED, "broken"),
        (Outcome(error_ratio=0.9), Outcome(error_ratio=1.1), "broken"),
        (ABSENT, Outcome(error_ratio=np.inf), "broken"),
        (Outcome(), ABSENT, "vanished"),
        (ABSENT, ABSENT, "unsupported"),
        (ABSENT, Outcome(), "new"),
        (FAILED, Outcome(), "new"),
        (Outcome(error_ratio=0.05), Outcome(error_ratio=0.5), "less accurate"),
        (Outcome(error_ratio=3), Outcome(error_ratio=np.inf), "less accurate"),
        (Outcome(iterations=10), Outcome(iterations=11), "more iterations"),
        (Outcome(error_ratio=1e-3, iterations=10), Outcome(error_ratio=0.1, iterations=10.2), None),
        (Outcome(error_ratio=3), Outcome(error_ratio=3), None),
    ],
)
def test_verdict_from_outcomes(base, head, verdict):
    assert (verdicts.compare_outcomes(base, head) or [None])[0] == verdict


@pytest.mark.parametrize(
    ("found", "status"),
    [
        (["same", "faster", "inconclusive", "new", "unsupported"], 0),
        (["same", "slower"], 1),
        (["more iterations"], 1),
        (["slower", "broken"], 2),
        (["same", "vanished"], 2),
        (["inconclusive", "unsupported", "new"], 2),
        ([], 2),
    ],
)
def test_exit_status(found, status):
    assert verdicts.get_exit_status(list(map(Verdict, found))) == status


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [([1.5, 1.7, 1.6], "slower"), ([0.5, 0.6, 0.55], "faster"), ([1.0, 1.7, 1.3], "inconclusive")],
)
def test_interval_beyond_the_threshold_decides_the_last_round(ratios, verdict):
    sequential_verdict, ratio = verdicts.compare_times(ratios, 0.07, 100)
    assert sequential_verdict == "inconclusive"
    assert verdicts.decide_final_verdict(ratio, 0.07) == verdict


@pytest.mark.parametrize("name", workloads.get_tracked_workloads("sinkhorn"))
def test_doubled_eps_is_flagged_in_a_port_that_does_not_converge(select_port, name):
    """After one sweep its residual exceeds the bound, and a larger eps only reduces that."""
    selection = select_port("numpy", "solve_plan")
    task = TrackedCode(selection=selection).build_tasks([name])[name]
    verifier = selection.create_verifier(name, task, backward=False, checks_optimality=True)

    def compute_outcome(eps):
        ratios = verifier.compute_error_ratios(
            Output(transport.sinkhorn(task.arrays[0], eps=eps, sweeps=1).plan)
        )
        return Outcome(error_ratio=max(ratios.values()), error_ratios=ratios)

    base, head = (compute_outcome(factor * task.options["eps"]) for factor in (1, 2))
    assert base.error_ratio > 1
    assert verdicts.compare_outcomes(base, base) is None
    assert verdicts.compare_outcomes(base, head)[0] == "broken"
