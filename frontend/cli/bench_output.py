"""Prints the results of `sinkspec bench` and `sinkspec recommend`. Imported after they have run."""

from collections import Counter

from rich.text import Text

from sinkspec.asv_benches.commands.bench.results import (
    BenchResults,
    TargetStatus,
    WorkloadComparison,
)
from sinkspec.asv_benches.commands.bench.targets import TITLES
from sinkspec.asv_benches.commands.recommend.ranking import TIE_RATIO
from sinkspec.asv_benches.commands.recommend.results import RecommendResults
from sinkspec.asv_benches.formatting import (
    format_interval,
    format_megabytes,
    format_seconds,
    format_task,
    format_time_estimate,
)
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.cli.common import build_table, console

_TARGET_STYLES = {
    TargetStatus.MET: "green",
    TargetStatus.UNCLEAR: "yellow",
    TargetStatus.MISSED: "bold red",
    TargetStatus.NOT_MEASURED: "dim",
}


def _print_comparison(comparison: WorkloadComparison, verbose: bool) -> None:
    rows: list[tuple[str, ...]] = []
    omitted_counts = Counter[str]()
    for each in sorted(comparison.measurements, key=lambda each: each.median_seconds):
        if each.samples:
            rows.append(
                (
                    each.name,
                    format_time_estimate(each.seconds),
                    format_seconds(each.first_call_seconds),
                    format_megabytes(each.memory_bytes),
                    "-" if each.iterations is None else f"{each.iterations:.4g}",
                    "-" if each.error_ratio is None else f"{each.error_ratio:.2f}",
                )
            )
        elif verbose or each.is_sinkspec:
            seconds = each.calibration_seconds
            suffix = f", about {format_seconds(seconds)}" if seconds else ""
            rows.append((f"{each.name}: {each.note}{suffix}", each.status))
        else:
            omitted_counts[each.status] += 1
    columns = ("", "per call", "first call", "memory", "iterations", "error/bound")
    console.print(build_table(f"{comparison.workload}: {format_task(comparison)}", columns, rows))
    if omitted_counts:
        counts = ", ".join(f"{count} {status}" for status, count in omitted_counts.items())
        console.print(f"Other baselines: {counts}; --verbose lists them.\n", style="dim")


def _print_curves(results: BenchResults) -> None:
    rows = []
    for point in results.curve_points:
        baselines = [m.seconds for m in point.measurements if m.seconds and not m.is_sinkspec]
        times = [*(m.seconds for m in point.sinkspec_measurements), min(baselines, default=None)]
        rows.append((point.label, *map(format_time_estimate, times)))
    if rows:
        baseline = f"fastest baseline on {next(iter(results.baseline_backends), 'none')}"
        columns = ("", *results.backends, baseline)
        console.print(build_table("Time against size and eps", columns, rows))


def _print_targets(results: BenchResults) -> None:
    for number, (group, title) in enumerate(TITLES.items(), 1):
        rows = [
            (
                target.label,
                target.backend,
                f"{'<=' if target.is_goal_maximum else '>='} {target.goal:g}",
                ("at least " if target.is_lower_bound else "") + format_interval(target.measured),
                Text(target.status, _TARGET_STYLES[target.status]),
                target.note,
            )
            for target in results.targets
            if target.group == group
        ]
        if rows:
            columns = ("", "backend", "goal", "measured (95%)", "", "")
            console.print(build_table(f"{number}. {title}", columns, rows))
    if counts := Counter(target.status for target in results.targets):
        console.print(f"Targets: {', '.join(f'{n} {status}' for status, n in counts.items())}.")


def print_bench_results(results: BenchResults, verbose: bool) -> None:
    for comparison in results.comparisons:
        _print_comparison(comparison, verbose)
    _print_curves(results)
    imports = [f"{name} {format_seconds(x)}" for name, x in results.import_seconds.items()]
    console.print(f"Imports: {', '.join(imports)}\n")
    _print_targets(results)
    for caveat in results.caveats:
        console.print(caveat, style="yellow")


def print_recommendation(results: RecommendResults) -> None:
    def format_name(measurement: Measurement) -> str:
        shows_device = len(results.device_names) > 1 and measurement.device
        suffix = f" on {measurement.device}" if shows_device else ""
        return measurement.name.removeprefix("sinkspec ") + suffix

    if ranking := results.ranking:
        times = [
            (format_name(m), format_time_estimate(m.seconds), format_interval(m.relative_time))
            for m in ranking
        ]
        time_columns = ("", "per call", "relative time (95%)")
        console.print(build_table(format_task(results.task), time_columns, times))
        costs = [
            (
                format_name(each),
                format_seconds(each.import_seconds),
                format_seconds(each.compile_seconds),
                f"{n:,} calls" if isinstance(n := each.break_even_calls, int) else n or "-",
                format_seconds(each.transfer_seconds),
                format_megabytes(each.memory_bytes),
            )
            for each in ranking
        ]
        cost_columns = ("", "import", "compile", "break-even", "transfer", "memory")
        console.print(build_table("Other costs", cost_columns, costs))
    if unranked := [(format_name(each), each.status, each.note) for each in results.unranked]:
        console.print(build_table("Not ranked", ("", "status", "reason"), unranked))
    if results.is_tie:
        tied = "".join(f"\n  {label}" for label in results.fastest)
        console.print(f"A tie, to within {TIE_RATIO - 1:.0%} and the noise:{tied}", style="bold")
    elif ranking:
        console.print(f"Fastest: {results.fastest[0]}", style="bold")
    if count := sum(each.status is Status.NOT_RUN for each in results.unranked):
        console.print(
            f"{count} did not run within --time-limit, and may be faster.", style="yellow"
        )
    if results.choice:
        console.print(f"\nTo use {results.choice}:\n\n{results.snippet}", soft_wrap=True)
