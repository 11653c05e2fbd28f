"""TensorFlow's loops, and the graphs that run them from eager code."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import tensorflow as tf

from sinkspec.backends.algorithms.array_ops import is_long_sum
from sinkspec.backends.algorithms.control_flow import Condition, State, Step
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import (
    Array,
    Arrays,
    OutputSpec,
    Primitive,
    Record,
    map_arrays,
)


class TensorFlowControlFlow(Ops):
    def call_eagerly(self, function: Callable[..., Any], inputs: Record, *arguments: Any) -> Any:
        return function(self, inputs, *arguments)

    def evaluate_natively(self, primitive: Primitive, inputs: Arrays, options: Any) -> Arrays:
        """Runs loops as a graph, which is traced again only for a new short or very long side."""
        name, like = primitive.dynamic_option, inputs[0]
        if name is None or not tf.executing_eagerly():
            return primitive.run_native(self, inputs, options)
        sides = like.shape[-2:]
        core_shape = [size if size == min(sides) or is_long_sum(size) else None for size in sides]
        specs = [x if x is None else tf.TensorSpec([None] * x.ndim, x.dtype) for x in inputs]
        specs[0] = tf.TensorSpec([None] * (like.ndim - 2) + core_shape, like.dtype)
        static_options, uses_tf32 = options._replace(**{name: None}), self.rounds_products(like)
        graph = _trace_primitive(self, primitive, tuple(specs), static_options, uses_tf32)
        return graph(tf.constant(getattr(options, name) or 0.0, like.dtype), *inputs)

    def iterate_while(
        self, is_active: Condition, step: Step, state: State, data: Record, batch_axis: int = 0
    ) -> State:
        def run_body(old: State) -> list[State]:
            new = self.select_state(is_active(old), step(old, data), old)
            return [map_arrays(lambda x, y: tf.ensure_shape(x, y.shape), new, old)]

        return tf.while_loop(lambda state: tf.reduce_any(is_active(state)), run_body, [state])[0]

    def get_chunk_element_count(self, x: Array) -> int | None:
        return None if self.is_on_accelerator(x) else 300_000

    def map_chunks(
        self,
        function: Callable[[Record], Arrays],
        inputs: Record,
        output_specs: Sequence[OutputSpec],
        chunk_size: int,
    ) -> Arrays:
        batch_size = inputs[0].shape[0]

        def compute_chunk(start: Array) -> Arrays:
            # XLA needs chunks of equal size, so the last one repeats its last item.
            indices = tf.minimum(start + tf.range(chunk_size), batch_size - 1)
            return list(function(map_arrays(lambda x: tf.gather(x, indices), inputs)))

        dtypes = [tf.as_dtype(spec.dtype) for spec in output_specs]
        starts = tf.range(0, batch_size, chunk_size)
        outputs = tf.map_fn(
            compute_chunk, starts, fn_output_signature=dtypes, parallel_iterations=1
        )
        return [
            tf.reshape(y, (-1, *spec.shape[1:]))[:batch_size]
            for y, spec in zip(outputs, output_specs, strict=True)
        ]


@lru_cache(maxsize=256)
def _trace_primitive(xp: Ops, primitive: Any, specs: Any, options: Any, uses_tf32: bool) -> Any:
    """`uses_tf32` changes the graph, so it is part of the cache key."""

    def run_native(value: Array, *inputs: Array) -> Arrays:
        dynamic_options = options._replace(**{primitive.dynamic_option: value})
        return list(primitive.run_native(xp, inputs, dynamic_options))

    value_spec = tf.TensorSpec((), specs[0].dtype)
    return tf.function(run_native, autograph=False).get_concrete_function(value_spec, *specs)
