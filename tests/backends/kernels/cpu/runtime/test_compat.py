"""Each private API of Numba that `compat` uses still behaves as the kernels assume."""

import pickle

import numba
import pytest
from numba import types
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime import compat
from sinkspec.backends.kernels.cpu.runtime.codegen import define_lowering


def divide_numbers(x, y):
    return x / y


def build_dispatcher(is_callable_from_python=True):
    decorator = compat.build_jit_decorator(is_callable_from_python=is_callable_from_python)
    return decorator(divide_numbers)


def test_entry_point_is_callable_and_converts_its_arguments():
    dispatcher = build_dispatcher()
    entry_point = compat.compile_entry_point(dispatcher, (types.float64, types.float64))
    assert (entry_point(1, 4), entry_point(1, 0)) == (0.25, float("inf"))
    assert len(dispatcher.signatures) == 1


@pytest.mark.parametrize("is_callable_from_python", [False, True])
def test_jit_decorator_omits_unused_wrappers(is_callable_from_python):
    dispatcher = build_dispatcher(is_callable_from_python)
    dispatcher.compile((types.float64, types.float64))
    (code,) = dispatcher.inspect_llvm().values()
    assert ("@_ZN7cpython" in code) == is_callable_from_python
    assert "@cfunc." not in code


def test_jit_decorator_disables_reference_counting():
    function = compat.build_jit_decorator(is_callable_from_python=True)(lambda x: len([x]))
    with pytest.raises(Exception, match="NRT"):
        function(1)


@intrinsic
def get_first_argument(_):
    def emit_code(context, builder):
        return builder.function.args[compat.FIRST_ARGUMENT_INDEX]

    return define_lowering(types.int64, (), emit_code)


def test_first_argument_index():
    assert numba.njit(lambda x, y: get_first_argument())(7, 8) == 7


def test_custom_cache_store_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    entries, directories, hit_counts = {}, [], []

    class MemoryStore:
        def __init__(self, directory):
            directories.append(directory)

        def load(self, key):
            return pickle.loads(entries[key]) if key in entries else None

        def save(self, key, data):
            entries[key] = compat.serialize_compiled_function(data)

    for _ in range(2):
        dispatcher = build_dispatcher()
        compat.enable_disk_cache(dispatcher, MemoryStore)
        assert dispatcher(1.0, 2.0) == 0.5
        hit_counts.append(len(dispatcher.stats.cache_hits))
    assert hit_counts == [0, 1]
    assert directories[0].startswith(str(tmp_path))
