"""Computations that a framework's autodiff and compiler treat as one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sinkspec.spec.rules import Shape

Array = Any
Arrays = Sequence[Array]
# A named tuple whose fields are arrays, `None`, or other such records.
Record = Any


class OutputSpec(NamedTuple):
    shape: Shape
    dtype: str


# (a record of input shapes, dtype, options) -> the spec of each output
InferOutputSpecs = Callable[[Record, str, Any], Sequence[OutputSpec]]

# By name, because an exported program can only refer to a primitive by a string. So a name, and the
# order of the fields of its records, is a stored format: new fields go last, with a default.
PRIMITIVES: dict[str, "Primitive"] = {}


class NoOptions(NamedTuple):
    pass


NO_OPTIONS = NoOptions()


def infer_like_inputs(*names: str) -> InferOutputSpecs:
    """For outputs that have the shapes of these inputs."""
    return lambda shapes, dtype, options: [OutputSpec(getattr(shapes, k), dtype) for k in names]


def map_arrays(function: Callable[..., Array], *records: Record) -> Record:
    """Applies `function` to the corresponding arrays of records of one type. `None` stays."""
    mapped = []
    for fields in zip(*records, strict=True):
        if isinstance(fields[0], tuple):
            mapped.append(map_arrays(function, *fields))
        else:
            mapped.append(None if fields[0] is None else function(*fields))
    return type(records[0])(*mapped)


@dataclass(eq=False)
class Primitive:
    """A function between records of arrays that share their batch axes, with its own derivative.

    Algorithms pass and receive records. A framework's `Ops` may flatten them to plain sequences,
    so every method here that an `Ops` calls rebuilds them.
    """

    name: str
    input_type: Any
    output_type: Any
    options_type: Any
    """A named tuple of numbers."""
    infer_output_specs: InferOutputSpecs
    native: Callable[..., Record] | None = None
    """(xp, inputs, options) -> outputs, in array operations."""
    pullback: Any = None
    """(xp, inputs, outputs, cotangents, options, engine) -> an `input_type` of gradients.

    `cotangents` is an `output_type`, with `None` for each unused output. If `engine` has no
    kernels, the pullback is itself differentiable, so frameworks get forward mode by transposing
    it and higher orders by differentiating it.
    """
    differentiable_count: int = 0
    """How many of the first outputs have a derivative."""
    saved_outputs: tuple[str, ...] = ()
    """The outputs that `pullback` reads. Callers may modify the others in place."""
    variant_of: "Primitive | None" = None
    """A primitive with the same outputs, whose kernels this one uses."""
    value_and_gradients: "Primitive | None" = None
    """For a scalar output: computes it and its gradients in one pass."""
    dynamic_option: str | None = None
    """An option that `native` also accepts as a traced scalar, and that the input of the same name
    replaces if it is given. Frameworks that compile `native` do so once for all its values."""
    specialize_options: Callable[[Any, Record], Any] | None = None
    """(options, tangents) -> options under which `pullback` skips the inputs with no tangent."""
    differentiable_native: Callable[..., Record] | None = None
    """`native` in differentiable operations, for a primitive whose pullback unrolls a loop."""
    has_gradient_kernel: Callable[..., bool] | None = None
    """(inputs, cotangents, options, engine) -> whether `pullback` avoids unrolling that loop."""
    kernel_key: str = field(init=False)

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self
        self.kernel_key = self.variant_of.kernel_key if self.variant_of else self.name
        self._is_saved = [name in self.saved_outputs for name in self.output_type._fields]

    def apply(self, xp: Any, inputs: Record, options: Any, engine: Any) -> Record:
        """The outputs, with the pullback registered in the framework's autodiff."""
        outputs = xp.apply(self, inputs, options, engine)
        return outputs if type(outputs) is self.output_type else self.output_type(*outputs)

    def evaluate(self, xp: Any, inputs: Record, options: Any, engine: Any) -> Record:
        """The outputs, without a derivative."""
        outputs = xp.evaluate(self, inputs, options, engine)
        return outputs if type(outputs) is self.output_type else self.output_type(*outputs)

    def run_native(self, xp: Any, inputs: Arrays, options: Any) -> Record:
        assert self.native is not None
        return self.native(xp, self.input_type(*inputs), options)

    def run_pullback(
        self,
        xp: Any,
        inputs: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        options: Any,
        engine: Any,
    ) -> Record:
        if type(inputs) is not self.input_type:
            inputs = self.input_type(*inputs)
        if type(outputs) is not self.output_type:
            outputs = self.output_type(*outputs)
        return self.pullback(
            xp, inputs, outputs, self.build_cotangents(cotangents), options, engine
        )

    def build_cotangents(self, cotangents: Arrays) -> Record:
        """An `output_type` from the cotangents of the first outputs."""
        return self.output_type(*cotangents, *[None] * (len(self._is_saved) - len(cotangents)))

    def select_differentiable(self, outputs: Arrays) -> Arrays:
        return outputs[: self.differentiable_count]

    def select_constant(self, outputs: Arrays) -> Arrays:
        return outputs[self.differentiable_count :]

    def select_saved(self, outputs: Arrays) -> Arrays:
        """The outputs, with `None` for those that `pullback` does not read."""
        return [
            y if is_saved else None for y, is_saved in zip(outputs, self._is_saved, strict=True)
        ]

    def get_output_specs(self, inputs: Arrays, dtype: str, options: Any) -> Sequence[OutputSpec]:
        shapes = self.input_type(*[x if x is None else tuple(x.shape) for x in inputs])
        return self.infer_output_specs(shapes, dtype, options)
