"""`align`: transport under the cosine cost between every image and every class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sinkspec.spec import costs, transport
from sinkspec.spec.signatures import SIGNATURES
from sinkspec.spec.transport_gradients import sinkhorn_vjp


def to_transport_arguments(
    visual: ArrayLike,
    text: ArrayLike,
    a: ArrayLike | None = None,
    distance: str = "cosine",
    **options: Any,
) -> dict[str, Any]:
    """The arguments of `sinkhorn`, with batch shape `(B, C)`. A 2-D `a` is one row per image.

    Only the reference has `distance`, for ports that take two point sets.
    """
    SIGNATURES["align"].resolve_sizes({"visual": np.shape(visual), "text": np.shape(text)})
    cost = getattr(costs, f"{distance}_cost")(np.expand_dims(visual, 1), text)
    per_image = a is not None and np.ndim(a) == 2
    return {
        "cost": cost,
        "a": np.asarray(a)[:, None] if per_image else a,
        "eps": SIGNATURES["align"].options["eps"],
    } | options


def align(visual: ArrayLike, text: ArrayLike, **options: Any) -> transport.Result:
    """`visual` is `(B, M, D)` and `text` is `(C, N, D)`; the options are those of `sinkhorn`."""
    return transport.sinkhorn(**to_transport_arguments(visual, text, **options))


def align_vjp(
    cotangents: Mapping[str, np.ndarray], visual: ArrayLike, text: ArrayLike, **options: Any
) -> costs.Gradients:
    gradients = sinkhorn_vjp(cotangents, **to_transport_arguments(visual, text, **options))
    cost_vjp = getattr(costs, f"{options.get('distance', 'cosine')}_cost_vjp")
    features = cost_vjp(gradients.pop("cost"), np.expand_dims(visual, 1), text)
    if "a" in gradients:
        gradients["a"] = gradients["a"].reshape(np.shape(options["a"]))
    return {"visual": features["f"][:, 0], "text": features["g"]} | gradients
