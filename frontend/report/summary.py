"""Each machine's outcome and recommendations, as text for both the page and the terminal."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from sinkspec.asv_benches import formatting
from sinkspec.asv_benches.commands.bench.results import WorkloadComparison
from sinkspec.asv_benches.commands.recommend.ranking import select_fastest
from sinkspec.asv_benches.measurement.results import Measurement, Speedup, TaskDescription
from sinkspec.conformance.storage.check_results import ConformanceStatus, Outcome
from sinkspec.report.check_view import format_counts
from sinkspec.report.sources import MachineResults


class ConformanceLine(NamedTuple):
    name: str
    status: ConformanceStatus
    detail: str


class Recommendation(NamedTuple):
    workload: str
    task: str
    choice: str
    time: str
    comment: str


class Summary(NamedTuple):
    headline: str
    outcome: Outcome
    conformance: list[ConformanceLine]
    recommendations: list[Recommendation]
    timing_failures: list[str]
    """The benchmarks' calls that were wrong or raised."""
    caveats: list[str]


def format_task(task: TaskDescription) -> str:
    return formatting.format_task(task, " × ")


def format_speedup(speedup: Speedup) -> str:
    prefix = "at least " if speedup.is_lower_bound else ""
    return f"{prefix}{formatting.format_number(speedup.ratio.value)}×"


def _iterate_conformance(machine: MachineResults) -> Iterator[ConformanceLine]:
    for check in machine.checks:
        suffix = f" ({check.level} check, {check.created})" if len(machine.checks) > 1 else ""
        for implementation in check.implementations:
            detail = implementation.skip_reason or format_counts(implementation.outcome_counts)
            if sentences := implementation.convention_description:
                detail = " ".join([f"{detail}.", *sentences])
            yield ConformanceLine(implementation.name, implementation.status, detail + suffix)
    for verdict in (bench.port.verdict for bench in machine.benches if bench.port):
        detail = " ".join([f"{verdict.format_headline()}.", *verdict.conditions])
        yield ConformanceLine(verdict.source, verdict.status, detail)


def _describe_speedups(measurements: Sequence[Measurement]) -> str:
    """Of the default calls, all of which are relative to the same baseline."""
    if port_ratios := [
        f"{each.backend} {formatting.format_number(each.port_speedup.value)}×"
        for each in measurements
        if each.variant == "auto" and each.port_speedup
    ]:
        return f"Speedup of the default call relative to the port: {', '.join(port_ratios)}."
    speedups = {
        each.backend: each.speedups.any_baseline
        for each in measurements
        if each.variant == "auto" and each.speedups and each.speedups.any_baseline
    }
    if not speedups:
        return "No default call was timed beside a correct baseline."
    baseline = next(iter(speedups.values())).baseline
    ratios = ", ".join(f"{backend} {format_speedup(each)}" for backend, each in speedups.items())
    return f"Speedup of the default call relative to the fastest baseline, {baseline}: {ratios}."


def _recommend_call(comparison: WorkloadComparison, excluded: Collection[str]) -> Recommendation:
    workload, task = comparison.workload, format_task(comparison)
    eligible = sorted(
        (m for m in comparison.sinkspec_measurements if m.seconds and m.backend not in excluded),
        key=lambda measurement: measurement.median_seconds,
    )
    if not eligible:
        return Recommendation(workload, task, "none", "", "No backend both conforms and was timed.")
    fastest = select_fastest(eligible)
    fastest_by_default = {each.backend for each in fastest if each.variant == "auto"}
    calls = [
        each.backend if each.variant == "auto" else f'{each.backend} with engine="{each.variant}"'
        for each in fastest
        if each.variant == "auto" or each.backend not in fastest_by_default
    ]
    choice = calls[0] if len(calls) == 1 else f"tie: {', '.join(calls)}"
    time = formatting.format_time_estimate(eligible[0].seconds)
    return Recommendation(workload, task, choice, time, _describe_speedups(eligible))


def _build_sentence(names: Sequence[str], singular_verb: str, plural_verb: str) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last} {plural_verb}" if others else f"{last} {singular_verb}"


def summarize_machine(machine: MachineResults) -> Summary:
    conformance = list(_iterate_conformance(machine))

    def list_names(status: ConformanceStatus) -> list[str]:
        return list(dict.fromkeys(line.name for line in conformance if line.status is status))

    timing_failures = [line for bench in machine.benches for line in bench.list_failures()]
    caveats = list(dict.fromkeys(line for bench in machine.benches for line in bench.caveats))
    if not (is_complete := all(run.complete for run in machine.runs)):
        caveats.insert(0, "A run was interrupted; only its finished parts are shown.")
    if failing := list_names(ConformanceStatus.DOES_NOT_CONFORM):
        headline = _build_sentence(failing, "does not conform", "do not conform")
        outcome = Outcome.FAIL
    elif timing_failures:
        headline, outcome = "A timed call was wrong", Outcome.FAIL
    elif (passing := list_names(ConformanceStatus.CONFORMS)) and is_complete:
        headline, outcome = _build_sentence(passing, "conforms", "conform"), Outcome.PASS
    else:
        headline = "Conformance was not checked" if is_complete else "The run is unfinished"
        outcome = Outcome.NOT_RUN
    newest: dict[str, WorkloadComparison] = {}
    for comparison in (each for bench in machine.benches for each in bench.comparisons):
        newest.setdefault(comparison.workload, comparison)
    excluded = {*failing, *list_names(ConformanceStatus.UNFINISHED)}
    recommendations = [_recommend_call(comparison, excluded) for comparison in newest.values()]
    return Summary(headline, outcome, conformance, recommendations, timing_failures, caveats)
