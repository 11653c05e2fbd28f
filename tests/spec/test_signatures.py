"""The signatures agree with the reference and with the public functions."""

import inspect

import numpy as np
import pytest

import sinkspec
from sinkspec.spec.operations import OPERATIONS
from sinkspec.spec.signatures import SIGNATURES, TRANSPORT_OUTPUTS

SIZES = {"B": 2, "C": 3, "M": 4, "N": 5, "D": 6}


def test_transport_outputs_match_result_fields():
    assert tuple(spec.name for spec in TRANSPORT_OUTPUTS) == sinkspec.SinkhornResult._fields


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_output_shapes_match_reference(name, reduction):
    signature = SIGNATURES[name]
    batch_shape = () if signature.batch_dimensions else (7,)
    shapes = {
        spec.name: (*batch_shape, *[SIZES[dimension] for dimension in spec.core_dimensions])
        for spec in signature.arrays
        if spec.role == "data"
    }
    options = {"reduction": reduction} if "reduction" in signature.options else {}
    options |= {"eps": 1.0} if signature.is_transport else {}
    arrays = {name: np.ones(shape) for name, shape in shapes.items()}
    outputs = OPERATIONS[name].compute_outputs(arrays | options)
    expected = {name: np.shape(output) for name, output in outputs.items()}
    assert signature.infer_output_shapes(shapes, options) == expected


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_parameters_match_signature(name):
    signature, parameters = SIGNATURES[name], inspect.signature(getattr(sinkspec, name)).parameters
    array_names = {
        "init" if spec.role == "initial_value" else spec.name for spec in signature.arrays
    }
    assert set(parameters) == array_names | set(signature.options)
    assert tuple(parameters)[: len(signature.required_names)] == signature.required_names
    assert {option: parameters[option].default for option in signature.options} == signature.options


def test_two_dimensional_row_weights_of_align_belong_to_images():
    shapes = {"visual": (2, 4, 6), "text": (3, 5, 6)}
    assert SIGNATURES["align"].resolve_sizes(shapes | {"a": (2, 4)}).batch_shape == (2, 3)
    with pytest.raises(ValueError, match=r"a has batch shape \(3, 1\)"):
        SIGNATURES["align"].resolve_sizes(shapes | {"a": (3, 4)})


def test_unknown_size_is_resolved_by_later_array():
    sizes = SIGNATURES["sinkhorn"].resolve_sizes({"cost": (None, None, 5), "a": (3, 4)})
    assert sizes == ((3,), {"M": 4, "N": 5})
