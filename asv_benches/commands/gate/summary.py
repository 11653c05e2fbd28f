"""Formats the gate's results for the terminal and for a pull request."""

from collections import Counter
from collections.abc import Sequence

from sinkspec.asv_benches import formatting
from sinkspec.asv_benches.commands.gate.results import (
    FAILURES,
    BenchmarkComparison,
    GateResults,
    Verdict,
)
from sinkspec.conformance.storage.markdown import escape_text, format_table

COLUMNS = ("benchmark", "verdict", "base", "head", "head/base (98%)", "rounds", "noise", "note")


def format_headline(results: GateResults) -> str:
    counts = Counter(benchmark.verdict for benchmark in results.benchmarks)
    title = ("No regression", "Regression", "Broken")[results.exit_status]
    if results.exit_status == 2 and not any(counts[verdict] for verdict in FAILURES):
        title = "Nothing measured"
    return f"{title}: " + ", ".join(f"{counts[each]} {each}" for each in Verdict if counts[each])


def format_revisions(results: GateResults) -> str:
    prefix = f"{results.impl} in " if results.impl else ""
    return f"{prefix}{results.head} against {results.base}"


def sort_benchmarks(results: GateResults) -> list[BenchmarkComparison]:
    """The most serious verdict first."""
    return sorted(results.benchmarks, key=lambda each: list(Verdict).index(each.verdict))


def format_row(benchmark: BenchmarkComparison) -> tuple[str, ...]:
    return (
        benchmark.name,
        benchmark.verdict,
        *map(formatting.format_seconds, benchmark.seconds or (None, None)),
        formatting.format_interval(benchmark.ratio),
        str(len(benchmark.round_ratios)),
        f"{benchmark.noise:.1%}" if benchmark.noise else "-",
        benchmark.note,
    )


def group_terminal_rows(results: GateResults) -> dict[str, list[tuple[str, ...]]]:
    """Rows that fit 80 columns, under their backend, engine and mode."""
    groups: dict[str, list[tuple[str, ...]]] = {}
    for benchmark in sort_benchmarks(results):
        workload, _, variant = benchmark.name.rpartition(", ")
        _, verdict, base, head, *_ = format_row(benchmark)
        ratio = "{:.2f} ({:.2f}-{:.2f})".format(*benchmark.ratio) if benchmark.ratio else "-"
        row = workload.replace(" with gradient", " + grad"), verdict, base, head, ratio
        groups.setdefault(variant, []).append(row)
    return groups


def list_notes(results: GateResults) -> list[str]:
    """What the terminal's rows leave out. Benchmarks with the same note share a line."""
    names_by_note: dict[str, list[str]] = {}
    for each in sort_benchmarks(results):
        note = each.note
        if each.verdict is Verdict.INCONCLUSIVE and each.noise:
            noise = f"{each.noise:.1%} noise in {len(each.round_ratios)} rounds"
            note = "; ".join(filter(None, [noise, note]))
        if note:
            names_by_note.setdefault(note, []).append(each.name)
    notes = [f"{'; '.join(names)}: {note}" for note, names in names_by_note.items()]
    return notes + _list_port_verdicts(results)


def _list_port_verdicts(results: GateResults) -> list[str]:
    return [f"In the head, {verdict.format_headline()}." for verdict in results.port_verdicts]


def _format_table(benchmarks: Sequence[BenchmarkComparison]) -> str:
    return format_table([COLUMNS, *map(format_row, benchmarks)])


def format_markdown(results: GateResults) -> str:
    benchmarks = sort_benchmarks(results)
    unchanged = [each for each in benchmarks if each.verdict in (Verdict.SAME, Verdict.UNSUPPORTED)]
    conditions = (
        f"Compared {format_revisions(results)}, on {results.machine.processor} ({results.device}), "
        f"{results.thread_count} thread(s), with a threshold of {results.threshold:.0%}."
    )
    paragraph = " ".join([conditions, *_list_port_verdicts(results)])
    lines = [f"## {format_headline(results)}", "", escape_text(paragraph), ""]
    if others := [each for each in benchmarks if each not in unchanged]:
        lines.append(_format_table(others))
    if unchanged:
        lines += [
            "<details><summary>Unchanged</summary>",
            "",
            _format_table(unchanged),
            "</details>",
        ]
    return "\n".join(lines) + "\n"
