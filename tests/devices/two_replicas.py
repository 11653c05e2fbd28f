"""TensorFlow on two logical CPUs. Prints, as JSON, what it finds."""

import json
from unittest import mock

import numpy as np
import tensorflow as tf

import sinkspec
from sinkspec.backends import numpy as numpy_backend
from sinkspec.backends.tensorflow import OPS

configurations = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], configurations
)
rng = np.random.default_rng(0)


def measure_mirrored_error(wrap, engine):
    """The gradient in shared prompts, with three images on one replica and two on the other."""
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    visual, text = rng.normal(size=(5, 6, 4)), rng.normal(size=(2, 3, 4))
    with strategy.scope():
        prompts = tf.Variable(text)
    images = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(visual, [3])[context.replica_id_in_sync_group])
    )

    def run_step(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(sinkspec.align(images, prompts, engine=engine).transport_cost)
        return tape.gradient(loss, prompts)

    gradient = wrap(lambda: strategy.reduce("SUM", strategy.run(run_step, (images,)), None))()
    expected = numpy_backend.align_vjp(visual, text, engine="native")[1](transport_cost=1.0).text
    return abs(gradient.numpy() - expected).max() / abs(expected).max()


def list_product_dtypes(gpus):
    """The dtypes of the matrix products in the graph of a training step."""

    def run_step(visual, text):
        loss = sinkspec.align(visual, text, sweeps=1).transport_cost
        return tf.gradients([loss, OPS.solve(visual, text)], [visual, text])

    with mock.patch.object(tf.config, "get_visible_devices", return_value=gpus):
        graph = tf.function(run_step).get_concrete_function(*[tf.TensorSpec((2, 3, 3))] * 2).graph
    return sorted({op.inputs[0].dtype.name for op in graph.get_operations() if "MatMul" in op.type})


if __name__ == "__main__":
    report = {
        "errors": {
            "eager": measure_mirrored_error(lambda f: f, "native"),
            "graph": measure_mirrored_error(tf.function, "auto"),
        },
        "products": {"cpu": list_product_dtypes([]), "gpu": list_product_dtypes(["GPU:0"])},
        "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
    }
    print("findings:", json.dumps(report))
