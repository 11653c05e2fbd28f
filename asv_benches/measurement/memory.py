"""Measures the peak memory of one call beyond its inputs. The call's result is included."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from sinkspec.asv_benches.measurement.task import BoundCall
from sinkspec.conformance.system_memory import read_proc_bytes

_SET_THP_DISABLE, _GET_THP_DISABLE = 41, 42
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def _release_heap_eagerly(libc: ctypes.CDLL) -> Iterator[None]:
    """Makes the resident size follow the allocated size, page by page."""
    huge_pages_disabled = libc.prctl(_GET_THP_DISABLE, 0, 0, 0, 0)
    libc.prctl(_SET_THP_DISABLE, 1, 0, 0, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 0)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    try:
        yield
    finally:
        # The thresholds cannot be read. glibc adapts them to these once large arrays are freed.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.prctl(_SET_THP_DISABLE, int(huge_pages_disabled > 0), 0, 0, 0)


def _measure_resident_bytes(call: BoundCall) -> int:
    """The increase of the peak resident size, after resetting the peak.

    Reuse of resident pages causes an underestimate. The first call reuses other threads' heaps,
    and a thread may free the previous call's arrays late. So this is the maximum of several calls.
    """
    libc, sizes, deadline = ctypes.CDLL(None), list[int](), time.perf_counter() + 0.2
    with _release_heap_eagerly(libc):
        while len(sizes) < 2 or (len(sizes) < 5 and time.perf_counter() < deadline):
            libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
            before, outputs = read_proc_bytes("VmRSS"), call()
            sizes.append(read_proc_bytes("VmHWM") - before)
            del outputs
    return max(sizes)


def _measure_torch_bytes(call: BoundCall) -> int:
    cuda = import_module("torch").cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    call()
    return cuda.max_memory_allocated() - before


def _measure_tensorflow_bytes(call: BoundCall, device: str = "GPU:0") -> int:
    config = import_module("tensorflow").config.experimental
    config.reset_memory_stats(device)
    before = config.get_memory_info(device)["current"]
    call()
    return config.get_memory_info(device)["peak"] - before


def _measure_host_pool_bytes(call: BoundCall, backend: str) -> int:
    """With oneDNN, TensorFlow takes tensors from a pool that stays resident between calls."""
    if backend == "tensorflow":
        with suppress(ValueError):  # there is no pool
            return _measure_tensorflow_bytes(call, "CPU:0")
    return 0


def _measure_cupy_bytes(call: BoundCall) -> int:
    pool = import_module("cupy").get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    call()
    return pool.total_bytes() - before


# JAX is absent: its peak cannot be reset, so it cannot be attributed to one call.
_DEVICE_METERS: dict[str, Callable[[BoundCall], int]] = {
    "torch": _measure_torch_bytes,
    "tensorflow": _measure_tensorflow_bytes,
    "numpy": _measure_cupy_bytes,
}


def measure_memory(call: BoundCall, backend: str, device: str = "cpu") -> int | None:
    """Returns the bytes of a call that has run before, or None where they cannot be measured.

    On the host this requires Linux and glibc, and is accurate to a few hundred kilobytes. A pool
    counts whole chunks, which may be up to twice the requested size.
    """
    gc.collect(0)
    if device != "cpu":
        return _DEVICE_METERS[backend](call) if backend in _DEVICE_METERS else None
    with suppress(OSError, AttributeError, TypeError):
        return _measure_host_pool_bytes(call, backend) + _measure_resident_bytes(call)
    return None
