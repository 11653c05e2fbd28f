"""The gate's decisions: from two revisions' outcomes and times on one benchmark to a verdict."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from sinkspec.asv_benches.commands.gate.results import FAILURES, REGRESSIONS, Outcome, Verdict
from sinkspec.asv_benches.measurement.statistics import Estimate
from sinkspec.asv_benches.measurement.verification import describe_error_ratio

MIN_ROUND_COUNT = 3
# One-sided, for each test of the samples. For "slower" and "faster" it is divided among all
# benchmarks (Bonferroni).
_SIGNIFICANCE_LEVEL = 0.01
# A few rounds can agree by chance, so their standard deviation has this lower limit.
_MIN_NOISE = 0.005
_MAX_ITERATION_GROWTH = 1.05
# Errors vary freely with rounding, so only a large increase that approaches the bound counts.
_MAX_ERROR_GROWTH, _MIN_NOTABLE_ERROR = 4.0, 0.25


def _compare_errors(base: Outcome, head: Outcome) -> tuple[Verdict, str] | None:
    """Check by check, because one error that exceeds its bound in both would hide the others."""
    pairs = {
        f"{name} error": (base.error_ratios[name], ratio)
        for name, ratio in head.error_ratios.items()
        if name in base.error_ratios
    }
    pairs["error"] = base.error_ratio, head.error_ratio
    for name, (before, after) in pairs.items():
        if before <= 1 < after:
            return Verdict.BROKEN, describe_error_ratio(after, name)
    for name, (before, after) in pairs.items():
        if after > max(_MAX_ERROR_GROWTH * before, _MIN_NOTABLE_ERROR):
            note = f"the {name} rose from {before:.2g} to {after:.2g} times the bound"
            return Verdict.LESS_ACCURATE, note
    return None


def compare_outcomes(base: Outcome, head: Outcome) -> tuple[Verdict, str] | None:
    """Returns a verdict and its reason, or None if the times must decide."""
    if head.status == "failed":
        suffix = " (the base fails too)" if base.status == "failed" else ""
        return Verdict.BROKEN, head.note + suffix
    if head.status == "unsupported":
        return Verdict.REMOVED if base.status == "ran" else Verdict.UNSUPPORTED, head.note
    if base.status != "ran":
        if head.error_ratio > 1:
            return Verdict.BROKEN, describe_error_ratio(head.error_ratio)
        return Verdict.NEW, f"on the base: {base.note}"
    if decision := _compare_errors(base, head):
        return decision
    if base.iterations and (head.iterations or 0) > _MAX_ITERATION_GROWTH * base.iterations:
        note = f"from {base.iterations:.4g} to {head.iterations:.4g} on average"
        return Verdict.MORE_ITERATIONS, note
    return None


def compute_noise(ratios: Sequence[float]) -> float:
    return max(statistics.stdev(map(math.log, ratios)), _MIN_NOISE)


def _estimate_ratio(ratios: Sequence[float], tail_probability: float) -> Estimate:
    """Student's t interval on the logarithms, with `tail_probability` on each side."""
    mean, count = statistics.geometric_mean(ratios), len(ratios)
    margin = -stdtrit(count - 1, tail_probability) * compute_noise(ratios) / math.sqrt(count)
    return Estimate(mean, mean * math.exp(-margin), mean * math.exp(margin))


def compare_times(
    ratios: Sequence[float], threshold: float, benchmark_count: int
) -> tuple[Verdict, Estimate | None]:
    """`ratios` has the head's time divided by the base's for each round.

    "slower" or "faster": the change exceeds `threshold`, and its interval excludes a ratio of 1.
    "same": the change is within `threshold`, and its interval within twice that.
    """
    if len(ratios) < MIN_ROUND_COUNT:
        return Verdict.INCONCLUSIVE, None
    limit = 1 + threshold
    estimate = _estimate_ratio(ratios, _SIGNIFICANCE_LEVEL)
    corrected = _estimate_ratio(ratios, _SIGNIFICANCE_LEVEL / benchmark_count)
    if estimate.value > limit:
        verdict, is_certain = Verdict.SLOWER, corrected.low > 1
    elif estimate.value < 1 / limit:
        verdict, is_certain = Verdict.FASTER, corrected.high < 1
    else:
        verdict, is_certain = Verdict.SAME, limit**-2 < estimate.low and estimate.high < limit**2
    return verdict if is_certain else Verdict.INCONCLUSIVE, estimate


def decide_final_verdict(ratio: Estimate | None, threshold: float) -> Verdict:
    """For an undecided benchmark that gets no further round.

    `compare_times` is stricter, because it tests after every round.
    """
    if ratio and ratio.low > 1 + threshold:
        return Verdict.SLOWER
    if ratio and ratio.high < 1 / (1 + threshold):
        return Verdict.FASTER
    return Verdict.INCONCLUSIVE


def get_exit_status(verdicts: Sequence[Verdict]) -> int:
    """0 for no regression, 1 for a regression, 2 for a failure or if nothing was measured."""
    found = set(verdicts)
    if found & set(FAILURES) or not found & {Verdict.SAME, Verdict.FASTER, *REGRESSIONS}:
        return 2
    return int(bool(found & set(REGRESSIONS)))
