"""How many threads the process allows, and whose they are. This module does not import Numba."""

import os
import sys
import threading
from functools import cache
from typing import Any


class _ThreadState(threading.local):
    gomp_parallel = 0
    """The address of `GOMP_parallel`, while kernels are to run on that OpenMP runtime's pool."""


thread_state = _ThreadState()


@cache
def _get_blas_controllers() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _read_environment_limits() -> list[int]:
    values = [os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")]
    return [int(value) for value in values if value.isdigit()]


def get_thread_limit() -> int:
    """The lowest limit set on this process's cores, BLAS, OpenMP, Numba, PyTorch or TensorFlow."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()]
    limits += [controller.get_num_threads() for controller in _get_blas_controllers()]
    limits += _read_environment_limits()
    if torch := sys.modules.get("torch"):
        limits.append(torch.get_num_threads())
    if tensorflow := sys.modules.get("tensorflow"):
        limits.append(tensorflow.config.threading.get_intra_op_parallelism_threads())
    return min(filter(None, limits), default=1)
