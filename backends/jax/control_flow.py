"""JAX's loops, and the staging of whole operations with `jit`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sinkspec.backends.algorithms.control_flow import Algorithm, Condition, State, Step
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, OutputSpec, Record
from sinkspec.backends.jax import compat
from sinkspec.backends.jax.ops import has_single_cpu_device
from sinkspec.backends.jax.sharding import find_explicit_mesh, run_sharded


class JaxControlFlow(Ops):
    def run_algorithm(
        self, algorithm: Algorithm, inputs: Record, options: Any, engine: Engine
    ) -> Any:
        if (
            algorithm.is_one_native_loop
            and algorithm.is_one_native_loop(inputs, options, engine)
            and jax.device_count() == 1
            and find_explicit_mesh(inputs) is None
        ):
            # The loop takes seconds to compile. Unstaged, values and derivatives share its program.
            return algorithm.function(self, inputs, options, engine)
        name = algorithm.dynamic_option
        if name and getattr(options, name) and compat.get_concrete_value(inputs[0]) is not None:
            # As an argument, so that an eager schedule of values does not compile at every step.
            inputs = inputs._replace(**{name: np.array(getattr(options, name), inputs[0].dtype)})
            options = options._replace(**{name: None})
        input_type: Any = type(inputs)
        return _stage_algorithm(self, algorithm, input_type, options, engine)(*inputs)

    def iterate_while(
        self, is_active: Condition, step: Step, state: State, data: Record, batch_axis: int = 0
    ) -> State:
        return lax.while_loop(
            lambda state: is_active(state).any(),
            lambda state: self.select_state(is_active(state), step(state, data), state),
            state,
        )

    def repeat_step(self, step: Callable[[Array], Array], count: int, state: Array) -> Array:
        return lax.fori_loop(0, count, lambda _, state: step(state), state)

    def get_chunk_element_count(self, x: Array) -> int | None:
        return 12_000 if has_single_cpu_device() else None  # a compiled chunk has no overhead

    def map_chunks(
        self,
        function: Callable[[Record], Arrays],
        inputs: Record,
        output_specs: Sequence[OutputSpec],
        chunk_size: int,
    ) -> Arrays:
        def compute_chunk(index: Array, outputs: Arrays) -> Arrays:
            # A slice is clamped to the array, so the last chunk overlaps the one before it.
            start = index * chunk_size
            chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, chunk_size), inputs)
            return [
                lax.dynamic_update_slice_in_dim(output, result, start, 0)
                for output, result in zip(outputs, function(chunk), strict=True)
            ]

        outputs = [jnp.empty(spec.shape, spec.dtype) for spec in output_specs]
        return lax.fori_loop(0, -(-len(inputs[0]) // chunk_size), compute_chunk, outputs)


@lru_cache(maxsize=256)
def _stage_algorithm(
    xp: Ops, algorithm: Algorithm, input_type: type, options: Any, engine: Engine
) -> Any:
    def run_unsharded(*arrays: Array) -> Any:
        return algorithm.function(xp, input_type(*arrays), options, engine)

    def run_staged(*arrays: Array) -> Any:
        return run_sharded(run_unsharded, algorithm.signature, arrays, options._asdict())

    run_staged.__name__ = algorithm.signature.name
    return jax.jit(run_staged)
