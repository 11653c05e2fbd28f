"""Timers for one call, and the interleaving of several calls' samples."""

import gc
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

SAMPLE_SECONDS = 0.02
# A call this long wakes its threads and fills its caches in a negligible part of its time.
LONG_CALL_SECONDS = 0.1
# Some calls as short as this finish without being preempted, however busy the machine is.
_TIME_SLICE_SECONDS = 0.0005
MIN_SAMPLE_COUNT = 3
_MAX_BACKGROUND_CORES = 0.25


def _read_background_seconds() -> float:
    """The CPU time that other processes have used on this process's cores, or NaN if unknown."""
    if sys.platform != "linux":
        return math.nan
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split() for line in Path("/proc/stat").read_text("ascii").splitlines()]
    # The columns are user, nice, system and, on a virtual machine, steal time.
    ticks = sum(int(row[column]) for row in rows if row[0] in cores for column in (1, 2, 3, 8))
    own = os.times()
    own_seconds = own.user + own.system + own.children_user + own.children_system
    return ticks / os.sysconf("SC_CLK_TCK") - own_seconds


class BackgroundLoadMeter:
    """Measures the load of other processes on this process's cores, from its creation."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._start_background_seconds = _read_background_seconds()

    def get_busy_cores(self) -> float:
        """The mean number of cores that other processes have used, or NaN if unknown."""
        background_seconds = _read_background_seconds() - self._start_background_seconds
        return background_seconds / (time.perf_counter() - self._start_time)


def list_load_caveats(busy_cores_by_step: Mapping[str, float]) -> list[str]:
    """A busy core slows multithreaded code most, which distorts every speedup."""
    steps = [step for step, cores in busy_cores_by_step.items() if cores > _MAX_BACKGROUND_CORES]
    caveat = f"Other processes were busy during {'; '.join(steps)}. Those times are unreliable."
    return [caveat] if steps else []


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _read_run_queue_seconds() -> float:
    """The total time that this process's threads have waited for a core, or 0 if unknown."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


def time_call_without_preemption(call: Callable[[], object]) -> float:
    """Excludes the time spent in the scheduler's run queue, but not the call's own sleeps."""
    queue_start, cpu_start = _read_run_queue_seconds(), time.process_time()
    elapsed = time_call(call)
    cpu_seconds = time.process_time() - cpu_start
    queue_seconds = _read_run_queue_seconds() - queue_start
    # Threads that wait concurrently are counted twice, so the CPU time is a lower limit.
    return min(elapsed, max(cpu_seconds, elapsed - queue_seconds))


def wait_until_idle(poll_interval: float = 0.008, timeout: float = 0.4) -> None:
    """Waits until this process uses no CPU, or for `timeout` seconds.

    OpenMP, BLAS and XLA threads spin after a call, on cores that the next caller needs.
    """
    deadline = time.perf_counter() + timeout
    while time.perf_counter() < deadline:
        cpu_start = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - cpu_start < 0.2 * poll_interval:
            return


def measure_sample(
    call: Callable[[], object],
    duration: float = SAMPLE_SECONDS,
    use_minimum: bool = False,
    setup: Callable[[], object] = lambda: None,
) -> float:
    """Returns the median time of the warm calls that fit in `duration`, and leaves the cores idle.

    With `use_minimum` it returns the time of an undisturbed call, which depends far less on the
    machine's load. `setup` runs before each call, and is not timed.
    """

    def time_after_setup() -> float:
        setup()
        return timer(call)

    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        timer = time_call_without_preemption if use_minimum else time_call
        times = [time_after_setup()]
        if times[0] < LONG_CALL_SECONDS:
            timer = time_call if times[0] < _TIME_SLICE_SECONDS else timer
            deadline = time.perf_counter() + duration
            times = [time_after_setup()]
            while time.perf_counter() < deadline:
                times.append(time_after_setup())
    finally:
        if was_gc_enabled:
            gc.enable()
    wait_until_idle()
    return min(times) if use_minimum else statistics.median(times)


def interleave_samples(
    samplers: Sequence[Callable[[], float]], round_count: int, seconds_per_sampler: float
) -> None:
    """Calls each sampler once per round, in shuffled order. A sampler returns a call's time.

    A sampler whose calls would exceed `seconds_per_sampler` in total skips some rounds, down to
    `MIN_SAMPLE_COUNT`. Those that remain are spread over the run, so that it sees the same drift
    of the machine as the others.
    """
    times: list[list[float]] = [[] for _ in samplers]
    rng = random.Random(0)
    for round_index in range(round_count):
        for index in rng.sample(range(len(samplers)), len(samplers)):
            sample_count: float = round_count
            if times[index]:
                sample_count = max(MIN_SAMPLE_COUNT, seconds_per_sampler // min(times[index]))
            if len(times[index]) <= round_index * sample_count / round_count:
                times[index].append(samplers[index]())
