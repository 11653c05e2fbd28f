"""Loops over a batch, and how a whole operation is run. The defaults suit an eager framework."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from sinkspec.backends.algorithms.array_ops import ArrayOps
from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.primitive import Array, Arrays, OutputSpec, Record, map_arrays
from sinkspec.spec.signatures import Signature

State = TypeVar("State", bound=tuple[Any, ...])
Step = Callable[[Any, Any], Any]
Condition = Callable[[Any], Array]


@dataclass(frozen=True, eq=False)
class Algorithm:
    """The implementation of a public operation, after validation."""

    signature: Signature
    function: Callable[[Any, Record, Any, Engine], Any]
    """(xp, inputs, options, engine) -> the result. `inputs` has the signature's arrays."""
    dynamic_option: str | None = None
    """An option that the input of the same name can replace, unless its value is 0."""
    is_one_native_loop: Callable[[Record, Any, Engine], bool] | None = None
    """Whether a call is only one native primitive with a `dynamic_option`, compiled separately."""


class ControlFlow(ArrayOps):
    def run_algorithm(
        self, algorithm: Algorithm, inputs: Record, options: Any, engine: Engine
    ) -> Any:
        """Runs a whole operation. A framework with a compiler may stage it."""
        return self.call_eagerly(algorithm.function, inputs, options, engine)

    @np.errstate(all="ignore")  # NaN and infinity are expected values in the algorithms
    def call_eagerly(self, function: Callable[..., Any], inputs: Record, *arguments: Any) -> Any:
        """`function(self, inputs, *arguments)`, in the context that array operations need."""
        return function(self, inputs, *arguments)

    def iterate_while(
        self, is_active: Condition, step: Step, state: State, data: Record, batch_axis: int = 0
    ) -> State:
        """Applies `step(state, data)` to each problem for as long as `is_active(state)` holds.

        `state` and `data` are records of arrays of rank 3. Once many problems have finished, the
        batch is compacted, so that the slowest problem does not determine the cost of all.
        """
        while True:
            mask = is_active(state)
            active_count, batch_size = int(self.lib.count_nonzero(mask)), mask.shape[batch_axis]
            # Whole SIMD vectors, since libraries round the elements of a partial one differently.
            padding = -active_count % 64 if batch_axis else 0
            if active_count == 0:
                return state
            if active_count == batch_size:
                state = step(state, data)
            elif active_count + padding > 0.6 * batch_size:
                state = self.select_state(mask, step(state, data), state)
            else:
                break
        indices = self.find_nonzero(self.reshape(mask, (-1,)))
        if batch_axis:
            indices = self.concat([indices, self.broadcast_to(indices[:1], (padding,))], 0)

        def gather_active(record: Record) -> Record:
            return map_arrays(lambda x: self.take(x, indices, batch_axis), record)

        compacted = gather_active(state)
        compacted = self.iterate_while(is_active, step, compacted, gather_active(data), batch_axis)
        return map_arrays(
            lambda x, y: self.scatter_selected(x, mask, indices, y, batch_axis), state, compacted
        )

    def select_state(self, mask: Array, new: State, old: State) -> State:
        return map_arrays(lambda x, y: self.where(mask, x, y), new, old)

    def repeat_step(self, step: Callable[[Array], Array], count: int, state: Array) -> Array:
        """A differentiable loop of fixed length."""
        for _ in range(count):
            state = step(state)
        return state

    def get_chunk_element_count(self, x: Array) -> int | None:
        """The chunk size that amortises the overhead of a solve; `None` for no chunks."""
        return None if self.is_on_accelerator(x) else 1_500_000

    def map_chunks(
        self,
        function: Callable[[Record], Arrays],
        inputs: Record,
        output_specs: Sequence[OutputSpec],
        chunk_size: int,
    ) -> Arrays:
        """`function(inputs)`, computed for `chunk_size` items of axis 0 at a time."""
        device, batch_size = self.get_device(inputs[0]), inputs[0].shape[0]
        outputs = [self.empty(spec.shape, spec.dtype, device) for spec in output_specs]
        for start in range(0, batch_size, chunk_size):
            index = slice(start, min(start + chunk_size, batch_size)), ...
            results = function(map_arrays(lambda x: x[index], inputs))  # noqa: B023 (called at once)
            for output, result in zip(outputs, results, strict=True):
                output[index] = result
        return outputs
