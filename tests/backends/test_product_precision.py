"""No derivative of a solve runs a matrix product that TF32 or autocast would round."""

import re
from contextlib import contextmanager
from functools import partial

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.profiler import ProfilerActivity, profile

import sinkspec
from sinkspec.backends.jax.driver import DRIVER as JAX_DRIVER
from sinkspec.backends.tensorflow import OPS as TENSORFLOW_OPS
from sinkspec.backends.tensorflow.driver import DRIVER as TENSORFLOW_DRIVER
from sinkspec.backends.torch.driver import DRIVER as TORCH_DRIVER

COST, DIRECTION = np.random.default_rng(0).random((2, 2, 7, 5), np.float32)
TORCH_PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "mv", "addmm", "baddbmm", "dot")}


def get_plan(cost):
    return (sinkspec.sinkhorn(cost, eps=0.2, engine="native").plan,)


def compute_derivative(driver, order, cost, direction):
    if order == "forward":
        return driver.forward(get_plan)([cost], [direction])[1][0]
    return driver.second(get_plan)([cost], [direction], [direction])[0]


@contextmanager
def enable_tf32():
    backend = torch.backends.mkldnn.matmul
    previous, backend.fp32_precision = backend.fp32_precision, "tf32"
    try:
        yield
    finally:
        backend.fp32_precision = previous


@pytest.mark.parametrize("order", ["forward", "second"])
@pytest.mark.parametrize(
    ("context", "allowed"),
    [(enable_tf32, {"double"}), (partial(torch.autocast, "cpu"), {"float", "double"})],
    ids=["tf32", "autocast"],
)
def test_torch(context, allowed, order):
    cost, direction = torch.tensor(COST), torch.tensor(DIRECTION)
    expected = compute_derivative(TORCH_DRIVER, order, cost, direction)
    # Unlike a dispatch mode, the profiler leaves the eager code path as it is.
    with context(), profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        actual = compute_derivative(TORCH_DRIVER, order, cost, direction)
    dtypes = {event.input_dtypes[0] for event in profiler.events() if event.name in TORCH_PRODUCTS}
    assert dtypes
    assert dtypes <= allowed
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


@pytest.mark.parametrize("order", ["forward", "second"])
def test_jax(order):
    program = (
        jax.jit(partial(compute_derivative, JAX_DRIVER, order)).lower(COST, DIRECTION).as_text()
    )
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize("order", ["forward", "second"])
def test_tensorflow(order, monkeypatch):
    monkeypatch.setattr(type(TENSORFLOW_OPS), "is_on_accelerator", lambda self, x: True)
    function = tf.function(partial(compute_derivative, TENSORFLOW_DRIVER, order), autograph=False)
    graph = function.get_concrete_function(*[tf.TensorSpec(COST.shape)] * 2).graph.as_graph_def()
    nodes = [*graph.node, *[node for body in graph.library.function for node in body.node_def]]
    dtypes = {node.attr["T"].type for node in nodes if re.search("MatMul|Einsum", node.op)}
    assert dtypes == {tf.float64.as_datatype_enum}
