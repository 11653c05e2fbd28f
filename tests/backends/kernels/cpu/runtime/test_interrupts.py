"""A signal handler runs during a kernel, and its exception stops the kernel."""

import signal
import threading
import traceback
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import sinkspec
from sinkspec.backends import engines
from sinkspec.backends.algorithms import numpy_ops
from sinkspec.backends.algorithms.transport.fixed_sweeps_vjp import SWEEP_GRADIENTS
from sinkspec.backends.algorithms.transport.types import SolveOptions, SweepGradientInputs
from sinkspec.backends.kernels.cpu.runtime import interrupts, thread_pool

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
SHAPES = {
    "row-major": (600, 600),
    "row-panel": (40_000, 8),
    "batch-simd": (400, 49, 4),
    "row-major-batch": (64, 99, 99),
}


@contextmanager
def handle_timer_signals(handler):
    """Calls `handler` every 10 ms with the names of the functions on the stack."""

    def handle_signal(signal_number, frame):
        handler([caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame)])

    previous = signal.signal(signal.SIGALRM, handle_signal)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def assert_interrupted_in_kernel(function, monkeypatch):
    """Raises from the second signal that is handled while a kernel's job is in progress."""
    controls, calls, raise_exception = [], [], interrupts.raise_stored_exception

    def record_control(control):
        controls.append(control)
        raise_exception(control)

    def interrupt_kernel(stack):
        if stack[0] in ("run_kernel", "_run_on_worker_threads") and len(calls) < 3:
            calls.append(np.float32(1e-30) * np.float32(1e-10))
            if len(calls) == 3:
                raise KeyboardInterrupt("from the handler")

    monkeypatch.setattr(interrupts, "raise_stored_exception", record_control)
    with handle_timer_signals(interrupt_kernel), pytest.raises(KeyboardInterrupt, match="handler"):
        function()
    assert len(controls) == 1
    assert min(calls) > 0, "the handler ran with subnormals flushed"


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_exception_stops_solve(shape, convert, thread_count, monkeypatch):
    monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: thread_count)
    cost = convert(np.random.default_rng(0).random(shape, np.float32))
    expected = sinkspec.sinkhorn(cost, eps=0.1, sweeps=5).plan
    assert_interrupted_in_kernel(lambda: sinkspec.sinkhorn(cost, eps=1, sweeps=10**6), monkeypatch)
    np.testing.assert_array_equal(sinkspec.sinkhorn(cost, eps=0.1, sweeps=5).plan, expected)


@pytest.mark.parametrize("shape", [(4000, 60), (512, 400, 4)], ids=["row-major", "batch-simd"])
def test_exception_stops_backward_pass(shape, monkeypatch):
    cost = np.random.default_rng(0).random(shape, np.float32)
    inputs = SweepGradientInputs(cost, None, None, None, np.ones(shape[:-2], np.float32), None)
    options = SolveOptions(1.0, 1e-4, max_iter=1, sweeps=200_000, mass_tol=1e-4, fixed_plan=False)
    kernel = engines.NUMBA.find_kernel(SWEEP_GRADIENTS, inputs, options)
    assert_interrupted_in_kernel(lambda: kernel.compute_outputs(inputs, options), monkeypatch)


@pytest.mark.parametrize("column_count", [3000, 2999], ids=["assignment", "simplex"])
def test_exception_stops_linear_program(column_count, monkeypatch):
    rng = np.random.default_rng(0)
    cost = (rng.random((3000, 1)) - rng.random(column_count) - 1) ** 2
    assert_interrupted_in_kernel(lambda: sinkspec.sinkhorn(cost, eps=0), monkeypatch)


def test_exception_stops_wait_for_lapack(monkeypatch):
    has_started, may_finish = threading.Event(), threading.Event()

    def block_thread(matrix, rhs):
        assert threading.current_thread() is not threading.main_thread()
        has_started.set()
        may_finish.wait(60)

    def interrupt_once(stack):
        if has_started.is_set():
            has_started.clear()
            raise KeyboardInterrupt

    monkeypatch.setattr(numpy_ops, "_LONG_CALL_MULTIPLICATIONS", 1)
    xp, matrix = numpy_ops.NUMPY_OPS, np.diag([2.0, 4.0])
    np.testing.assert_array_equal(xp.matmul(matrix, xp.solve(matrix, matrix)), matrix)
    monkeypatch.setattr(np.linalg, "solve", block_thread)
    with handle_timer_signals(interrupt_once), pytest.raises(KeyboardInterrupt):
        xp.solve(matrix, matrix)
    may_finish.set()
