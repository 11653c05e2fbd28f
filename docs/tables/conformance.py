"""The tables of support.md and rivals.md, from the JSON of `check`, `fuzz` and `rivals`."""

import json
from dataclasses import replace

from sinkspec.conformance.rivals import build_library_table
from sinkspec.conformance.storage.check_results import CHECK_FORMAT, Outcome
from sinkspec.conformance.storage.fuzz_results import FUZZ_FORMAT, FuzzOutcome
from sinkspec.conformance.storage.markdown import format_table
from sinkspec.conformance.storage.support_tables import format_support_tables

FRAMEWORK_NAMES = {"numpy": "NumPy", "torch": "PyTorch", "jax": "JAX", "tensorflow": "TensorFlow"}
LIBRARY_NAMES = {"pot": "POT", "ott-jax": "ott-jax", "geomloss": "GeomLoss"}


def read_complete_results(file_format, path):
    results = file_format.read_record(path)
    if not results.complete:
        raise SystemExit(f"{path} is from an unfinished run")
    return results


def format_compact_json(file_format, results):
    content = json.dumps(file_format.encode_record(results), separators=(",", ":"))
    return content.replace("},{", "},\n{") + "\n"


def compact_check_results(path):
    """Drops the measured errors, the durations and the failure messages, which no table uses."""
    results = read_complete_results(CHECK_FORMAT, path)
    tests = [
        replace(
            test,
            reason=test.reason if test.outcome is Outcome.UNSUPPORTED else "",
            error_ratio=None,
            measured_errors={},
            seconds=0,
        )
        for test in results.tests
    ]
    return format_compact_json(CHECK_FORMAT, replace(results, tests=tests, largest_differences=[]))


def compact_fuzz_results(path):
    return format_compact_json(FUZZ_FORMAT, read_complete_results(FUZZ_FORMAT, path))


COMPACTORS = {
    "support": compact_check_results,
    "fuzz": compact_fuzz_results,
    "rivals-core": compact_check_results,
    "rivals-full": compact_check_results,
}


def describe_environment(results, package_names):
    versions = ", ".join(f"{name} {results.versions[key]}" for key, name in package_names.items())
    return f"The run used the CPU ({results.machine.processor}), with {versions}."


def format_fuzz_table(results):
    outcomes = {
        "converged and correct": FuzzOutcome.CORRECT,
        "feasible but not converged": FuzzOutcome.NOT_CONVERGED,
        "wrong": FuzzOutcome.WRONG,
        "infeasible": FuzzOutcome.INFEASIBLE,
        "reference not converged": FuzzOutcome.REFERENCE_NOT_CONVERGED,
    }
    rows = [["backend", "engine", "problems", *outcomes]]
    for engine, counts in results.outcome_counts.items():
        cells = [sum(counts.values()), *[counts.get(each, 0) for each in outcomes.values()]]
        rows.append([results.backend, engine, *[f"{count:,}" for count in cells]])
    return format_table(rows)


def build_tables(results_directory):
    support, rivals_core, rivals_full = (
        CHECK_FORMAT.read_record(results_directory / f"{name}.json")
        for name in ("support", "rivals-core", "rivals-full")
    )
    support_environment = describe_environment(support, FRAMEWORK_NAMES)
    rivals_environment = describe_environment(rivals_core, LIBRARY_NAMES | FRAMEWORK_NAMES)
    return {
        "support": f"{support_environment}\n\n{format_support_tables(support.tests)}",
        "fuzz": format_fuzz_table(FUZZ_FORMAT.read_record(results_directory / "fuzz.json")),
        "rivals-core": f"{rivals_environment}\n\n{format_table(build_library_table(rivals_core))}",
        "rivals-full": format_table(build_library_table(rivals_full)),
    }
