"""Runs the CPU kernels from eager TensorFlow, and by a callback from its graphs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sinkspec.backends.algorithms.engine import allocate_aligned
from sinkspec.backends.algorithms.ops import KernelTarget, Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays
from sinkspec.backends.tensorflow import compat

# Smaller outputs are copied, which is faster than sharing their memory.
_MIN_SHARED_BYTES = 1 << 16


def _view_as_numpy(x: Array | None) -> Any:
    return x if x is None else np.asarray(memoryview(x)) if "CPU:" in x.device else x.numpy()


def _wrap_as_tensor(x: np.ndarray) -> Array:
    if x.nbytes < _MIN_SHARED_BYTES or x.dtype == bool:
        return compat.copy_to_eager_tensor(x)
    return tf.experimental.dlpack.from_dlpack(x.__dlpack__())


class TensorFlowKernelOps(Ops):
    def get_kernel_target(self, x: Array) -> KernelTarget:
        return "cpu" if tf.executing_eagerly() and "CPU:" in x.device else None

    def get_numpy_view(self, x: Any) -> Any:
        if not isinstance(x, tf.Tensor) or self.tracks([x]) or not self.get_kernel_target(x):
            return None
        return _view_as_numpy(x) if x.dtype in (tf.float32, tf.float64) else None

    def call_numpy_function(self, function: Callable[..., Arrays], *arguments: Any) -> Arrays:
        return list(map(_wrap_as_tensor, function(*arguments, allocate_aligned)))

    def launch_kernel(self, kernel: Any, inputs: Arrays, options: Any) -> Arrays:
        if tf.executing_eagerly():
            arrays = list(map(_view_as_numpy, inputs))
            return self.call_numpy_function(kernel.compute_outputs, arrays, options)
        if compat.is_compiling_with_xla():
            raise NotImplementedError(
                "XLA cannot call the host, as engine='fused' and eps=0 do; "
                "remove jit_compile=True, or pass engine='native' and a positive eps"
            )
        primitive = kernel.primitive
        if primitive.native is not None and compat.is_saving_model():  # it cannot store a callback
            return primitive.run_native(self, inputs, options)
        is_given = [x is not None for x in inputs]  # the callback outlives the graph's tensors

        def run_callback(*given_arrays: Array) -> Arrays:
            remaining = iter(given_arrays)
            arrays = [next(remaining) if is_present else None for is_present in is_given]
            return list(kernel.compute_outputs(arrays, options, allocate_aligned))

        specs = primitive.get_output_specs(inputs, self.get_dtype(inputs[0]), options)
        tensors, dtypes = [x for x in inputs if x is not None], [spec.dtype for spec in specs]
        outputs = tf.numpy_function(run_callback, tensors, dtypes, stateful=False)
        return [tf.ensure_shape(y, spec.shape) for y, spec in zip(outputs, specs, strict=True)]
