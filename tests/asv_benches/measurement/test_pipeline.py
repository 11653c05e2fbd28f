"""The pipeline's handling of failures, and its executors."""

import signal

import pytest

from sinkspec.asv_benches import workloads
from sinkspec.asv_benches.measurement import revisions
from sinkspec.asv_benches.measurement.executor import LocalExecutor, NotTimedError
from sinkspec.asv_benches.measurement.implementation import (
    create_sinkspec_implementation,
    get_modes,
)
from sinkspec.asv_benches.measurement.pipeline import (
    TimingConfig,
    prepare_benchmark,
    time_benchmarks,
)
from sinkspec.asv_benches.measurement.results import Status
from sinkspec.asv_benches.measurement.verification import Verifier
from sinkspec.asv_benches.measurement.worker import CallTimeoutError, MeasurementWorker
from sinkspec.backends import registry
from sinkspec.backends.registry import load_driver


@pytest.mark.parametrize("backend", registry.BUILT_IN)
def test_mode_table_matches_driver(backend):
    assert get_modes(backend) == load_driver(backend).modes


def test_failure_during_timing_rejects_only_that_benchmark():
    correct = create_sinkspec_implementation("numpy", "native")

    def build_one_shot_call(inputs):
        return [correct.build_call(inputs)()].pop

    verifier, executor = Verifier(workloads.build_single()), LocalExecutor()
    implementations = correct._replace(build_call=build_one_shot_call), correct
    benchmarks = [prepare_benchmark(each, verifier, executor) for each in implementations]
    time_benchmarks(benchmarks, TimingConfig(round_count=3))
    failed, timed = (benchmark.measurement for benchmark in benchmarks)
    assert (failed.status, failed.note) == (Status.FAILED, "IndexError: pop from empty list")
    assert (failed.samples, failed.seconds) == ([], None)
    assert (timed.status, len(timed.samples)) == (Status.TIMED, 3)


def test_error_note_omits_tensorflow_graph_traceback():
    import tensorflow as tf

    def raise_unsupported():
        raise NotImplementedError("not in a graph")

    with pytest.raises(NotImplementedError) as raised:
        tf.function(raise_unsupported)()
    failure = NotTimedError.from_exception(raised.value)
    assert (failure.status, failure.note) == (Status.UNSUPPORTED, "not in a graph")


def test_worker_reports_exceptions_and_timeouts():
    with MeasurementWorker() as worker:
        with pytest.raises(NotTimedError, match="ValueError"):
            worker.run_function(int, "x", timeout=60)
        with pytest.raises(CallTimeoutError):
            worker.run_function(signal.pause, timeout=0.1)
        assert not worker.is_alive


def test_equal_revisions_share_one_copy(port_repository):
    def export_directory(name):
        return revisions.export_revision(port_repository.directory, name).directory

    committed, unchanged = export_directory("HEAD"), export_directory(None)
    port_repository.write_port(sweeps=61)
    assert committed == unchanged != export_directory(None)
