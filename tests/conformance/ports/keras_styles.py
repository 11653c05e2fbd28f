"""A Keras layer in the style of published code."""

import keras
import tensorflow as tf


class TripletLoss(keras.layers.Layer):
    def call(self, inputs):
        anchor, positive, negative = inputs
        near, far = (tf.norm(anchor - x, axis=-1) for x in (positive, negative))
        return tf.nn.softplus(near - far)
