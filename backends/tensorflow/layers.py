"""The operations as Keras losses and layers. Import this module before loading a saved model."""

from typing import Any

import keras
import tensorflow as tf

from sinkspec.backends import tensorflow as backend
from sinkspec.backends.algorithms.operations import Distance, EngineName
from sinkspec.spec import rules
from sinkspec.spec.result import SinkhornResult

__all__ = ["Align", "DistanceRatioLoss", "Sinkhorn", "TripletLoss"]

if keras.backend.backend() != "tensorflow":
    raise ImportError(f"these layers need KERAS_BACKEND=tensorflow, got {keras.backend.backend()}")

_serializable = keras.saving.register_keras_serializable("sinkspec")


def _unstack_predictions(y_pred: Any, *names: str) -> list[Any]:
    if not tf.is_tensor(y_pred) or len(y_pred.shape) < 2 or y_pred.shape[1] != len(names):
        description = f"shape {y_pred.shape}" if tf.is_tensor(y_pred) else type(y_pred).__name__
        raise ValueError(f"y_pred must stack {', '.join(names)} along axis 1, got {description}")
    return tf.unstack(y_pred, axis=1)


def _sum_per_sample(losses: Any) -> Any:
    """Keras then divides by the batch size, which makes its default sinkspec's "batchmean"."""
    return tf.reduce_sum(losses, list(range(1, len(losses.shape))))


@_serializable
class DistanceRatioLoss(keras.losses.Loss):
    """`sinkspec.distance_ratio_loss` of `y_pred = stack([x, y], axis=1)`; `y_true` is unused."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        x, y = _unstack_predictions(y_pred, "x", "y")
        return _sum_per_sample(backend.distance_ratio_loss(x, y, reduction="none"))


@_serializable
class TripletLoss(keras.losses.Loss):
    """`sinkspec.triplet_loss` of `y_pred = stack([anchor, positive, negative], axis=1)`.

    `y_true` is unused. To be saved, a callable `distance` must be registered with Keras.
    """

    def __init__(self, distance: Distance = "euclidean", **kwargs: Any) -> None:
        if not callable(distance):
            rules.check_choice("distance", distance, rules.DISTANCES)
        super().__init__(**kwargs)
        self.distance = distance

    def call(self, y_true: Any, y_pred: Any) -> Any:
        triplet = _unstack_predictions(y_pred, "anchor", "positive", "negative")
        return _sum_per_sample(
            backend.triplet_loss(*triplet, distance=self.distance, reduction="none")
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "distance": keras.saving.serialize_keras_object(self.distance)
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TripletLoss":
        distance = keras.saving.deserialize_keras_object(config["distance"])
        return cls(**config | {"distance": distance})


class _Transport(keras.layers.Layer):
    def __init__(
        self,
        eps: float,
        *,
        tol: float | None = None,
        max_iter: int | None = None,
        sweeps: int | None = None,
        grad: str = "exact",
        engine: EngineName = "auto",
        **kwargs: Any,
    ) -> None:
        # Autocast would narrow the inputs to the policy's dtype.
        super().__init__(**kwargs | {"autocast": False})
        limits = {"tol": tol, "max_iter": max_iter, "sweeps": sweeps}
        eps = rules.check_nonnegative("eps", eps)
        self.options: dict[str, Any] = {"eps": eps, **limits, "grad": grad, "engine": engine}
        self.supports_jit = eps > 0 and engine != "fused"  # XLA cannot call the host

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.options


@_serializable
class Sinkhorn(_Transport):
    """`sinkspec.sinkhorn`: `Sinkhorn(eps=0.1)(cost, a, b).plan`."""

    def call(self, cost: Any, a: Any = None, b: Any = None) -> SinkhornResult[Any]:
        return backend.sinkhorn(cost, a, b, **self.options)


@_serializable
class Align(_Transport):
    """`sinkspec.align`: `Align()(visual, text).transport_cost`, of shape `(B, C)`."""

    def __init__(self, eps: float = 0.1, **kwargs: Any) -> None:
        super().__init__(eps, **kwargs)

    def call(self, visual: Any, text: Any, a: Any = None, b: Any = None) -> SinkhornResult[Any]:
        return backend.align(visual, text, a, b, **self.options)
