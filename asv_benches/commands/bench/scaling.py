"""How time and memory grow with the size of a task, and memory with its iteration count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.commands.bench.results import BackwardMemory, Growth
from sinkspec.asv_benches.measurement.executor import LocalExecutor, NotTimedError
from sinkspec.asv_benches.measurement.implementation import (
    Implementation,
    create_sinkspec_implementation,
)
from sinkspec.asv_benches.measurement.pipeline import (
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.statistics import estimate_ratio
from sinkspec.asv_benches.measurement.task import Output
from sinkspec.asv_benches.measurement.verification import Verifier

_ROW_REPEATS, _COLUMN_REPEATS = 5, 2
GROWTH_FACTOR = _ROW_REPEATS * _COLUMN_REPEATS
_ITERATION_LIMITS = (10, 1000)


class TiledVerifier(Verifier):
    """For ten copies of a task in one call, whose work and correct output are both known.

    A batch is repeated. A single problem has each row five times and each column twice.
    """

    def __init__(self, original: Verifier) -> None:
        task, rank = original.task, original.task.arrays[0].ndim
        repeats = (_ROW_REPEATS, _COLUMN_REPEATS) if rank == 2 else (GROWTH_FACTOR, 1, 1)[:rank]
        super().__init__(replace(task, arrays=tuple(np.tile(x, repeats) for x in task.arrays)))
        self._original = original

    def compute_error_ratios(self, output: Output) -> dict[str, float]:
        ratios = map(self._original.compute_error_ratios, split_tiled_output(output))
        return max(ratios, key=lambda each: max(each.values()))


def split_tiled_output(output: Output) -> Iterator[Output]:
    """The ten outputs of the original task that an output of the tiled task contains."""
    if output.gradients:  # of a mean over ten times as many pairs
        for gradients in zip(*(np.split(g, GROWTH_FACTOR) for g in output.gradients), strict=True):
            yield Output(output.value, tuple(GROWTH_FACTOR * g.astype(float) for g in gradients))
    elif output.value.ndim == 2:
        for rows in np.split(output.value, _ROW_REPEATS):
            for block in np.split(rows, _COLUMN_REPEATS, axis=1):
                yield Output(GROWTH_FACTOR * block.astype(float))
    else:
        yield from map(Output, np.split(output.value, GROWTH_FACTOR))


def measure_growth(
    workload: str, verifier: Verifier, implementation: Implementation, device: str
) -> Growth:
    executor = LocalExecutor(device)
    benchmarks = [
        prepare_benchmark(implementation, each, executor)
        for each in (verifier, TiledVerifier(verifier))
    ]
    time_benchmarks(benchmarks, TimingConfig(round_count=7))
    for benchmark in benchmarks:
        benchmark.measure_memory()
    growth = Growth.from_implementation(implementation, workload=workload)
    if failures := [benchmark.failure for benchmark in benchmarks if benchmark.failure]:
        return replace(growth, status=failures[0].status, note=failures[0].note)
    small, large = (benchmark.measurement for benchmark in benchmarks)
    return replace(
        growth,
        seconds=[each.seconds for each in (small, large) if each.seconds],
        time_ratio=estimate_ratio(large.samples, small.samples),
        memory_bytes=[small.memory_bytes, large.memory_bytes],
    )


def measure_backward_memory(backend: str, engine: str, device: str) -> BackwardMemory:
    """The memory of the value and its exact gradient, with `max_iter` at 10 and at 1,000.

    The solver stops when it no longer improves, so the problem is one that needs more than 1,000
    iterations, and the counts reached are reported. With `tol=0` there is no output to verify.
    """
    implementation = create_sinkspec_implementation(backend, engine)
    result = BackwardMemory.from_implementation(implementation)
    base_task = workloads.build_colours(1024, 1e-4)
    try:
        for max_iter in _ITERATION_LIMITS:
            task = replace(base_task, options=base_task.options | {"tol": 0, "max_iter": max_iter})
            executor = LocalExecutor(device)
            _, first_call = executor.prepare_call(task, implementation)
            result.iterations.append(first_call.output.iterations)
            backward_call, _ = executor.prepare_call(task.to_backward(), implementation)
            result.memory_bytes.append(backward_call.measure_memory())
    except Exception as error:
        failure = NotTimedError.from_exception(error)
        result.status, result.note = failure.status, failure.note
    return result
