"""Makes primitives work with `GradientTape`, `ForwardAccumulator` and graph gradients."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive
from sinkspec.backends.tensorflow import compat

_VECTORIZED_GRADIENT_ERROR = (
    "tf.vectorized_map drops sinkspec's gradient. Pass the whole batch to sinkspec, use tf.map_fn, "
    "or take the gradient inside the mapped function"
)


class TensorFlowAutodiff(Ops):
    def detach(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def tracks(self, arrays: Arrays) -> bool:
        return not tf.executing_eagerly() or compat.is_recording()

    def apply(self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine) -> Arrays:
        if not self.tracks(inputs):
            return self.evaluate(primitive, inputs, options, engine)
        detached = [x if x is None else tf.stop_gradient(x) for x in inputs]
        outputs, precomputed = self.evaluate_for_backward(primitive, detached, options, engine)
        outputs = [tf.stop_gradient(y) for y in outputs]
        return self._attach_gradients(primitive, inputs, outputs, options, engine, precomputed)

    def _attach_gradients(
        self,
        primitive: Primitive,
        inputs: Arrays,
        outputs: Arrays,
        options: Any,
        engine: Engine,
        precomputed: list[Arrays] | None = None,
    ) -> Arrays:
        """The detached `outputs`, as functions of `inputs`.

        Each has its own gradient function, since TensorFlow would pass zeros for the unused ones.
        """
        tensors = [x for x in inputs if x is not None]

        def attach_output(index: int) -> Array:
            @tf.autograph.experimental.do_not_convert
            def compute_gradients(cotangent: Array) -> Arrays:
                cotangents: list[Array] = [None] * primitive.differentiable_count
                cotangents[index] = tf.convert_to_tensor(cotangent)
                primals, results = inputs, outputs
                if compat.is_saving_model():
                    results = _prevent_second_derivatives(outputs, tensors)
                elif self.tracks(inputs):
                    # Attached again, so that this gradient has one of its own. That may be built
                    # in a third graph, which can reach the second's tensors but not the first's.
                    primals, copies = _copy_tensors(inputs), _copy_tensors(outputs)
                    results = self._attach_gradients(primitive, primals, copies, options, engine)
                gradients = self.pull_back(
                    primitive, primals, results, cotangents, options, engine, precomputed
                )
                return [bar for x, bar in zip(inputs, gradients, strict=True) if x is not None]

            return _attach_gradient(outputs[index], tensors, compute_gradients)

        attached = map(attach_output, range(primitive.differentiable_count))
        return [*attached, *primitive.select_constant(outputs)]


def _copy_tensors(arrays: Arrays) -> Arrays:
    return [x if x is None else tf.identity(x) for x in arrays]


def _prevent_second_derivatives(outputs: Arrays, inputs: Arrays) -> Arrays:
    """The outputs, such that differentiating them in the inputs raises."""
    zero = tf.add_n([tf.reduce_sum(tf.reshape(x, [-1])[:0]) for x in inputs])
    reason = "a SavedModel keeps only sinkspec's first derivatives, in reverse mode"
    return [
        tf.raw_ops.PreventGradient(input=y + zero, message=reason) if y.dtype.is_floating else y
        for y in outputs
    ]


def _attach_gradient(value: Array, inputs: Arrays, gradient: Callable[[Array], Arrays]) -> Array:
    # `custom_gradient` serves graphs, but a ForwardAccumulator in one gets silent zeros from it.
    # So the operation is also recorded directly.
    with compat.stop_recording():
        if tf.executing_eagerly():
            value = tf.identity(value)
        else:
            # `tf.vectorized_map` drops a custom gradient, which would leave a silent zero.
            guarded = tf.raw_ops.PreventGradient(input=value, message=_VECTORIZED_GRADIENT_ERROR)
            value = tf.custom_gradient(lambda *_: (guarded, gradient))(*inputs)
    compat.record_operation(value, inputs, gradient)
    return value
