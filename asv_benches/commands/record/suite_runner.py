"""Measures one variant of an asv suite on all of its workloads, in one worker process."""

import math
import pickle
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sinkspec.asv_benches.commands.record.suite_parameters import SuiteConfig, get_suite_workloads
from sinkspec.asv_benches.commands.tracking import TrackedCode
from sinkspec.asv_benches.measurement.pipeline import (
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.results import Measurement, Status
from sinkspec.asv_benches.measurement.revisions import Revision
from sinkspec.asv_benches.measurement.task import Task
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import (
    WorkerExecutor,
    build_stable_environment,
    supervise_workers,
)
from sinkspec.backends import registry

_TIMING = TimingConfig(round_count=9, seconds_per_benchmark=0.5, use_minimum=True)
_CALL_TIMEOUT = 300.0


class RecordPlan(NamedTuple):
    """What `sinkspec record` asks the suites to measure."""

    tracked: TrackedCode = TrackedCode()
    tasks: dict[str, Task] | None = None
    """By their names in the history. They replace the workloads of the suite `Operations`."""


def measure_variant(directory: Path, suite: str, variant: str) -> dict[str, dict[str, Measurement]]:
    """Returns the measurements by workload and by direction, "forward" or "backward"."""
    config, (backend, engine, mode) = SuiteConfig.from_environment(), variant.split()
    if not registry.is_installed(backend):
        raise NotImplementedError(f"{backend} is not installed")
    plan = pickle.loads(Path(config.plan_path).read_bytes()) if config.plan_path else RecordPlan()
    selection = plan.tracked.selection
    implementation = plan.tracked.create_implementation(backend, engine, mode)
    revision = None
    if config.revision_directory:
        revision = Revision("", Path(config.revision_directory), Path(config.repository))
    # Each run starts with empty compilation caches, so that first calls are comparable.
    cache_variables = ("NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = dict.fromkeys(cache_variables, str(directory / "compiled"))
    environment |= build_stable_environment() if suite == "operations" else {}
    max_error = math.inf if config.impl else 1  # a port's accuracy is its author's choice

    def measure_task(verifier: Verifier | None) -> Measurement:
        if verifier is None:
            return Measurement.from_implementation(implementation, status=Status.UNSUPPORTED)
        executor = WorkerExecutor(workers.get_worker(), plan.tracked.device, _CALL_TIMEOUT)
        benchmark = prepare_benchmark(implementation, verifier, executor, max_error)
        time_benchmarks([benchmark], _TIMING)
        benchmark.measure_memory()
        return benchmark.measurement

    def measure_workload(name: str, task: Task) -> dict[str, Measurement]:
        if suite != "operations":
            return {"forward": measure_task(Verifier(task, name))}
        create_verifier = partial(
            selection.create_verifier,
            name.partition(":")[0],
            task,
            strict_gradients=selection.is_standard,
        )
        return {
            direction: measure_task(create_verifier(backward=direction == "backward"))
            for direction in ("forward", "backward")
        }

    with supervise_workers(revision, environment) as workers:
        if plan.tasks and suite == "operations":
            return {name: measure_workload(name, task) for name, task in plan.tasks.items()}
        builders = get_suite_workloads(suite).items()
        return {name: measure_workload(name, build_task()) for name, build_task in builders}
