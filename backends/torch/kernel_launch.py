"""Runs the kernels on tensors: the CPU ones on PyTorch's OpenMP threads, the GPU ones in place."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sinkspec.backends.algorithms.ops import KernelTarget
from sinkspec.backends.algorithms.primitive import Array, Arrays
from sinkspec.backends.kernels.gpu import IS_INTERPRETED
from sinkspec.backends.kernels.gpu.runtime import GpuRuntime
from sinkspec.backends.threads import thread_state
from sinkspec.backends.torch import compat
from sinkspec.backends.torch.ops import DTYPES, TorchArrayOps
from sinkspec.spec.rules import Shape

# In the flags of /proc/self/stat. OpenMP's threads do not survive a fork, and it would deadlock.
_FORKED_WITHOUT_EXEC = 0x40


def _find_openmp_entry() -> int:
    """The address of `GOMP_parallel` in the runtime that PyTorch uses; 0 if it cannot be used."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        function = ctypes.CDLL(compat.get_extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return 0 if flags & _FORKED_WITHOUT_EXEC else ctypes.cast(function, ctypes.c_void_p).value or 0


def _disable_openmp_pool() -> None:
    global _openmp_entry
    _openmp_entry = 0


_openmp_entry = _find_openmp_entry()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_disable_openmp_pool)


def detach_outputs(outputs: Arrays) -> Arrays:
    """Autograd forbids in-place changes to a view that a custom function returns."""
    return [y if y is None else y.detach() for y in outputs]


class _CudaRuntime:
    """The `GpuRuntime` of the Triton kernels."""

    def allocate_array(self, like: Array, shape: Shape, dtype: str) -> Array:
        return like.new_empty(shape, dtype=DTYPES[dtype])

    def get_strides(self, x: Array) -> tuple[int, ...]:
        return x.stride()

    def select_device(self, x: Array) -> Any:
        return torch.cuda.device(x.device)

    def is_capturing(self, x: Array) -> bool:
        return x.is_cuda and torch.cuda.is_current_stream_capturing()


class TorchKernelOps(TorchArrayOps):
    gpu_runtime: GpuRuntime = _CudaRuntime()

    def get_kernel_target(self, x: Array) -> KernelTarget:
        return "gpu" if IS_INTERPRETED else "cpu" if x.is_cpu else "gpu" if x.is_cuda else None

    def get_numpy_view(self, x: Any) -> Any:
        if torch.compiler.is_compiling() or compat.is_transform_active():
            return None
        if not compat.is_plain_tensor(x) or x.dtype not in (torch.float32, torch.float64):
            return None
        if IS_INTERPRETED or not x.is_cpu or (x.requires_grad and torch.is_grad_enabled()):
            return None
        return x.numpy(force=True)

    def call_numpy_function(self, function: Callable[..., Arrays], *arguments: Any) -> Arrays:
        thread_state.gomp_parallel = _openmp_entry
        try:
            return list(map(torch.from_numpy, function(*arguments, np.empty)))
        finally:
            thread_state.gomp_parallel = 0

    def launch_kernel(self, kernel: Any, inputs: Arrays, options: Any) -> Arrays:
        if not kernel.is_cpu:
            return detach_outputs(
                kernel.launch(self, kernel.primitive.input_type(*inputs), options)
            )
        arrays = [x if x is None else x.numpy(force=True) for x in inputs]
        outputs = self.call_numpy_function(kernel.compute_outputs, arrays, options)
        return outputs if inputs[0].is_cpu else [y.to(inputs[0].device) for y in outputs]

    def evaluate_natively(self, primitive: Any, inputs: Arrays, options: Any) -> Arrays:
        return detach_outputs(primitive.run_native(self, inputs, options))
