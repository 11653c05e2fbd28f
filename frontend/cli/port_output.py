"""Prints the answer of `recommend --impl` and `bench --impl`: is the port correct, and fast?"""

from collections.abc import Sequence

from sinkspec.asv_benches import formatting
from sinkspec.asv_benches.commands.recommend.ranking import TIE_RATIO
from sinkspec.asv_benches.commands.recommend.results import PortSummary
from sinkspec.asv_benches.measurement.ports.verdict import PortVerdict
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.cli.checking import print_line
from sinkspec.cli.common import COULD_NOT_RUN, build_table, console

_COLUMNS = ("", "per call", "speedup (95%)", "memory")

Table = tuple[str, Sequence[Measurement]]


def _format_name(measurement: Measurement) -> str:
    if measurement.kind not in ("port", "sinkspec"):
        return measurement.name
    engine = f" {measurement.variant}" * (measurement.variant not in ("auto", "port"))
    mode = f", {measurement.mode}" * (measurement.mode != "eager")
    name = "your port" if measurement.kind == "port" else "sinkspec"
    return f"{name}{engine} ({measurement.backend}{mode})"


def _print_verdict(verdict: PortVerdict) -> None:
    print_line(f"{verdict.format_headline()}.", "bold" if verdict.is_conforming else "bold red")
    lines = [f"First failure: {verdict.first_failure}"] if verdict.first_failure else []
    lines += [f"Likely cause: {cause}" for cause in verdict.causes]
    for line in [*lines, *verdict.conditions]:
        print_line(f"  {line}")
    console.print()


def _print_table(title: str, measurements: Sequence[Measurement], verbose: bool) -> None:
    rows = [
        (
            _format_name(each),
            formatting.format_time_estimate(each.seconds),
            formatting.format_interval(each.port_speedup) if each.port_speedup else "",
            formatting.format_megabytes(each.memory_bytes),
        )
        for each in sorted(measurements, key=lambda m: (m.kind != "port", m.median_seconds))
        if each.samples
    ]
    print_line(title, "bold")
    console.print(build_table("", _COLUMNS, rows))
    untimed = [
        each
        for each in measurements
        if not each.samples and (verbose or each.kind not in ("library", "loop"))
    ]
    for each in untimed:
        print_line(f"Not timed: {_format_name(each)}, {each.status}: {each.note}", "yellow")
    if untimed:
        console.print()


def _describe_speedup(measurements: Sequence[Measurement], framework: str) -> str | None:
    speedups = [
        each.port_speedup
        for each in measurements
        if each.is_sinkspec and each.backend == framework and each.port_speedup
    ]
    if not speedups:
        return None
    value, low, high = max(speedups)
    if 1 / TIE_RATIO <= low <= high <= TIE_RATIO:
        return "about as fast as your port"
    if low > 1:
        return f"{formatting.format_number(value)} times as fast as your port"
    if high < 1:
        return (
            f"slower than your port, which is {formatting.format_number(1 / value)} times as fast"
        )
    return "not measurably faster or slower than your port, because of noise"


def print_port_comparison(
    summary: PortSummary, tables: Sequence[Table], verbose: bool = False
) -> int:
    """Returns the exit status: 0 if the port conforms and was timed on every problem."""
    verdict = summary.verdict
    _print_verdict(verdict)
    for title, measurements in tables:
        _print_table(title, measurements, verbose)
    if summary.replacement:
        print_line(f"This code replaces your port in {verdict.framework}:", "bold")
        console.print(f"\n{summary.replacement}\n", soft_wrap=True)
        for title, measurements in tables:
            if description := _describe_speedup(measurements, verdict.framework):
                console.print(f"On {title}, it is {description}.")
    for caveat in summary.caveats:
        console.print(caveat, style="yellow")
    statuses = [
        each.status
        for _, measurements in tables
        for each in measurements
        if each.kind == "port" and each.mode == "eager"
    ]
    if not verdict.is_conforming or {Status.WRONG, Status.FAILED} & set(statuses):
        return 1
    return 0 if Status.TIMED in statuses else COULD_NOT_RUN
