"""Calls a port on changed inputs, because a timer repeats one input and so rewards a cache."""

import math
import random
import statistics
from typing import NamedTuple

from sinkspec.asv_benches.measurement import timing
from sinkspec.asv_benches.measurement.ports.binding import BoundPort
from sinkspec.asv_benches.measurement.task import Output, Task

# With a cache, all but a few repeated calls are this many times as fast as the fastest call on new
# values. The order is random, so noise alone does that with a probability below 1e-5.
_MIN_SPEEDUP, _CALL_COUNT, _MAX_SLOW_REPEAT_COUNT = 2.0, 15, 3


class CachingProbe(NamedTuple):
    before: Output
    after: Output
    """With new values, in the same buffers if the framework's arrays are mutable."""
    repeat_speedup: float | None
    """Present if a repeated call is consistently faster than one on new values."""


def probe_caching(bound: BoundPort, changed_task: Task) -> CachingProbe:
    """Leaves the port's arguments with their original values."""

    def compute_output(task: Task) -> Output:
        bound.write_arguments(bound.convert_arguments(task))
        bound.reset_instances()
        return bound.build_forward_output(bound.convert_outputs(bound.run_forward(), task))

    before, after = compute_output(bound.task), compute_output(changed_task)
    repeat_speedup = _measure_repeat_speedup(bound)
    bound.write_arguments(bound.convert_arguments(bound.task))
    return CachingProbe(before, after, repeat_speedup)


def _measure_repeat_speedup(bound: BoundPort) -> float | None:
    """Detects a cache that is keyed on the values, and so never returns a wrong result."""

    def time_forward(has_new_values: bool) -> float:
        # Both cases convert new values, so that they find the processor's caches equally cold.
        arguments = bound.convert_arguments(bound.task.perturb_values(random.uniform(0.05, 0.1)))
        if has_new_values:
            bound.write_arguments(arguments)
        bound.reset_instances()
        return timing.time_call_without_preemption(bound.run_forward)

    new_times, repeat_times = list[float](), list[float]()
    for has_new_values in random.sample([False, True] * _CALL_COUNT, 2 * _CALL_COUNT):
        (new_times if has_new_values else repeat_times).append(time_forward(has_new_values))
        limit = min(new_times, default=math.inf) / _MIN_SPEEDUP
        slow_repeats = [seconds for seconds in repeat_times if seconds > limit]
        # One long call is enough, since noise does not make a cache hit that slow.
        is_long = any(seconds > timing.LONG_CALL_SECONDS for seconds in slow_repeats)
        if is_long or len(slow_repeats) > _MAX_SLOW_REPEAT_COUNT:
            return None
    return statistics.median(new_times) / statistics.median(repeat_times)
