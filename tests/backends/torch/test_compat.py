"""Each private PyTorch API still behaves as `compat` assumes."""

import ctypes
import sys
from typing import NamedTuple

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree
from torch.utils.flop_counter import FlopCounterMode

from sinkspec.backends.torch import compat

X = torch.tensor([1.0, 2.0])


def observe_inside(transform, observe):
    """What `observe` returns for the argument of a function under `transform`."""
    observed = []

    def compute_sum(x):
        observed.append(observe(x))
        return x.sum()

    transform(compute_sum)(X)
    return observed[0]


def test_is_transform_active():
    assert not compat.is_transform_active()
    for transform in (torch.func.grad, torch.func.vmap):
        assert observe_inside(transform, lambda _: compat.is_transform_active())
    with forward_ad.dual_level():
        assert compat.is_transform_active()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_is_plain_tensor():
    assert compat.is_plain_tensor(X)
    assert compat.is_plain_tensor(torch.nn.Parameter(X))
    assert not compat.is_plain_tensor(X.to("meta"))
    assert not observe_inside(torch._vmap_internals._vmap, compat.is_plain_tensor)
    with FlopCounterMode(display=False):
        assert not compat.is_plain_tensor(X)


def test_read_transformed_tensor():
    assert observe_inside(torch.func.grad, compat.read_transformed_tensor).tolist() == [1, 2]
    assert observe_inside(torch.func.vmap, compat.read_transformed_tensor) is None


def test_enable_forward_mode():
    with forward_ad.dual_level(), forward_ad._set_fwd_grad_enabled(False):
        with compat.enable_forward_mode():
            dual = forward_ad.make_dual(X, X)
            assert forward_ad.unpack_dual(2 * dual).tangent.tolist() == [2, 4]
        assert forward_ad.unpack_dual(2 * dual).tangent is None


def test_register_named_tuple():
    class Pair(NamedTuple):
        first: int
        second: int

    compat.register_named_tuple(Pair, "tests.Pair")
    assert "tests.Pair" in _pytree.treespec_dumps(_pytree.tree_structure(Pair(1, 2)))


@pytest.mark.skipif(sys.platform != "linux", reason="the OpenMP pool is used only on Linux")
def test_get_extension_path():
    assert ctypes.CDLL(compat.get_extension_path()).GOMP_parallel


def test_set_recompile_limit():
    def add_constant(x, name):
        return x + len(name)

    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        compat.set_recompile_limit(3)
        compiled = torch.compile(add_constant, fullgraph=True, backend="eager")
        assert [float(compiled(X, name)[0]) for name in ("a", "ab", "abc")] == [2, 3, 4]
