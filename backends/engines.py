"""Selects the engine of a call, from the user's `engine` argument and the arrays' location."""

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.jit import IS_JIT_ENABLED
from sinkspec.backends.kernels import cpu, gpu
from sinkspec.spec import rules

# `eps=0` has no native or GPU solver, so every engine has its CPU kernel.
_REQUIRED_KERNELS = [cpu.LINEAR_PROGRAM_KERNEL]

NATIVE = Engine("native", _REQUIRED_KERNELS)
NUMBA = Engine("numba", cpu.KERNELS, is_fused=True, is_zero_copy_cpu=True)
# For arrays that reach the CPU kernels only through a copy or a callback from a graph.
NUMBA_WITH_COPIES = Engine(
    "numba with copies",
    [kernel for kernel in cpu.KERNELS if not kernel.requires_zero_copy],
    is_fused=True,
)
TRITON = Engine("triton", [*gpu.KERNELS, *_REQUIRED_KERNELS], is_fused=True)


def select_engine(xp: Ops, requested: str, like: Array) -> Engine:
    """The engine for `engine=requested`, and arrays in the same memory as `like`."""
    if requested == "auto":
        # Not Triton on CUDA: its kernels have been verified on too few GPU models.
        return NUMBA if IS_JIT_ENABLED and xp.get_kernel_target(like) == "cpu" else NATIVE
    rules.check_choice("engine", requested, rules.ENGINES)
    if requested == "native":
        return NATIVE
    target = xp.get_kernel_target(like)
    return NUMBA if target == "cpu" else TRITON if target == "gpu" else NUMBA_WITH_COPIES
