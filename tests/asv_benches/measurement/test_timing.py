from collections import Counter
from functools import partial

import pytest

from sinkspec.asv_benches.measurement import timing


def test_interleaving_shuffles_and_spreads_slow_samplers():
    order, seconds = [], {"a": 0.001, "b": 0.001, "slow": 5.0}

    def take_sample(name):
        order.append(name)
        return seconds[name]

    timing.interleave_samples([partial(take_sample, name) for name in seconds], 12, 1)
    assert Counter(order) == {"a": 12, "b": 12, "slow": 3}
    assert set([name for name in order if name != "slow"][::2]) == {"a", "b"}
    assert "slow" in order[len(order) // 2 :]


def test_sample_excludes_warm_up_call(monkeypatch):
    readings = iter([0.09, 0.001])
    monkeypatch.setattr(timing, "time_call", lambda call: next(readings))
    assert timing.measure_sample(lambda: None, duration=0) == 0.001


@pytest.mark.parametrize(
    ("cpu_seconds", "queue_seconds", "expected"),
    [(4, 6, 4), (4, 1, 9), (4, 20, 4), (15, 6, 10)],
    ids=["preempted", "asleep", "several threads queued", "several threads ran"],
)
def test_run_queue_time_is_excluded(monkeypatch, cpu_seconds, queue_seconds, expected):
    monkeypatch.setattr(timing, "time_call", lambda call: 10)
    monkeypatch.setattr(timing, "_read_run_queue_seconds", iter([0, queue_seconds]).__next__)
    monkeypatch.setattr(timing.time, "process_time", iter([0, cpu_seconds]).__next__)
    assert timing.time_call_without_preemption(lambda: None) == expected


def test_wait_until_idle_waits_for_spinning_threads(monkeypatch):
    cpu_times = iter([0, 1, 1, 2, 2, 2, "unread"])
    monkeypatch.setattr(timing.time, "process_time", lambda: next(cpu_times))
    timing.wait_until_idle(poll_interval=1e-4, timeout=1e6)
    assert next(cpu_times) == "unread"
