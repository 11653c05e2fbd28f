"""The TensorFlow backend. Its Keras classes are in `sinkspec.backends.tensorflow.layers`."""

from typing import TYPE_CHECKING

from sinkspec.backends.algorithms.operations import Operations, export_functions
from sinkspec.backends.tensorflow.autodiff import TensorFlowAutodiff
from sinkspec.backends.tensorflow.control_flow import TensorFlowControlFlow
from sinkspec.backends.tensorflow.kernel_launch import TensorFlowKernelOps
from sinkspec.backends.tensorflow.ops import TensorFlowArrayOps, is_tensor_like

if TYPE_CHECKING:  # the functions have the same types and documentation as these
    from sinkspec import *  # noqa: F403


class TensorFlowOps(
    TensorFlowAutodiff, TensorFlowKernelOps, TensorFlowControlFlow, TensorFlowArrayOps
):
    pass


OPS = TensorFlowOps()
globals().update(export_functions(Operations(OPS), __name__))


def owns(array: object) -> bool:
    return is_tensor_like(array)
