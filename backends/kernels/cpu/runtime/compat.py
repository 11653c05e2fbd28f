"""Every use of Numba's private API. Each has a test, which an incompatible Numba fails.

`numba.extending` and the code generation helpers that its guide uses (`cgutils`, the target
context and `pyapi`) count as public.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# LLVM functions take pointers to their result and their exception before their own arguments.
FIRST_ARGUMENT_INDEX = 2


def build_jit_decorator(*, is_callable_from_python: bool, **options: Any) -> Any:
    """`numba.njit` without reference counting or unused wrappers, which are slow to compile."""
    return numba.njit(
        _nrt=False,
        no_cfunc_wrapper=True,
        no_cpython_wrapper=not is_callable_from_python,
        error_model="numpy",
        **options,
    )


def compile_entry_point(dispatcher: Any, argument_types: tuple[Any, ...]) -> Callable[..., Any]:
    """Returns the compiled function itself, which is valid only while `dispatcher` exists.

    It skips the dispatch on argument types, which takes longer than a small solve.
    """
    return dispatcher.compile(argument_types)


def serialize_compiled_function(data: Any) -> bytes:
    """`pickle.loads` is the inverse."""
    return dumps(data)


class _FunctionCache(FunctionCache):
    def __init__(self, function: Callable[..., Any], open_store: Callable[[str], Any]) -> None:
        super().__init__(function)
        self._cache_file = open_store(self.cache_path)

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full or read-only disk: the next process compiles
            super().save_overload(signature, data)


def enable_disk_cache(dispatcher: Any, open_store: Callable[[str], Any]) -> None:
    """Caches in `open_store(directory)`, which has `load(key)` and `save(key, data)`."""
    with contextlib.suppress(RuntimeError, OSError):  # no cache directory is writable
        dispatcher._cache = _FunctionCache(dispatcher.py_func, open_store)
