"""Each private TensorFlow API still behaves as sinkspec assumes."""

import numpy as np
import pytest
import tensorflow as tf

from sinkspec.backends.algorithms.autograph import disable_autograph, unwrap_autograph_error
from sinkspec.backends.tensorflow import compat


def test_is_saving_model(tmp_path):
    module = tf.Module()
    module.is_saving = tf.function(lambda: tf.constant(compat.is_saving_model()), [])
    assert not module.is_saving()
    tf.saved_model.save(module, tmp_path)
    assert tf.saved_model.load(tmp_path).is_saving()


def test_is_compiling_with_xla():
    for jit_compile in (False, True):
        function = tf.function(lambda: compat.is_compiling_with_xla(), jit_compile=jit_compile)
        assert bool(function()) == jit_compile


def test_copy_to_eager_tensor():
    array = np.float32([1, 2])
    tensor = compat.copy_to_eager_tensor(array)
    array[0] = 3
    assert (tensor.dtype, tensor.numpy().tolist()) == (tf.float32, [1, 2])


def test_is_recording_and_stop_recording():
    x = tf.constant(1.0)
    assert not compat.is_recording()
    for recorder in (tf.GradientTape(), tf.autodiff.ForwardAccumulator(x, x)):
        with recorder:
            assert compat.is_recording()
            with compat.stop_recording():
                assert not compat.is_recording()


def test_record_operation():
    x, y = tf.constant(1.0), tf.constant(5.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        compat.record_operation(y, [x], lambda cotangent: [3 * cotangent])
    assert tape.gradient(y, x) == 3


def test_disable_autograph():
    def get_sign(x):
        if x > 0:  # a graph can branch on a tensor only if AutoGraph has rewritten this
            return 1
        return -1

    assert tf.function(lambda x: get_sign(x))(tf.constant(2)) == 1
    disable_autograph(get_sign)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(lambda x: get_sign(x))(tf.constant(2))


def test_unwrap_autograph_error():
    def raise_error():
        raise NotImplementedError("original")

    with pytest.raises(NotImplementedError, match="in user code") as caught:
        tf.function(raise_error)()
    assert str(unwrap_autograph_error(caught.value)) == "original"
