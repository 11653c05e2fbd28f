"""What an algorithm knows of the engine that runs it: which primitives have a kernel."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive, Record
from sinkspec.spec.rules import Shape

# (shape, dtype) -> an uninitialized NumPy array
Allocator = Callable[[Shape, np.dtype[Any]], Array]


def allocate_aligned(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """An array that starts on a cache line, which TensorFlow can wrap without a copy."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


class Kernel:
    """Declares that compiled code implements a primitive.

    Args:
        primitive: What it implements.
        load: Imports and returns the launcher, since Numba and Triton are slow to import.
        features: The optional inputs and options that it implements. A call in which any other
            differs from its default runs natively, so adding one needs no change to a kernel.
    """

    is_cpu = False

    def __init__(
        self, primitive: Primitive, load: Callable[[], Any], features: Iterable[str] = ()
    ) -> None:
        self.primitive, self._load, features = primitive, load, set(features)
        self._unsupported_inputs = [
            name for name in primitive.input_type._field_defaults if name not in features
        ]
        self._unsupported_options = [
            (name, default)
            for name, default in primitive.options_type._field_defaults.items()
            if name not in features
        ]
        self.has_every_feature = not (self._unsupported_inputs or self._unsupported_options)

    @cached_property
    def launch(self) -> Any:
        return self._load()

    def supports_call(self, inputs: Arrays, options: Any) -> bool:
        for name, default in self._unsupported_options:
            if getattr(options, name) != default:
                return False
        for name in self._unsupported_inputs:
            if getattr(self.primitive.input_type(*inputs), name) is not None:
                return False
        return True


class GpuKernel(Kernel):
    """Its launcher is `(xp, inputs, options) -> outputs`, on the framework's device arrays."""


class CpuKernel(Kernel):
    """Its launcher is `(outputs, inputs, options) -> None`, on records of NumPy arrays.

    Args:
        requires_zero_copy: Whether the native code is preferable to copying the arrays.
        load_planner: Imports and returns `(shape, dtype, options) -> launcher`, which does in
            advance the work that depends only on the first input's shape.
    """

    is_cpu = True

    def __init__(
        self,
        primitive: Primitive,
        load: Callable[[], Any],
        features: Iterable[str] = (),
        *,
        requires_zero_copy: bool = False,
        load_planner: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(primitive, load, features)
        self.requires_zero_copy, self.load_planner = requires_zero_copy, load_planner

    @lru_cache(maxsize=256)  # noqa: B019 (kernels live as long as the process)
    def get_allocations(self, shapes: Any, dtype: np.dtype[Any], options: Any) -> Any:
        """The outputs' shapes, and their NumPy dtypes."""
        primitive = self.primitive
        specs = primitive.infer_output_specs(primitive.input_type(*shapes), dtype.name, options)
        return [spec.shape for spec in specs], [np.dtype(spec.dtype) for spec in specs]

    def fill_outputs(self, outputs: Arrays, inputs: Arrays, options: Any) -> None:
        outputs = tuple.__new__(self.primitive.output_type, outputs)
        self.launch(outputs, tuple.__new__(self.primitive.input_type, inputs), options)

    def compute_outputs(
        self, inputs: Arrays, options: Any, allocate: Allocator = np.empty
    ) -> Record:
        # `tuple.__new__` halves the cost of building a record, which matters for small inputs.
        shapes = tuple([x if x is None else x.shape for x in inputs])
        allocations = self.get_allocations(shapes, inputs[0].dtype, options)
        outputs = tuple.__new__(self.primitive.output_type, map(allocate, *allocations))
        if type(inputs) is not self.primitive.input_type:
            inputs = tuple.__new__(self.primitive.input_type, inputs)
        self.launch(outputs, inputs, options)
        return outputs


class Engine:
    """A set of kernels. A primitive that has none here runs in array operations.

    Args:
        is_fused: Whether users know it as `engine="fused"`.
        is_zero_copy_cpu: Whether its CPU kernels work on the arrays' own memory.
    """

    def __init__(
        self,
        name: str,
        kernels: Iterable[Kernel] = (),
        *,
        is_fused: bool = False,
        is_zero_copy_cpu: bool = False,
    ) -> None:
        self.name, self.is_fused, self.is_zero_copy_cpu = name, is_fused, is_zero_copy_cpu
        self._kernels = {kernel.primitive.kernel_key: kernel for kernel in kernels}

    def __repr__(self) -> str:
        return f"Engine({self.name!r})"

    def find_kernel(self, primitive: Primitive, inputs: Arrays, options: Any) -> Any:
        """The kernel that supports this call, or `None`."""
        kernel = self._kernels.get(primitive.kernel_key)
        if kernel is None or kernel.has_every_feature or kernel.supports_call(inputs, options):
            return kernel
        return None


# For code that a framework will differentiate, since a kernel is opaque to it.
NO_KERNELS = Engine("no kernels")
