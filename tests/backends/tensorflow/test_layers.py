from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import sinkspec
from sinkspec.backends.tensorflow import layers


def draw_array(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).random(shape, dtype)


@keras.saving.register_keras_serializable("tests")
def set_distance(f, g):
    return sinkspec.sinkhorn(sinkspec.cosine_cost(f, g), eps=0.2).transport_cost


def test_default_reduction_divides_by_batch_size():
    x, y = draw_array(2, 5, 3)
    loss = layers.DistanceRatioLoss()(np.zeros(5), np.stack([x, y], 1))
    np.testing.assert_allclose(loss, sinkspec.distance_ratio_loss(x, y), rtol=1e-6)


def test_sample_weights():
    triplets, weights = draw_array(5, 3, 4), draw_array(5)
    each = sinkspec.triplet_loss(*triplets.swapaxes(0, 1), distance="cosine", reduction="none")
    loss = layers.TripletLoss("cosine", reduction="sum")(np.zeros(5), triplets, weights)
    np.testing.assert_allclose(loss, each @ weights, rtol=1e-6)


def test_unstacked_predictions_are_rejected():
    with pytest.raises(ValueError, match=r"stack anchor, positive, negative .* \(5, 4\)"):
        layers.TripletLoss()(np.zeros(5), draw_array(5, 4))


@pytest.mark.parametrize(("policy", "dtype"), [("mixed_float16", "float32"), (None, "float64")])
def test_dtype_policy_does_not_narrow_inputs(policy, dtype):
    cost = draw_array(2, 4, 3, dtype=dtype)
    plan = layers.Sinkhorn(0.1, dtype=policy)(cost).plan.numpy()
    np.testing.assert_array_equal(plan, sinkspec.sinkhorn(cost, eps=0.1).plan, strict=True)


def test_align_takes_weights_and_options():
    visual, text, a = draw_array(2, 4, 6), draw_array(3, 2, 6), np.float32([0.1, 0.2, 0.3, 0.4])
    result = layers.Align(0.05, sweeps=2)(visual, text, a)
    expected = sinkspec.align(visual, text, a, eps=0.05, sweeps=2)
    np.testing.assert_allclose(result.plan, expected.plan, atol=1e-6)


def test_model_trains_saves_and_loads(tmp_path):
    inputs = keras.Input((3, 4, 6))
    features = keras.layers.Dense(5, kernel_initializer=keras.initializers.HeNormal(0))(inputs)
    model = keras.Model(inputs, layers.Sinkhorn(0.7, sweeps=2)(features).plan)
    model.compile(keras.optimizers.Adam(0.02), layers.TripletLoss(set_distance))
    data = draw_array(8, 3, 4, 6), np.zeros(8)
    losses = model.fit(*data, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.loss.distance is set_distance
    np.testing.assert_array_equal(loaded(data[0]), model(data[0]))


@pytest.mark.parametrize(
    "original",
    [
        layers.DistanceRatioLoss(reduction="sum"),
        layers.TripletLoss("cosine"),
        layers.Align(0.3, tol=1e-3, max_iter=7, grad="fixed_plan", engine="native"),
    ],
)
def test_options_round_trip_through_serialization(original):
    copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(original))
    assert type(copy) is type(original)
    for name in ("reduction", "distance", "options"):
        assert getattr(copy, name, None) == getattr(original, name, None)


def test_model_exports_as_saved_model(tmp_path):
    inputs = keras.Input((4, 3))
    model = keras.Model(inputs, layers.Sinkhorn(0.2)(inputs).plan)
    model.export(tmp_path, verbose=False)
    cost = draw_array(7, 4, 3)
    served = tf.saved_model.load(tmp_path).serve(cost)
    np.testing.assert_allclose(served, sinkspec.sinkhorn(cost, eps=0.2).plan, atol=1e-4)


@pytest.mark.parametrize(
    ("file_name", "loss_type"),
    [("triplet", layers.TripletLoss), ("distance_ratio", layers.DistanceRatioLoss)],
)
def test_model_saved_by_version_0_2_0_loads(file_name, loss_type):
    path = Path(__file__).with_name("data") / f"{file_name}_version_0_2_0.keras"
    model, visual, text = keras.saving.load_model(path), draw_array(2, 4, 6), draw_array(3, 2, 6)
    cost = sinkspec.align(visual, text, eps=0.05, sweeps=2, grad="fixed_plan").transport_cost
    expected = sinkspec.sinkhorn(cost, eps=0.3, tol=1e-5, max_iter=500).plan
    np.testing.assert_allclose(model([visual, text]), expected, atol=1e-5)
    assert (type(model.loss), model.loss.reduction) == (loss_type, "sum")
    assert getattr(model.loss, "distance", "cosine") == "cosine"
