"""Runs the CPU kernels from JAX, by a callback into Python."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sinkspec.backends.algorithms.ops import KernelTarget, Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays
from sinkspec.backends.jax import compat
from sinkspec.backends.jax.ops import has_single_cpu_device


def _view_as_numpy(buffers: Arrays) -> Arrays:
    return [x if x is None else np.asarray(x) for x in buffers]


class JaxKernelOps(Ops):
    def get_kernel_target(self, x: Array) -> KernelTarget:
        # A callback would gather a sharded array onto one device, and `jax.export` rejects one.
        if isinstance(x, jax.core.Tracer):
            return "cpu" if has_single_cpu_device() and None not in self.get_shape(x) else None
        return "cpu" if [device.platform for device in x.devices()] == ["cpu"] else None

    def launch_kernel(self, kernel: Any, inputs: Arrays, options: Any) -> Arrays:
        specs = kernel.primitive.get_output_specs(inputs, self.get_dtype(inputs[0]), options)
        output_types = [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs]
        if 0 in inputs[0].shape[:-1] or all(output.size == 0 for output in output_types):
            return [jnp.zeros_like(output) for output in output_types]

        def fill_buffers(context: Any, outputs: Arrays, *inputs: Array) -> None:
            kernel.fill_outputs(_view_as_numpy(outputs), _view_as_numpy(inputs), options)

        def compute_on_copies(*inputs: Array) -> Arrays:
            return list(kernel.compute_outputs(_view_as_numpy(inputs), options))

        if jax.default_backend() == "cpu":
            return compat.call_with_buffers(fill_buffers, output_types, *inputs)
        return jax.pure_callback(
            compute_on_copies, output_types, *inputs, vmap_method="broadcast_all"
        )
