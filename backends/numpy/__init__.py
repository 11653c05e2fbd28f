"""The NumPy backend. It has no autodiff, so each operation has a `_vjp` function too."""

from typing import TYPE_CHECKING

from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.operations import export_functions
from sinkspec.backends.numpy.cupy import NumpyOperations
from sinkspec.backends.numpy.vjp import *  # noqa: F403

if TYPE_CHECKING:  # the functions have the same types and documentation as these
    from sinkspec import *  # noqa: F403

OPS = NUMPY_OPS
globals().update(export_functions(NumpyOperations(OPS), __name__))


def owns(array: object) -> bool:
    """Always false, since NumPy arrays may accompany those of any framework."""
    return False
