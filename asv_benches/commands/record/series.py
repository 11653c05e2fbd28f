"""The names under which asv stores a run's workloads. Each name is a series of its own."""

import ast
import json
from contextlib import suppress
from pathlib import Path

from sinkspec.asv_benches import formatting, workloads
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.measurement.results import TaskDescription
from sinkspec.asv_benches.measurement.task import Task


def build_named_tasks(tracked: TrackedCode) -> dict[str, Task]:
    """A problem that is not a standard one gets its description, so that no series mixes two."""
    selection = tracked.selection
    names = () if selection.op else list(workloads.OPERATIONS)
    tasks = tracked.build_tasks(names)
    if selection.is_standard:
        return tasks
    intent = selection.intent
    suffix = f", tol {intent.tol:g}" if intent.tol else ""
    suffix += f", grad {intent.grad}" if intent.grad in ("fixed_plan", "objective") else ""
    suffix += ", by convention" if selection.convention else ""
    return {
        f"{name}: {formatting.format_problem(TaskDescription.from_task(task))}{suffix}": task
        for name, task in tasks.items()
    }


def list_recorded_names(results_directory: Path) -> list[str]:
    """The workloads of the suite `Operations` in an existing history.

    asv's site shows only the workloads that the latest run listed.
    """
    with suppress(OSError, ValueError, SyntaxError, LookupError, TypeError):
        benchmarks = json.loads((results_directory / "benchmarks.json").read_text("utf-8"))
        return list(map(ast.literal_eval, benchmarks["ops.Operations.track_time"]["params"][0]))
    return []
