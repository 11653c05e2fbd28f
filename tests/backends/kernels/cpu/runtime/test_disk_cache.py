"""The kernel cache with stale, corrupt and unwritable files."""

import ast
import importlib
from pathlib import Path

import numba
import numpy as np
import pytest

from sinkspec.backends.kernels import cpu
from sinkspec.backends.kernels.cpu.runtime import disk_cache, jit

CONSTANT = 1


def add_constant(x: int):
    return x + CONSTANT


def run_new_kernel():
    """The result of a newly loaded kernel, and whether it came from the cache."""
    result = jit.jit_kernel(add_constant)(8)(1)
    return result, bool(jit._dispatchers[-1].stats.cache_hits)


@pytest.fixture
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [run_new_kernel(), run_new_kernel()] == [(2, False), (2, True)]
    (path,) = (path for path in tmp_path.rglob("*") if path.is_file())
    return path


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:]],
    ids=["empty", "truncated", "one bit"],
)
def test_corrupt_file_is_replaced(cache_file, corrupt):
    cache_file.write_bytes(corrupt(cache_file.read_bytes()))
    assert [run_new_kernel(), run_new_kernel()] == [(2, False), (2, True)]


def test_inaccessible_file_is_ignored(cache_file):
    cache_file.unlink()
    cache_file.mkdir()
    assert run_new_kernel() == (2, False)
    assert list(cache_file.parent.iterdir()) == [cache_file]


def test_key_includes_vector_width(cache_file, monkeypatch):
    monkeypatch.setattr(disk_cache, "VECTOR_BYTES", 96 - disk_cache.VECTOR_BYTES)
    assert run_new_kernel() == (2, False)


def test_key_includes_sources(cache_file, monkeypatch):
    paths = [*disk_cache.list_source_files(), Path(__file__)]
    monkeypatch.setattr(disk_cache, "list_source_files", lambda: paths)
    monkeypatch.setattr(disk_cache, "_hash_sources", disk_cache._hash_sources.__wrapped__)
    monkeypatch.setitem(globals(), "CONSTANT", 5)
    assert run_new_kernel() == (6, False)


def test_sources_include_all_kernels_and_imported_constants():
    kernel_paths, constant_paths = set(Path(cpu.__file__).parent.rglob("*.py")), set()
    for path in kernel_paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sinkspec"):
                module = importlib.import_module(node.module)
                values = [getattr(module, alias.name, None) for alias in node.names]
                if any(isinstance(value, int | float | dict | tuple) for value in values):
                    constant_paths.add(Path(module.__file__))
    assert constant_paths - kernel_paths
    assert kernel_paths | constant_paths <= set(disk_cache.list_source_files())


def test_kernel_runs_without_a_cache_directory(run_python):
    # With only this locator, Numba finds no writable directory, as on a read-only installation.
    code = "import sinkspec; print(sinkspec.distance_ratio_loss([2.0], [2.0]))"
    loss = run_python("-c", code, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator")
    assert float(loss) == pytest.approx(np.log(2))
