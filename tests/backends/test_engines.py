"""Engine selection, the kernels' declarations, and the fallback."""

import logging
from typing import NamedTuple

import jax
import numpy as np
import pytest
import torch

import sinkspec
from sinkspec.backends import engines
from sinkspec.backends import jax as jax_backend
from sinkspec.backends import torch as torch_backend
from sinkspec.backends.algorithms import primitive
from sinkspec.backends.algorithms.engine import CpuKernel, Engine
from sinkspec.backends.algorithms.numpy_ops import NUMPY_OPS
from sinkspec.backends.algorithms.ops import Ops


@pytest.mark.parametrize(
    ("xp", "array", "automatic", "fused"),
    [
        (NUMPY_OPS, np.ones(1), engines.NUMBA, engines.NUMBA),
        (Ops(np), np.ones(1), engines.NATIVE, engines.NUMBA_WITH_COPIES),
        (torch_backend.OPS, torch.ones(1), engines.NUMBA, engines.NUMBA),
        (
            torch_backend.OPS,
            torch.ones(1, device="meta"),
            engines.NATIVE,
            engines.NUMBA_WITH_COPIES,
        ),
        (jax_backend.OPS, jax.device_put(1.0, jax.devices("cpu")[0]), engines.NUMBA, engines.NUMBA),
    ],
    ids=["numpy", "third-party", "torch", "torch-meta", "jax"],
)
def test_select_engine(xp, array, automatic, fused):
    selected = [engines.select_engine(xp, name, array) for name in ("auto", "native", "fused")]
    assert selected == [automatic, engines.NATIVE, fused]


class Inputs(NamedTuple):
    x: np.ndarray
    mask: np.ndarray = None


class Options(NamedTuple):
    scale: float = 1.0
    rho: float = None


class Outputs(NamedTuple):
    source: np.ndarray


@pytest.mark.parametrize(
    ("mask", "options", "uses_kernel"),
    [
        (None, Options(), True),
        (None, Options(scale=2.0), True),
        (None, Options(rho=1.0), False),
        (np.ones(1), Options(), False),
    ],
)
def test_undeclared_feature_runs_natively(mask, options, uses_kernel, monkeypatch):
    monkeypatch.setattr(primitive, "PRIMITIVES", {})
    probe = primitive.Primitive(
        "probe",
        Inputs,
        Outputs,
        Options,
        primitive.infer_like_inputs("x"),
        native=lambda xp, inputs, options: Outputs(np.zeros(1)),
    )
    kernel = CpuKernel(probe, lambda: lambda outputs, *_: outputs.source.fill(1), ["scale"])
    outputs = probe.evaluate(NUMPY_OPS, Inputs(np.ones(1), mask), options, Engine("test", [kernel]))
    assert bool(outputs.source) == uses_kernel


def test_fallback_is_logged_at_debug_level(caplog):
    cost, a = np.ones((3, 4, 5)), np.ones((3, 4))
    with caplog.at_level(logging.DEBUG, "sinkspec"):
        sinkspec.sinkhorn(cost, a, eps=0.1)
        assert not caplog.records
        a[1] = 0
        sinkspec.sinkhorn(cost, a, eps=0.1)
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("DEBUG", "fallback for 1 of 3 transport problems that the kernel rejected")
    ]
