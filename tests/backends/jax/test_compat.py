"""Each private or experimental JAX API still behaves as `compat` assumes."""

import jax
import jax.numpy as jnp
import numpy as np

from sinkspec.backends.jax import compat

X = np.float32([1, 2])


def test_get_concrete_value():
    observed = []

    def compute_sum(x):
        observed.append(compat.get_concrete_value(x))
        return x.sum()

    for transform in (lambda function: function, jax.grad, jax.jit, jax.vmap):
        transform(compute_sum)(jnp.asarray(X))
    assert [x if x is None else x.tolist() for x in observed] == [[1, 2], [1, 2], None, None]


def test_is_x64_enabled_globally():
    with jax.enable_x64(True):
        assert not compat.is_x64_enabled_globally()
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.enable_x64(False):
            assert compat.is_x64_enabled_globally()
    finally:
        jax.config.update("jax_enable_x64", False)


def test_call_with_buffers():
    def write_double(context, outputs, x):
        np.asarray(outputs[0])[...] = 2 * np.asarray(x)

    def compute_double(x):
        return compat.call_with_buffers(write_double, [jax.ShapeDtypeStruct(x.shape, x.dtype)], x)

    with jax.default_device(jax.devices("cpu")[0]):
        assert jax.jit(jax.vmap(compute_double))(X)[0].tolist() == [2, 4]


def test_define_linear_primitive():
    # The transpose has another factor than the map, to show which of the two ran.
    bind = compat.define_linear_primitive(
        "test_scale", lambda x: [2 * x], lambda x: [x], lambda cotangents, x: [3 * cotangents[0]]
    )

    def scale_array(x):
        return bind(x)[0]

    assert jax.jit(jax.vmap(scale_array))(X).tolist() == [2, 4]
    assert jax.jvp(scale_array, (X,), (X,))[1].tolist() == [2, 4]
    assert jax.linear_transpose(scale_array, X)(X)[0].tolist() == [3, 6]
