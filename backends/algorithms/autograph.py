"""The uses of AutoGraph's private attributes. This module does not import TensorFlow."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def disable_autograph(function: Function) -> Function:
    """Inside `tf.function`, `function` and all that it calls run as plain Python.

    The attribute is private to TensorFlow, whose `do_not_convert` sets it on a wrapper.
    """
    vars(function)["autograph_info__"] = None
    return function


def unwrap_autograph_error(error: BaseException) -> BaseException:
    """The original of an error that AutoGraph copied, with a traceback before its message."""
    while type(error.__context__) is type(error) and hasattr(error, "ag_error_metadata"):
        error = error.__context__
    return error
