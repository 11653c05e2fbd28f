"""What the PyTorch backend would do on a GPU, seen with tensors that have no memory."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import sinkspec
from sinkspec.backends.algorithms.transport.scaling import CONVERGENCE_CHECK_INTERVAL
from sinkspec.backends.algorithms.transport.solve import solve_natively
from sinkspec.backends.algorithms.transport.types import SolveOptions, TransportInputs
from sinkspec.backends.torch import OPS
from sinkspec.spec.rules import DEFAULT_MAX_ITER, DEFAULT_TOL

CALLS = {
    "sinkhorn": lambda x, **engine: sinkspec.sinkhorn(x, b=[0.2] * 5, eps=0.1, **engine),
    "sweeps": lambda x, **engine: sinkspec.sinkhorn(x, eps=0.1, sweeps=2, **engine),
    "exact": lambda x, **engine: sinkspec.sinkhorn(x, eps=0, **engine),
    "align": lambda x, **engine: sinkspec.align(x, x, eps=torch.tensor(0.1), **engine),
    "cost": lambda x, **engine: [sinkspec.euclidean_cost(x, x, **engine)],
    "loss": lambda x, **engine: [sinkspec.triplet_loss(x, x, x, distance="cosine", **engine)],
}


class Recorder(TorchDispatchMode):
    """Counts operators, and notes the dtypes that matrix products are given."""

    def __init__(self):
        super().__init__()
        self.counts, self.products = Counter(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += 1
        if name in ("mm", "bmm", "mv", "addmm"):
            self.products.add(arguments[0].dtype)
        return operator(*arguments, **(keywords or {}))

    @property
    def host_read_count(self):
        return self.counts["_local_scalar_dense"] + self.counts["nonzero"]


@pytest.mark.parametrize("engine", ["native", "fused"])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_stay_on_the_device(name, engine):
    x = torch.empty(2, 3, 5, device="meta", requires_grad=True)
    outputs = CALLS[name](x, engine=engine)
    total = sum(y.sum() for y in outputs if y.requires_grad)
    assert {y.device.type for y in (*outputs, *torch.autograd.grad(total, x))} == {"meta"}


def test_error_names_both_devices():
    with FakeTensorMode():
        cost, a = torch.empty(3, 5, device="cuda:0"), torch.empty(3, device="cuda:1")
        with pytest.raises(ValueError, match="cost is on cuda:0 but a is on cuda:1"):
            sinkspec.sinkhorn(cost, a, eps=0.1)
        with pytest.raises(ValueError, match="x is on cuda:1 but y is on cpu"):
            sinkspec.distance_ratio_loss(a, torch.empty(3))


def test_sweeps_make_no_host_copy():
    """A meta tensor cannot be read, so all that is left to rule out is a copy from the host."""
    visual, text, a, eps = (
        torch.empty(shape, device="meta", requires_grad=True)
        for shape in [(2, 7, 5), (3, 4, 5), (7,), ()]
    )
    host_copies = []

    class HostCopyRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            host_copies.extend(
                operator for x in arguments if torch.is_tensor(x) and x.is_cpu and x.ndim
            )
            return operator(*arguments, **(keywords or {}))

    with HostCopyRecorder():
        sinkspec.align(visual, text, a, eps=eps, sweeps=3).transport_cost.sum().backward()
    assert (host_copies, eps.grad.device.type) == ([], "meta")


def solve_recorded(cost):
    tol = DEFAULT_TOL[OPS.get_dtype(cost)]
    options = SolveOptions(0.02, tol, DEFAULT_MAX_ITER, None, mass_tol=1e-5, fixed_plan=False)
    with Recorder() as recorder:
        return solve_natively(OPS, TransportInputs(cost), options), recorder


def test_host_read_count_on_accelerator(monkeypatch):
    cost = torch.rand(30, 20, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected, on_cpu = solve_recorded(cost)
    monkeypatch.setattr(type(OPS), "is_on_accelerator", lambda self, x: True)
    outputs, on_gpu = solve_recorded(cost)
    sweeps = int(outputs.iterations)
    assert (
        on_gpu.host_read_count
        <= sweeps // CONVERGENCE_CHECK_INTERVAL + 6
        < sweeps
        <= on_cpu.host_read_count
    )
    assert all(map(torch.equal, outputs, expected))


@contextmanager
def set_matmul_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
        assert torch.get_float32_matmul_precision() == name
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize(("name", "dtype"), [("highest", torch.float32), ("high", torch.float64)])
def test_gpu_products_avoid_tf32(name, dtype):
    with set_matmul_precision(name), FakeTensorMode(), Recorder() as recorder:
        x = torch.empty(3, 5, device="cuda")
        assert sinkspec.cosine_cost(x, x).dtype == torch.float32
    assert recorder.products == {dtype}


def test_result_is_independent_of_matmul_precision():
    cost = torch.rand(30, 20, generator=torch.Generator().manual_seed(0))
    expected, _ = solve_recorded(cost)
    with set_matmul_precision("medium"):
        outputs, recorder = solve_recorded(cost)
    assert torch.float32 not in recorder.products
    assert (outputs.plan - expected.plan).abs().sum() < 1e-3  # both stop at a residual of 1e-4
