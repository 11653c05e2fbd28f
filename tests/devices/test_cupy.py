"""The NumPy backend's CuPy path, checked with a fake module, since CuPy cannot run without a GPU.

The fake computes with NumPy but is as strict as CuPy: it never converts to a host array by
itself, and rejects host arrays as operands.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from numpy.lib.mixins import NDArrayOperatorsMixin

import sinkspec
from sinkspec.conformance.execution.executor import Executor

run_cases = runpy.run_path(str(Path(__file__).with_name("in_process.py")))["run_cases"]
# CuPy 14.2 has each of these.
FUNCTIONS = (
    "abs", "ascontiguousarray", "astype", "broadcast_to", "concat", "count_nonzero",
    "cumulative_sum", "exp", "eye", "full_like", "log", "log1p", "max", "maximum", "min", "minimum",
    "nonzero", "permute_dims", "reshape", "sqrt", "sum", "take", "where",
)  # fmt: skip
METHODS = ("__getitem__", "any", "copy", "ravel", "reshape", "sum", "swapaxes")
ATTRIBUTES = ("dtype", "ndim", "shape", "size")
PATTERNS = (
    "array-eps", "eps-1e-3", "hard-among-easy", "masses-unequal", "nan-neighbour", "padding-inf",
    "sweeps-array-eps", "warm-near", "align/weights", "distance_ratio_loss/*", "*_cost/*",
    "triplet_loss/[!t]*",
)  # fmt: skip


class Device(SimpleNamespace):
    current = 0

    def __init__(self):
        super().__init__(id=Device.current)


def unwrap_arrays(x):
    if isinstance(x, np.ndarray):
        raise TypeError("a host array among the operands")
    if type(x) in (list, tuple):
        return type(x)(map(unwrap_arrays, x))
    return x.get() if isinstance(x, Array) else x


def wrap_function(function):
    def call_wrapped(*arguments, **keywords):
        with np.errstate(all="ignore"):
            result = function(
                *unwrap_arrays(arguments), **{k: unwrap_arrays(x) for k, x in keywords.items()}
            )
        if any(result is x.get() for x in arguments[:1] if isinstance(x, Array)):
            return arguments[0]
        return tuple(map(Array, result)) if isinstance(result, tuple) else Array(result)

    return call_wrapped


class Array(NDArrayOperatorsMixin):
    __cuda_array_interface__ = None

    def __init__(self, values, dtype=None):
        self._values, self.device = np.asarray(values, dtype), Device()
        vars(self).update({name: getattr(self._values, name) for name in ATTRIBUTES})

    def get(self):
        return self._values

    def __array__(self, *arguments, **keywords):
        raise TypeError("implicit conversion to a NumPy array")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        return wrap_function(getattr(ufunc, method))(*inputs, **keywords)

    def __int__(self):
        return int(self._values)

    def __bool__(self):
        return bool(self._values)

    mT = property(lambda self: self.swapaxes(-1, -2))


for method in METHODS:
    setattr(Array, method, wrap_function(getattr(np.ndarray, method)))


@pytest.fixture
def fake_cupy(monkeypatch):
    module = ModuleType("cupy")
    vars(module).update({name: wrap_function(getattr(np, name)) for name in FUNCTIONS})
    module.__spec__, module.__version__ = ModuleSpec("cupy", None), "fake"
    module.ndarray = module.asarray = Array
    vars(module).update(
        {name: getattr(np, name) for name in ("float32", "float64", "int32", "int64")}
    )
    module.linalg = SimpleNamespace(solve=wrap_function(np.linalg.solve))
    module.is_available = lambda: True
    module.cuda = SimpleNamespace(
        Device=Device,
        get_current_stream=lambda: SimpleNamespace(is_capturing=lambda: False),
        runtime=SimpleNamespace(getDeviceProperties=lambda index: {"name": b"fake"}),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.mark.parametrize(
    "selected",
    [
        {"engines": ("native",), "derivative_modes": ("reverse",), "patterns": PATTERNS},
        {
            "engines": ("fused",),
            "derivative_modes": ("values", "reverse"),
            "patterns": ("batch", "pairs", "align/plot"),
        },
    ],
)
def test_conformance(fake_cupy, selected):
    cases = run_cases(Executor("numpy", "cuda"), **selected)
    outcomes = [outcome for _, outcomes in cases for outcome in outcomes]
    assert outcomes
    assert [text for outcome, text in outcomes if outcome != "pass"] == []


def test_host_data_joins_the_device_arrays(fake_cupy):
    result = sinkspec.sinkhorn(np.eye(2), fake_cupy.asarray([0.5, 0.5]), [0.3, 0.7], eps=0.5)
    assert all(isinstance(field, fake_cupy.ndarray) for field in result)
    assert result.plan.get().sum(0) == pytest.approx([0.3, 0.7])


def test_errors_name_both_devices(fake_cupy, monkeypatch):
    first = fake_cupy.asarray([1.0])
    monkeypatch.setattr(Device, "current", 1)
    with pytest.raises(ValueError, match=r"x is on .*id=0.* but y is on .*id=1"):
        sinkspec.distance_ratio_loss(first, fake_cupy.asarray([1.0]))
    with pytest.raises(ValueError, match="on GPU 0 but CuPy's current device is GPU 1"):
        sinkspec.distance_ratio_loss(first, first)
