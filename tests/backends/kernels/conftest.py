"""Fixtures for the tests of the kernels."""

import ctypes
import logging
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from sinkspec.backends.kernels.cpu.runtime import control_block, thread_pool

PAGE_BYTES = mmap.PAGESIZE
UNMAPPED_ADDRESS = 64


def copy_between_guard_pages(array, align_to_end):
    size = -(-array.nbytes // PAGE_BYTES) * PAGE_BYTES
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE_BYTES), np.uint8)
    for page in (memory, memory[-PAGE_BYTES:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), PAGE_BYTES, 0) == 0
    offset = PAGE_BYTES + (size - array.nbytes) * align_to_end
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


@pytest.fixture
def guard_pages(monkeypatch):
    """Makes an out-of-bounds access a crash, since kernels take pointers and check no bounds.

    Each kernel first runs on copies between protected pages, and its worker threads then run with
    invalid addresses, as if they started after the arrays were freed.
    """
    run_kernel, replace_arrays = thread_pool.run_kernel, thread_pool._replace_arrays

    def run_on_copies(kernel, thread_count, arguments, align_to_end):
        control = np.zeros(control_block.CONTROL_SLOT_COUNT, np.int64)
        copies = replace_arrays(arguments, lambda x: copy_between_guard_pages(x, align_to_end))
        kernel(0, control, *copies)
        for worker in range(1, thread_count):
            kernel(worker, control, *replace_arrays(arguments, lambda _: UNMAPPED_ADDRESS))

    def run_guarded_kernel(kernel, thread_count, *arguments):
        for align_to_end in (False, True):
            run_on_copies(kernel, thread_count, arguments, align_to_end)
        run_kernel(kernel, thread_count, *arguments)

    if sys.platform == "linux":
        monkeypatch.setattr(thread_pool, "run_kernel", run_guarded_kernel)


@pytest.fixture
def fallback_messages():
    """Fails a test in which a kernel uses the fallback, unless the test clears this list.

    Otherwise a kernel that rejected every problem would pass, with the native engine's results.
    """
    messages, logger, handler = [], logging.getLogger("sinkspec"), logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)
    assert not messages


@pytest.fixture(scope="session")
def assert_engines_agree():
    def compare_engines(vjp, *arrays, get_outputs=lambda result, pullback: pullback(), **options):
        fused, native = (
            get_outputs(*vjp(*arrays, engine=engine, **options)) for engine in ("fused", "native")
        )
        for actual, expected in zip(fused, native, strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, atol=1e-10)

    return compare_engines


@pytest.fixture(scope="session")
def run_python():
    """Runs an interpreter with command-line `arguments`, and returns its standard output."""

    def run_process(*arguments, directory=None, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(
            command, env=os.environ | environment, cwd=directory, text=True
        )

    return run_process
