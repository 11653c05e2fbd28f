"""A case is a seeded builder of inputs. A call is those inputs, rounded to one dtype."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from sinkspec.conformance.storage.traits import Traits
from sinkspec.spec.operations import OPERATIONS, Arrays, Operation
from sinkspec.spec.signatures import SIGNATURES, Signature

Rng = np.random.Generator
FLOAT_DTYPES = ("float32", "float64")
HALF_DTYPES = ("float16", "bfloat16")
WEIGHT_NAMES = ("a", "b")
# A case's `distance="transport"` stands for a callable: the transport cost of the cosine cost,
# with these options.
TRANSPORT_DISTANCE_OPTIONS: dict[str, Any] = {"eps": 0.25, "sweeps": 4}
# Keywords for a case whose values and gradients the quick level runs on every native engine.
# Each operation needs at least one such case.
NATIVE_GRADIENTS = {"every_engine": True, "gradients": True}


def round_to_dtype(array: Any, dtype: str) -> np.ndarray:
    """Integers are unchanged. NumPy has no bfloat16, so its values are stored in float32."""
    array = np.asarray(array)
    if array.dtype.kind != "f":
        return array
    if dtype != "bfloat16":
        return array.astype(dtype, order="C")
    fraction, exponent = np.frexp(array)
    return np.asarray(np.ldexp(np.round(fraction * 2**8), exponent - 8), np.float32, order="C")


@dataclass(frozen=True, eq=False)
class OperationCall:
    op: str
    arrays: Arrays
    options: Mapping[str, Any]
    dtype: str
    traits: Traits = field(default_factory=Traits)

    @property
    def signature(self) -> Signature:
        return SIGNATURES[self.op]

    @property
    def reference_operation(self) -> Operation:
        return OPERATIONS[self.op]

    @property
    def primary_output_name(self) -> str:
        """The plan, or else the only output."""
        return self.signature.outputs[0].name

    @property
    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    @property
    def element_count(self) -> int:
        return sum(array.size for array in self.arrays.values())

    @property
    def differentiable_names(self) -> list[str]:
        return [
            name
            for name, array in self.arrays.items()
            if array.dtype.kind == "f" and self.signature.get_array(name).is_differentiable
        ]

    @property
    def uses_transport_distance(self) -> bool:
        return self.options.get("distance") == "transport"

    def replace_arrays(self, **arrays: Any) -> Self:
        rounded = {name: round_to_dtype(array, self.dtype) for name, array in arrays.items()}
        return replace(self, arrays=self.arrays | rounded)

    def replace_traits(self, **traits: Any) -> Self:
        return replace(self, traits=replace(self.traits, **traits))

    def repeat_problem(self, batch_index: int) -> Self:
        """The same shapes, with every problem on the first axis replaced by that at the index."""
        return self.replace_arrays(**{k: x[[batch_index] * len(x)] for k, x in self.arrays.items()})


@dataclass(frozen=True, eq=False)
class Case:
    op: str
    label: str
    description: str
    build_arrays: Callable[[Rng], Mapping[str, Any]]
    options: Mapping[str, Any] = field(default_factory=dict)
    traits: Traits = field(default_factory=Traits)
    dtypes: tuple[str, ...] = FLOAT_DTYPES
    core: bool = False
    """Whether the input is ordinary, so that any correct formula handles it."""
    all_derivatives: bool = False
    """Whether the quick level runs every derivative mode, where that costs no compilation."""
    every_engine: bool = False
    """Whether the quick level runs every engine, even where that costs a compilation."""
    gradients: bool = False
    """Whether the quick level runs reverse mode. Where that compiles, it needs `every_engine`."""
    slow: bool = False
    """Whether only the full level runs the case."""

    @property
    def name(self) -> str:
        return f"{self.op}/{self.label}"

    def build_call(self, dtype: str) -> OperationCall:
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        call = OperationCall(self.op, {}, self.options, dtype, self.traits)
        return call.replace_arrays(**self.build_arrays(rng))


def declare_cases(cases: list[Case], op: str, **shared_keywords: Any) -> Callable[..., None]:
    """Returns `add_case(label, description, build_arrays, **keywords)`, which appends to `cases`.

    Each keyword is a field of `Case`, a field of `Traits`, or else an option of the operation.
    """

    def add_case(
        label: str, description: str, build_arrays: Callable[[Rng], Any], **keywords: Any
    ) -> None:
        options = shared_keywords | keywords
        case_fields, traits = (
            {name: options.pop(name) for name in record.__dataclass_fields__ if name in options}
            for record in (Case, Traits)
        )
        case = Case(op, label, description, build_arrays, options, Traits(**traits), **case_fields)
        cases.append(case)

    return add_case
