"""Every use of a private TensorFlow API, apart from `algorithms.autograph`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context


def is_saving_model() -> bool:
    """Whether the current function is being traced for a SavedModel."""
    return save_context.in_save_context()


def is_compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def copy_to_eager_tensor(x: np.ndarray) -> Any:
    """`tf.constant`, in a tenth of the time."""
    return tf.__internal__.EagerTensor(x, "")


def is_recording() -> bool:
    """Whether a `GradientTape` or a `ForwardAccumulator` is active."""
    return record.could_possibly_record()


def stop_recording() -> AbstractContextManager[Any]:
    """Pauses every active tape and accumulator."""
    return record.stop_recording()


def record_operation(output: Any, inputs: Sequence[Any], gradient: Callable[..., Any]) -> None:
    """Tells every active tape and accumulator how `output` depends on `inputs`."""
    record.record_operation("Sinkspec", [output], inputs, gradient)
