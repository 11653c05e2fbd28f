"""The tables of performance.md and the README's headline table, from `sinkspec bench --json`."""

import json
from dataclasses import replace

from sinkspec.asv_benches.commands.bench.results import FORMAT, TargetStatus
from sinkspec.asv_benches.formatting import format_number, format_seconds, format_shape

FRAMEWORK_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
PACKAGE_NAMES = {
    **{"sinkspec": "sinkspec", "python": "Python", "numba": "Numba", **FRAMEWORK_NAMES},
    **{"pot": "POT", "ott-jax": "OTT", "geomloss": "GeomLoss"},
}
HEADLINE_PROBLEMS = {
    "prompts": "3,200 of 49 × 4 (a PLOT batch), eps 0.1",
    "mixing": "65,536 of 4 × 4, eps 1",
    "pairs": "64 of 196 × 196, eps 0.05",
    "colours": "one of 2,048 × 2,048, eps 0.05",
    "colours-sharp": "one of 2,048 × 2,048, eps 0.002",
    "single": "one of 49 × 4, eps 0.1",
}
EMPHASIS = {TargetStatus.MISSED: "**", TargetStatus.UNCLEAR: "*"}
NOT_MEASURED = "not measured"


def compact_results(path):
    """Keeps the targets and the default NumPy calls, without samples, to four digits."""
    results = FORMAT.read_record(path)
    if not results.complete or results.list_failures():
        raise SystemExit(f"{path} is incomplete or has failures: {results.list_failures()}")
    for comparison in results.comparisons:
        comparison.measurements = [replace(get_default_call(comparison), samples=[])]
    results = replace(results, curve_points=[], backward_memory=[], growth=[], background_load={})
    content = json.loads(
        json.dumps(FORMAT.encode_record(results)), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    return json.dumps(content).replace("}, {", "},\n{") + "\n"


COMPACTORS = {"bench": compact_results}


def get_default_call(comparison):
    by_call = {(each.backend, each.variant): each for each in comparison.sinkspec_measurements}
    return by_call["numpy", "auto"]


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_speedup(speedup):
    if not speedup:
        return NOT_MEASURED
    return f"{'≥' * speedup.is_lower_bound}{format_number(speedup.ratio.value)}×"


def format_target(target, unit="×", show_interval=False):
    if not target:
        return ""
    if not target.measured or target.status is TargetStatus.NOT_MEASURED:
        return NOT_MEASURED
    value, low, high = map(format_number, target.measured)
    emphasis = EMPHASIS.get(target.status, "")
    text = f"{emphasis}{'≥' * target.is_lower_bound}{value}{unit}{emphasis}"
    return f"{text} ({low}–{high})" if show_interval else text


def index_targets(results, group):
    """Returns {label: {backend: target}}."""
    index = {}
    for target in results.targets:
        if target.group == group:
            index.setdefault(target.label, {})[target.backend] = target
    return index


def build_target_table(results, group, first_column, unit="×"):
    """A row for each label, and a column for each backend that has the group's targets."""
    index = index_targets(results, group)
    backends = [name for name in FRAMEWORK_NAMES if any(name in row for row in index.values())]
    rows = []
    for label, targets in sorted(index.items(), key=lambda row: row[0] == "geometric mean"):
        first = next(iter(targets.values()))
        goal = f"{'≤' if first.is_goal_maximum else '≥'} {first.goal:g}{unit}"
        rows.append([label, goal, *(format_target(targets.get(name), unit) for name in backends)])
    return format_table([first_column, "target", *map(FRAMEWORK_NAMES.get, backends)], rows)


def build_default_call_table(results):
    index, rows = index_targets(results, "headline"), []
    for comparison in (each for each in results.comparisons if each.workload in index):
        targets, measurement = index[comparison.workload], get_default_call(comparison)
        rows.append(
            [
                comparison.workload,
                format_shape(comparison.shape),
                "" if comparison.eps is None else f"{comparison.eps:g}",
                format_seconds(measurement.median_seconds).replace("us", "µs"),
                f"≥ {targets['numpy'].goal:g}×",
                format_target(targets["numpy"], show_interval=True),
                format_target(targets.get("torch"), show_interval=True),
                targets["numpy"].note,
            ]
        )
    header = ["workload", "shape", "eps", "time from NumPy", "target", "NumPy", "PyTorch"]
    return format_table([*header, "fastest baseline"], rows)


def build_headline_table(results):
    speedups = {each.workload: get_default_call(each).speedups for each in results.comparisons}
    rows = [
        [text, *map(format_speedup, (speedups[name].any_library, speedups[name].any_baseline))]
        for name, text in HEADLINE_PROBLEMS.items()
        if name in speedups
    ]
    columns = ("the fastest of POT, OTT and GeomLoss", "the fastest baseline, tuned loops included")
    return format_table(["problem", *(f"speedup relative to {text}" for text in columns)], rows)


def describe_conditions(results):
    versions = [f"{name} {results.versions[key]}" for key, name in PACKAGE_NAMES.items()]
    machine = f"Machine: {results.machine.processor}, {results.machine.cores} cores."
    lines = [machine, f"Versions: {', '.join(versions)}.", *results.caveats]
    return "\n".join(f"- {line}" for line in lines)


def build_tables(results_directory):
    results = FORMAT.read_record(results_directory / "bench.json")
    return {
        "headline": build_headline_table(results),
        "bench-conditions": describe_conditions(results),
        "bench-default": build_default_call_table(results),
        "bench-framework": build_target_table(results, "framework", "workload"),
        "bench-native": build_target_table(results, "native", "workload"),
        "bench-training": build_target_table(results, "training", "workload"),
        "bench-memory": build_target_table(results, "memory", "workload, engine"),
        "bench-growth": build_target_table(results, "growth", "workload, engine, quantity"),
        "bench-startup": build_target_table(results, "startup", "step", unit=" s"),
    }
