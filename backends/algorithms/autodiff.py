"""Evaluates primitives and their derivatives. The defaults suit a framework with no autodiff."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sinkspec.backends.algorithms.array_ops import ArrayOps
from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive


class Autodiff(ArrayOps):
    def detach(self, x: Array) -> Array:
        return x

    def tracks(self, arrays: Arrays) -> bool:
        """Whether a derivative in any of `arrays` may be requested. Entries may be `None`."""
        return False

    def apply(self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine) -> Arrays:
        """`evaluate`, with `pull_back` registered in the framework's autodiff."""
        return self.evaluate(primitive, inputs, options, engine)

    def evaluate(
        self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine
    ) -> Arrays:
        """A primitive's outputs, without a derivative."""
        kernel = engine.find_kernel(primitive, inputs, options)
        if kernel is None:
            return self.evaluate_natively(primitive, inputs, options)
        return self.launch_kernel(kernel, inputs, options)

    def evaluate_natively(self, primitive: Primitive, inputs: Arrays, options: Any) -> Arrays:
        return primitive.run_native(self, inputs, options)

    def launch_kernel(self, kernel: Any, inputs: Arrays, options: Any) -> Arrays:
        """Runs a kernel on this framework's arrays; by default, by copying them to the CPU."""
        arrays = [x if x is None else self.get_concrete_value(x) for x in inputs]
        outputs: list[np.ndarray] = kernel.compute_outputs(arrays, options)
        return [self.asarray(y, y.dtype.name, self.get_device(inputs[0])) for y in outputs]

    def evaluate_for_backward(
        self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine
    ) -> tuple[Arrays, list[Arrays]]:
        """The outputs, and any gradients that the same pass computes, for `pull_back`."""
        if primitive.value_and_gradients and engine.is_zero_copy_cpu:
            value, *gradients = self.evaluate(
                primitive.value_and_gradients, inputs, options, engine
            )
            return [value], [gradients]
        return self.evaluate(primitive, inputs, options, engine), []

    def pull_back(
        self,
        primitive: Primitive,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        options: Any,
        engine: Engine,
        precomputed: list[Arrays] | None = None,
    ) -> Arrays:
        """The gradients of a primitive. They come from kernels unless they need a derivative."""
        if not engine.is_fused or self.tracks([*inputs, *cotangents]):
            engine = NO_KERNELS
        elif precomputed and float(cotangents[0]) == 1:
            return precomputed.pop()  # only once, since the caller may modify them
        return primitive.run_pullback(self, inputs, outputs, cotangents, options, engine)

    def solve_iteratively(
        self, matvec: Callable[[Array], Array], solver: Callable[[Array], Array], rhs: Array
    ) -> Array | None:
        """`solver(rhs)`, which inverts the symmetric `matvec` by a loop of unknown length.

        Returns `None` if such a loop cannot be traced or differentiated.
        """
        return None if self.is_compiling or self.tracks([rhs]) else solver(rhs)
