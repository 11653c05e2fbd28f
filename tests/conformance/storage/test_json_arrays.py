import json
import re

import numpy as np
import pytest

from sinkspec.conformance.storage.files import StorageError
from sinkspec.conformance.storage.vector_files import read_array, write_array


@pytest.fixture
def json_path(tmp_path):
    return tmp_path / "plan.json"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_round_trip_is_exact_and_strict(json_path, dtype):
    limits = np.finfo(dtype)
    random_bits = np.frombuffer(np.random.default_rng(0).bytes(8000), dtype)
    special = [-0.0, 0.1, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    array = np.concatenate([np.array(special, dtype), random_bits[~np.isnan(random_bits)]])
    write_array(json_path, array)
    content = json.loads(json_path.read_text(), parse_constant=pytest.fail)
    assert content["data"][2:5] == ["Infinity", "-Infinity", "NaN"]
    assert content["data"][1] == float(array[1])  # exact for a reader that has only float64
    assert read_array(json_path).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "array", [np.array(0.5), np.zeros((0, 3, 2)), np.int32([[1, 2], [3, 4]]).T, np.array([True])]
)
def test_round_trip_keeps_shape_and_dtype(json_path, array):
    write_array(json_path, array)
    np.testing.assert_array_equal(read_array(json_path), array, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff[\r\n  [1, 2.5e-1],\r\n  [3, 4]\r\n]\r\n", [[1, 0.25], [3, 4]]),
        ("0.5", 0.5),
        ("true", 1),
        ('[null, NaN, -Infinity, "-Inf", "nan"]', [np.nan, np.nan, -np.inf, -np.inf, np.nan]),
        ('{"shape": [2, 1], "data": [1, 2]}', [[1], [2]]),
        ('{"shape": [2, 1], "data": [[1], [2]]}', [[1], [2]]),
        ('{"dtype": "float32", "shape": [], "data": [0.1]}', np.float32(0.1)),
    ],
)
def test_answer_forms(json_path, text, expected):
    json_path.write_bytes(text.encode())
    actual = read_array(json_path)
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is not valid JSON"),
        ("[[1, 2], [3,", "line 1 column 13"),
        ("[[1, 2], [3]]", "array[1] must be an array of length 2, like array[0]"),
        ("[[1, 2], [3, [4]]]", "array[1][1] must be a number"),
        ('[1, "0,5"]', 'array[1] must be a number, not "0,5"'),
        ('"text"', 'array must be a number, not "text"'),
        ('{"plan": [1]}', "the object has no key 'shape'"),
        ('{"shape": [-1], "data": []}', "shape must be an array of sizes"),
        ('{"shape": [2, 2], "data": [1, 2, 3]}', "shape [2, 2] needs 4 values"),
        ('{"shape": [1, 2], "data": [[1], [2]]}', "data has shape [2, 1]"),
        ('{"shape": [1], "data": [1], "dtype": "double"}', "dtype must be one of float16"),
        ('{"shape": [1], "data": [0.5], "dtype": "int32"}', "but data contains 0.5"),
        ("[" * 40 + "]" * 40, "nested more than 32 levels"),
    ],
)
def test_malformed_file_error_names_file_and_cause(json_path, text, message):
    json_path.write_text(text)
    with pytest.raises(StorageError, match=f"plan.json: .*{re.escape(message)}"):
        read_array(json_path)
