"""The PyTorch backend. Its layers are in `sinkspec.backends.torch.layers`."""

from typing import TYPE_CHECKING

import torch

from sinkspec.backends.algorithms.operations import Operations, export_functions
from sinkspec.backends.torch.autodiff import OPS

if TYPE_CHECKING:  # the functions have the same types and documentation as these
    from sinkspec import *  # noqa: F403


globals().update(export_functions(Operations(OPS), __name__))


def owns(array: object) -> bool:
    return isinstance(array, torch.Tensor)
