"""The public functions, layers and results can be pickled and deep-copied."""

import copy
import pickle
import subprocess
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import tensorflow as tf
import torch

import sinkspec
from sinkspec.backends.algorithms.operations import Operations
from sinkspec.backends.tensorflow import layers as keras_layers
from sinkspec.backends.torch import layers as torch_layers
from sinkspec.spec.operations import OPERATIONS

BACKENDS = ("numpy", "torch", "jax", "tensorflow")
MODULES = ("sinkspec", *[f"sinkspec.backends.{name}" for name in BACKENDS])
X, Y = np.random.default_rng(0).random((2, 2, 3, 4), np.float32)
COPIERS = pytest.mark.parametrize(
    "make_copy",
    [lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy],
    ids=["pickle", "deepcopy"],
)


@COPIERS
@pytest.mark.parametrize("module_name", MODULES)
def test_every_function_keeps_its_backend(module_name, make_copy):
    module = import_module(module_name)
    suffixes = ("", "_vjp") if module_name.endswith("numpy") else ("",)
    for name in [name + suffix for name in OPERATIONS for suffix in suffixes]:
        original = getattr(module, name)
        assert make_copy(original) is original
    expected = module.sinkhorn(X, eps=0.1)
    actual = make_copy(make_copy(partial(module.sinkhorn, eps=0.1))(X))
    assert (type(actual), type(actual.plan)) == (type(expected), type(expected.plan))
    np.testing.assert_array_equal(actual.plan, expected.plan)


@COPIERS
def test_bound_method_of_operations_keeps_its_backend(make_copy):
    ops = import_module("sinkspec.backends.torch").OPS
    assert make_copy(Operations(ops).sinkhorn).__self__.select_ops(X) is ops


@COPIERS
def test_layers_keep_their_options(make_copy):
    x, y = torch.tensor(X), torch.tensor(Y)
    loss = torch_layers.TripletLoss(sinkspec.cosine_cost)
    assert make_copy(loss)(x, y, -y) == loss(x, y, -y)
    head = torch_layers.Align(torch.nn.Parameter(torch.tensor(0.2)))
    assert torch.equal(make_copy(head)(x, y).plan, head(x, y).plan)

    loss, triplets = keras_layers.TripletLoss("cosine"), tf.stack([X, Y, -Y], 1)
    assert make_copy(loss)(X, triplets) == loss(X, triplets)
    assert make_copy(keras_layers.Sinkhorn(0.2, sweeps=3)).get_config()["sweeps"] == 3


def test_unpickling_imports_no_framework():
    program = (
        "import pickle, sys\n"
        "loss = pickle.load(sys.stdin.buffer)([1.0], [1.0], engine='native')\n"
        "print(f'{loss:.3f}', *{'torch', 'jax', 'tensorflow'} & set(sys.modules))"
    )
    pickled = pickle.dumps(sinkspec.distance_ratio_loss)
    output = subprocess.check_output([sys.executable, "-c", program], input=pickled)
    assert output.split() == [b"0.693"]
