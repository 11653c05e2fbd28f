"""Each operation's interface, as data: its array parameters, options and outputs.

Shape validation, broadcasting, output shapes, sharding, the backends' exports and the suite's
shrinking and `--shape` all follow from `SIGNATURES`. As in a NumPy generalized ufunc, an array
has named core dimensions, which come last, and any axes before them are batch axes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from sinkspec.spec import rules
from sinkspec.spec.rules import Shape


class ArraySpec(NamedTuple):
    """An array parameter or an output."""

    name: str
    core_dimensions: tuple[str, ...] = ()
    dtype_kind: Literal["float", "int32", "bool"] = "float"
    """"float" is the working dtype of the call."""
    role: Literal["data", "weights", "parameter", "initial_value", "diagnostic"] = "data"
    """Only "data" is required. An "initial_value" or a "diagnostic" has no derivative."""
    first_batch_axis: bool = False
    """Whether a lone batch axis is the first of two `batch_dimensions`, rather than the last."""

    @property
    def is_differentiable(self) -> bool:
        return self.role not in ("initial_value", "diagnostic")

    @property
    def determines_dtype(self) -> bool:
        """Whether it takes part in choosing the working dtype, or is only cast to it."""
        return self.role in ("data", "weights")

    @property
    def display_name(self) -> str:
        return self.name.replace("_", " ")


class Batching(Enum):
    """How the batch axes of an operation's arrays combine."""

    BROADCAST = auto()
    EQUAL = auto()
    PAIRED = auto()  # element by element in C order, under `rules.check_pairs`


class Sizes(NamedTuple):
    """What the shapes of one call's arrays determine."""

    batch_shape: Shape
    dimensions: dict[str, Any]

    def get_shape(self, spec: ArraySpec) -> Shape:
        return (*self.batch_shape, *[self.dimensions[name] for name in spec.core_dimensions])


@dataclass(frozen=True, eq=False)
class Signature:
    name: str
    arrays: tuple[ArraySpec, ...]
    options: Mapping[str, Any]
    """The keyword arguments that are not arrays, with their defaults. `eps` can be either."""
    outputs: tuple[ArraySpec, ...]
    batching: Batching = Batching.BROADCAST
    nonempty_dimensions: tuple[str, ...] = ()
    batch_dimensions: tuple[str, ...] = ()
    """Core dimensions that form the batch. The arrays that have one take no other batch axes."""

    @property
    def required_names(self) -> tuple[str, ...]:
        """The arrays that every call passes, in positional order."""
        return tuple(spec.name for spec in self.arrays if spec.role == "data")

    @property
    def differentiable_outputs(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.outputs if spec.is_differentiable)

    @property
    def is_transport(self) -> bool:
        """Whether the operation returns a `SinkhornResult`, rather than one array."""
        return self.outputs[0].name == "plan"

    def get_array(self, name: str) -> ArraySpec:
        return next(spec for spec in self.arrays if spec.name == name)

    def is_reduced(self, options: Mapping[str, Any]) -> bool:
        """Whether these options reduce the output over the batch, to a scalar."""
        return "reduction" in self.options and options.get("reduction") != "none"

    def get_aligned_shape(self, spec: ArraySpec, shape: Shape) -> Shape:
        """`shape`, with the axis of size 1 that `spec.first_batch_axis` implies."""
        if spec.first_batch_axis and len(shape) == len(spec.core_dimensions) + 1:
            return (shape[0], 1, *shape[1:])
        return shape

    def resolve_sizes(self, shapes: Mapping[str, Shape]) -> Sizes:
        """Validates the shapes of the arrays that a call gives, and returns their common sizes.

        Raises:
            ValueError: A shape is wrong. The message names the parameter.
        """
        if self.batching is Batching.PAIRED:
            first, second = [shapes[spec.name] for spec in self.arrays]
            rules.check_pairs(first, second)
            return Sizes(first, {})
        specs = [spec for spec in self.arrays if spec.name in shapes]
        dimensions: dict[str, Any] = {}
        for spec in specs:
            self._check_shape(spec, shapes, dimensions)
        batch_shape = tuple([dimensions[name] for name in self.batch_dimensions])
        for spec in specs:
            if not self._has_fixed_rank(spec):
                shape = self.get_aligned_shape(spec, shapes[spec.name])
                own_batch = shape[: len(shape) - len(spec.core_dimensions)]
                batch_shape = rules.broadcast_batch(batch_shape, spec.display_name, own_batch)
        return Sizes(batch_shape, dimensions)

    def infer_output_shapes(
        self, shapes: Mapping[str, Shape], options: Mapping[str, Any]
    ) -> dict[str, Shape]:
        sizes, is_reduced = self.resolve_sizes(shapes), self.is_reduced(options)
        return {spec.name: () if is_reduced else sizes.get_shape(spec) for spec in self.outputs}

    def _has_fixed_rank(self, spec: ArraySpec) -> bool:
        return any(name in self.batch_dimensions for name in spec.core_dimensions)

    def _format_shape(self, spec: ArraySpec, known_sizes: Mapping[str, Any]) -> str:
        sizes = [str(known_sizes.get(name, name)) for name in spec.core_dimensions]
        return f"({', '.join(sizes if self._has_fixed_rank(spec) else ['...', *sizes])})"

    def _check_shape(
        self, spec: ArraySpec, shapes: Mapping[str, Shape], dimensions: dict[str, Any]
    ) -> None:
        """Checks one array against those before it, and adds its sizes to `dimensions`."""
        shape, names, first = shapes[spec.name], spec.core_dimensions, self.arrays[0]
        if self.batching is Batching.EQUAL and spec is not first:
            if not rules.are_shapes_equal(shape, shapes[first.name]):
                raise ValueError(
                    f"{spec.name} must have the shape of {first.name}, {shapes[first.name]}, "
                    f"got {shape}"
                )
            return
        batch_rank = len(shape) - len(names)
        sizes = dict(zip(names, shape[max(batch_rank, 0) :], strict=False))
        nonempty = [name for name in names if name in self.nonempty_dimensions]
        is_valid = batch_rank == 0 or (batch_rank > 0 and not self._has_fixed_rank(spec))
        if spec.role == "data" and not (is_valid and all(sizes[name] != 0 for name in nonempty)):
            condition = f" with {', '.join(nonempty)} ≥ 1" if nonempty else ""
            expected = self._format_shape(spec, {}) + condition
            raise ValueError(f"{spec.name} must have shape {expected}, got {shape}")
        if not is_valid or any(
            rules.are_sizes_different(sizes[k], dimensions.get(k)) for k in sizes
        ):
            if spec.role == "data":  # two point sets share only their last dimension
                raise ValueError(
                    f"{first.name} and {spec.name} must have the same last dimension, "
                    f"got shapes {shapes[first.name]} and {shape}"
                )
            expected = self._format_shape(spec, dimensions)
            raise ValueError(
                f"{spec.display_name} must have shape {expected} to match the cost, got {shape}"
            )
        for name, size in sizes.items():
            if dimensions.get(name) is None:
                dimensions[name] = size


