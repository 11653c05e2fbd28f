"""Runs TensorFlow: eagerly, as a `tf.function` ("graph"), or under XLA ("compiled")."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from sinkspec.backends.driver import Arrays, Driver, Function

ZERO = tf.UnconnectedGradients.ZERO


class TensorflowDriver(Driver):
    name = "tensorflow"
    engines = ("native", "fused")
    modes = ("eager", "graph", "compiled")
    dtypes = ("float32", "float64", "float16", "bfloat16")
    derivatives = ("reverse", "forward", "second")
    traces = True

    def devices(self) -> list[str]:
        return ["cpu", "cuda"] if tf.config.list_physical_devices("GPU") else ["cpu"]

    def describe_device(self, device: str) -> str:
        if device == "cpu":
            return device
        gpu = tf.config.list_physical_devices("GPU")[0]
        return tf.config.experimental.get_device_details(gpu)["device_name"]

    def to_array(self, host: np.ndarray, dtype: str | None = None, device: str = "cpu") -> Any:
        typed = host.astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False) if dtype else host
        with tf.device("CPU:0" if device == "cpu" else "GPU:0"):
            return tf.identity(typed)

    def device_of(self, array: Any) -> str:
        return "cuda" if "GPU" in array.device else "cpu"

    def wait(self, outputs: Any, device: str = "cpu") -> None:
        if device != "cpu":
            tf.test.experimental.sync_devices()

    def global_state(self) -> dict[str, Any]:
        return {
            "TF32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "NumPy behaviour": hasattr(tf.Tensor, "ravel"),
            "eager functions": tf.config.functions_run_eagerly(),
        }

    def compile(self, function: Callable[..., Any], mode: str) -> Callable[..., Any]:
        if mode == "eager":
            return function
        return tf.function(function, jit_compile=mode == "compiled")

    def reverse(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        def compute_vjp(primals: Arrays, cotangents: Arrays) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(primals)
                outputs = function(*primals)
            gradients = tape.gradient(list(outputs), list(primals), list(cotangents), ZERO)
            # The gradient of a gather is sparse.
            return outputs, tuple(tf.convert_to_tensor(gradient) for gradient in gradients)

        return self.compile(compute_vjp, mode)

    def forward(self, function: Function, mode: str = "eager") -> Callable[[Arrays, Arrays], Any]:
        def compute_jvp(primals: Arrays, tangents: Arrays) -> Any:
            with tf.autodiff.ForwardAccumulator(list(primals), list(tangents)) as accumulator:
                outputs = function(*primals)
            return outputs, accumulator.jvp(outputs, ZERO)

        return self.compile(compute_jvp, mode)

    def second(
        self, function: Function, mode: str = "eager"
    ) -> Callable[[Arrays, Arrays, Arrays], Any]:
        def compute_hvp(primals: Arrays, cotangents: Arrays, tangents: Arrays) -> Any:
            gradients = self.reverse(lambda *x: self.reverse(function)(x, cotangents)[1])
            return gradients(primals, tangents)[1]

        return self.compile(compute_hvp, mode)


DRIVER = TensorflowDriver()
