"""Compiles each kernel once for each dtype, for all shapes, and caches it on disk."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba import types

from sinkspec.backends.jit import JIT_DISABLED_MESSAGE
from sinkspec.backends.kernels.cpu.runtime.compat import (
    build_jit_decorator,
    compile_entry_point,
    enable_disk_cache,
)
from sinkspec.backends.kernels.cpu.runtime.disk_cache import CacheStore
from sinkspec.backends.kernels.cpu.runtime.record_types import to_numba_type

# These three decorate functions that only compiled code calls.
jit_function = build_jit_decorator(is_callable_from_python=False, forceinline=False)
jit_llvm_inline = build_jit_decorator(is_callable_from_python=False, forceinline=True)
# Numba compiles each function together with all its callees. Inlining a thin wrapper before type
# inference avoids compiling those once more.
jit_numba_inline = build_jit_decorator(is_callable_from_python=True, inline="always")

# Numba compiles a callee once more for each Python literal that it is passed, but not for these.
NON_LITERAL_TRUE, NON_LITERAL_FALSE = np.True_, np.False_

# Keeps the entry points valid.
_dispatchers: list[Any] = []


def enumerate_constants(count: int) -> Any:
    """0, 1, 2, … as constants that Numba does not treat as literals."""
    return np.arange(count, dtype=np.int64)


def with_python_fallback(fallback: Callable[..., Any]) -> Callable[[Any], Any]:
    """Replaces a function that Python cannot interpret when Numba's JIT is disabled."""
    return lambda function: fallback if numba.config.DISABLE_JIT else function


def jit_kernel(function: Callable[..., Any]) -> Callable[[int], Callable[..., Any]]:
    """Returns a map from a float's size in bytes to `function`, compiled for its annotations."""

    @cache
    def compile_kernel(itemsize: int) -> Callable[..., Any]:
        if numba.config.DISABLE_JIT:
            raise RuntimeError(JIT_DISABLED_MESSAGE)
        dispatcher = build_jit_decorator(is_callable_from_python=True, nogil=True)(function)
        enable_disk_cache(dispatcher, partial(CacheStore, function))
        _dispatchers.append(dispatcher)
        float_type = getattr(types, f"float{8 * itemsize}")
        parameters = inspect.signature(function).parameters.values()
        argument_types = [to_numba_type(x.annotation, float_type) for x in parameters]
        return compile_entry_point(dispatcher, tuple(argument_types))

    return compile_kernel