TRANSPORT_OUTPUTS = (
    ArraySpec("plan", ("M", "N")),
    ArraySpec("transport_cost"),
    ArraySpec("objective"),
    ArraySpec("f", ("M",)),
    ArraySpec("g", ("N",)),
    ArraySpec("residual", role="diagnostic"),
    ArraySpec("iterations", dtype_kind="int32", role="diagnostic"),
    ArraySpec("converged", dtype_kind="bool", role="diagnostic"),
    ArraySpec("status", dtype_kind="int32", role="diagnostic"),
)
_ROW_WEIGHTS = ArraySpec("a", ("M",), role="weights")
# The public argument `init` is the pair of the last two.
_OTHER_TRANSPORT_ARRAYS = (
    ArraySpec("b", ("N",), role="weights"),
    ArraySpec("eps", role="parameter"),
    ArraySpec("init_f", ("M",), role="initial_value"),
    ArraySpec("init_g", ("N",), role="initial_value"),
)
_SOLVER_OPTIONS = {"tol": None, "max_iter": None, "sweeps": None, "grad": "exact", "engine": "auto"}


def _describe_pairwise_cost(name: str) -> Signature:
    return Signature(
        name,
        arrays=(ArraySpec("f", ("M", "D")), ArraySpec("g", ("N", "D"))),
        options={"engine": "auto"},
        outputs=(ArraySpec("cost", ("M", "N")),),
        nonempty_dimensions=("D",),
    )


_ALL_SIGNATURES = (
    Signature(
        "distance_ratio_loss",
        arrays=(ArraySpec("x"), ArraySpec("y")),
        options={"reduction": "batchmean", "engine": "auto"},
        outputs=(ArraySpec("loss"),),
        batching=Batching.PAIRED,
    ),
    Signature(
        "triplet_loss",
        arrays=tuple(ArraySpec(name, ("D",)) for name in ("anchor", "positive", "negative")),
        options={"distance": "euclidean", "reduction": "batchmean", "engine": "auto"},
        outputs=(ArraySpec("loss"),),
        batching=Batching.EQUAL,
    ),
    _describe_pairwise_cost("cosine_cost"),
    _describe_pairwise_cost("euclidean_cost"),
    _describe_pairwise_cost("sqeuclidean_cost"),
    Signature(
        "sinkhorn",
        arrays=(ArraySpec("cost", ("M", "N")), _ROW_WEIGHTS, *_OTHER_TRANSPORT_ARRAYS),
        options=_SOLVER_OPTIONS,
        outputs=TRANSPORT_OUTPUTS,
        nonempty_dimensions=("M", "N"),
    ),
    Signature(
        "align",
        arrays=(
            ArraySpec("visual", ("B", "M", "D")),
            ArraySpec("text", ("C", "N", "D")),
            _ROW_WEIGHTS._replace(first_batch_axis=True),
            *_OTHER_TRANSPORT_ARRAYS,
        ),
        options={"eps": 0.1, **_SOLVER_OPTIONS},
        outputs=TRANSPORT_OUTPUTS,
        nonempty_dimensions=("M", "N", "D"),
        batch_dimensions=("B", "C"),
    ),
)
SIGNATURES = {signature.name: signature for signature in _ALL_SIGNATURES}
