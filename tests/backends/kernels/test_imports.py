"""What the kernels import, and when; and the operations without Numba's JIT."""

LAZY_IMPORTS = """
import sys, sinkspec
assert not {"numba", "scipy", "torch", "jax", "tensorflow"} & set(sys.modules)
import sinkspec.backends.kernels.cpu.transport.selection, sinkspec.backends.kernels.gpu.runtime
assert not {"numba", "llvmlite", "triton", "torch", "jax", "tensorflow"} & set(sys.modules)
if sys.platform == "linux":
    import sinkspec.backends.kernels.gpu.losses, sinkspec.backends.kernels.gpu.transport
    assert not {"numba", "torch", "jax", "tensorflow"} & set(sys.modules)
"""


def test_compilers_are_imported_lazily_and_frameworks_never(run_python):
    run_python("-c", LAZY_IMPORTS)


WITHOUT_JIT = """
import numpy as np, pytest, sinkspec
from sinkspec.conformance.cases import CASES
from sinkspec.spec import transport

x = np.random.default_rng(0).random((3, 20, 6))
calls = dict(
    distance_ratio_loss=x[:2], triplet_loss=x, cosine_cost=x[:2], euclidean_cost=x[:2],
    sqeuclidean_cost=x[:2], align=(x, x), sinkhorn=(x,),
)
for name, arrays in calls.items():
    function, options = getattr(sinkspec, name), {"eps": 0.1} if name == "sinkhorn" else {}
    expected = function(*arrays, **options, engine="native")
    np.testing.assert_equal(function(*arrays, **options), expected)
    with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
        function(*arrays, **options, engine="fused")
for label in ("exact", "exact-padded", "exact-forbidden", "exact-mask", "exact-mask-scales"):
    arrays = CASES[f"sinkhorn/{label}"].build_call("float64").arrays
    result, expected = (solve(**arrays, eps=0) for solve in (sinkspec.sinkhorn, transport.sinkhorn))
    np.testing.assert_allclose(result.transport_cost, expected.transport_cost, rtol=1e-9)
"""


def test_all_operations_with_jit_disabled(run_python, tmp_path):
    run_python("-c", WITHOUT_JIT, directory=tmp_path, NUMBA_DISABLE_JIT="1")


LINEAR_PROGRAM = """
import os, sys, warnings, numba, scipy.linalg, sinkspec
before = dict(os.environ), list(warnings.filters)
assert sinkspec.sinkhorn([[2, 3], [3, float("inf")]], eps=0).transport_cost == 3
assert not {"ot", "torch", "jax", "tensorflow"} & set(sys.modules)
assert (dict(os.environ), warnings.filters) == before
"""


def test_linear_program_imports_no_framework_and_keeps_global_state(run_python, tmp_path):
    (tmp_path / "ot.py").touch()
    run_python("-c", LINEAR_PROGRAM, directory=tmp_path)
