"""The JAX backend."""

from typing import TYPE_CHECKING

import jax

from sinkspec.backends.algorithms.operations import Operations, export_functions
from sinkspec.backends.jax.autodiff import JaxAutodiff
from sinkspec.backends.jax.control_flow import JaxControlFlow
from sinkspec.backends.jax.kernel_launch import JaxKernelOps
from sinkspec.backends.jax.ops import JaxArrayOps

if TYPE_CHECKING:  # the functions have the same types and documentation as these
    from sinkspec import *  # noqa: F403


class JaxOps(JaxAutodiff, JaxKernelOps, JaxControlFlow, JaxArrayOps):
    pass


OPS = JaxOps()
globals().update(export_functions(Operations(OPS), __name__))


def owns(array: object) -> bool:
    return isinstance(array, jax.Array)
