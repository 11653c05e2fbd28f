"""The kernels under thread limits, concurrent callers, OpenMP and forks."""

import multiprocessing
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import sinkspec
from sinkspec.backends import numpy as backend
from sinkspec.backends.kernels.cpu.runtime import thread_pool

COSTS = [
    np.random.default_rng(0).random(shape, np.float32)
    for shape in [(2000, 49, 4), (16, 100, 100), (600, 600)]
]


def compute_plans(_=None):
    return [sinkspec.sinkhorn(cost, eps=0.05).plan for cost in COSTS]


def assert_identical(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_plans_do_not_depend_on_thread_count(thread_count, monkeypatch):
    monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: 1)
    expected = compute_plans()
    monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: thread_count)
    assert_identical(compute_plans(), expected)


@pytest.mark.parametrize("options", [{}, {"sweeps": 30}], ids=str)
def test_gradients_do_not_depend_on_thread_count(options, monkeypatch):
    def compute_gradients(thread_count):
        monkeypatch.setattr(thread_pool, "get_thread_limit", lambda: thread_count)
        pullbacks = [backend.sinkhorn_vjp(cost, eps=0.05, **options)[1] for cost in COSTS]
        return [pullback(transport_cost=1.0).cost for pullback in pullbacks]

    assert_identical(compute_gradients(3), compute_gradients(1))


def test_calls_from_several_threads():
    expected = compute_plans()
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(compute_plans, range(16)):
            assert_identical(actual, expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_the_pool_has_started():
    expected = compute_plans()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_identical(pool.apply_async(compute_plans).get(timeout=300), expected)


TORCH_SOLVE = """
import os, signal, threading, numpy, torch
torch.set_num_threads(3)
cost = torch.rand(600, 600).exp()  # starts torch's threads

def solve_and_count_threads():
    import sinkspec
    from sinkspec.backends.kernels.cpu.runtime import thread_pool
    thread_pool.get_thread_limit = lambda: 2
    plan = sinkspec.sinkhorn(cost, eps=0.05).plan.numpy()
    thread_count = threading.active_count()
    assert numpy.array_equal(plan, sinkspec.sinkhorn(cost.numpy(), eps=0.05).plan)
    return thread_count

for _ in range(2):  # before sinkspec is imported, and after it has used those threads
    if os.fork() == 0:
        signal.alarm(200)
        os._exit(solve_and_count_threads())
    print(os.waitstatus_to_exitcode(os.wait()[1]), solve_and_count_threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's OpenMP pool is used only on Linux")
def test_torch_openmp_pool_is_used_except_after_fork(run_python):
    assert run_python("-c", TORCH_SOLVE).split()[:3] == ["2", "1", "2"]


def test_threadpoolctl_sets_the_thread_limit():
    with threadpool_limits(1):
        assert thread_pool.get_thread_limit() == 1


def test_no_worker_starts_with_a_thread_limit_of_one(run_python):
    code = (
        "import numpy, sinkspec, threading;"
        "sinkspec.sinkhorn(numpy.ones((5000, 49, 4), 'f'), eps=1);"
        "print(threading.active_count())"
    )
    assert run_python("-c", code, OMP_NUM_THREADS="1").split() == ["1"]


def test_workers_hold_no_array_reference():
    plan = weakref.ref(sinkspec.sinkhorn(COSTS[0], eps=0.05).plan)
    assert plan() is None


def test_flush_mode_is_restored_after_a_solve():
    compute_plans()
    assert np.float32(1e-30) * np.float32(1e-10) > 0
