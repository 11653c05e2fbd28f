"""The operations as `torch.nn` modules, which hold their options."""

from typing import Any

import torch

from sinkspec.backends import torch as backend
from sinkspec.backends.algorithms.operations import Distance, EngineName, Reduction
from sinkspec.backends.torch import compat
from sinkspec.spec import rules
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import SIGNATURES

__all__ = ["Align", "DistanceRatioLoss", "Sinkhorn", "TripletLoss"]

Result = SinkhornResult[torch.Tensor]

compat.register_named_tuple(SinkhornResult, "sinkspec.SinkhornResult")


class _Layer(torch.nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._names = tuple(options)
        for name, value in options.items():
            # As attributes, a parameter or a module is trained, and a tensor follows `.to()`.
            if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _get_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        options = self._get_options().items()
        return ", ".join(f"{k}={v!r}" for k, v in options if isinstance(v, str | int | float))


class DistanceRatioLoss(_Layer):
    """`sinkspec.distance_ratio_loss`: softplus(x − y), reduced."""

    def __init__(self, reduction: Reduction = "batchmean", *, engine: EngineName = "auto") -> None:
        rules.check_choice("reduction", reduction, rules.REDUCTIONS)
        super().__init__(reduction=reduction, engine=engine)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return backend.distance_ratio_loss(x, y, **self._get_options())


class TripletLoss(_Layer):
    """`sinkspec.triplet_loss`. A `distance` that is a module becomes a submodule."""

    def __init__(
        self,
        distance: Distance = "euclidean",
        reduction: Reduction = "batchmean",
        *,
        engine: EngineName = "auto",
    ) -> None:
        if not callable(distance):
            rules.check_choice("distance", distance, rules.DISTANCES)
        rules.check_choice("reduction", reduction, rules.REDUCTIONS)
        super().__init__(distance=distance, reduction=reduction, engine=engine)

    def forward(
        self, anchor: torch.Tensor, positive: torch.Tensor, negative: torch.Tensor
    ) -> torch.Tensor:
        return backend.triplet_loss(anchor, positive, negative, **self._get_options())


class _Transport(_Layer):
    def __init__(self, eps: float | torch.Tensor, **options: Any) -> None:
        known = list(SIGNATURES["sinkhorn"].options)
        for name in options:
            rules.check_choice("an option's name", name, known)
        super().__init__(eps=eps, **options)


class Sinkhorn(_Transport):
    """`sinkspec.sinkhorn`. Give `eps` as a `torch.nn.Parameter` to learn it.

    >>> Sinkhorn(eps=0.5)(1 - torch.eye(2)).plan.round(decimals=2)
    tensor([[0.4400, 0.0600],
            [0.0600, 0.4400]])
    """

    def forward(self, cost: torch.Tensor, a: Any = None, b: Any = None, init: Any = None) -> Result:
        return backend.sinkhorn(cost, a, b, init=init, **self._get_options())


class Align(_Transport):
    """`sinkspec.align`: each image `(B, M, D)` with each class `(C, N, D)`."""

    def __init__(self, eps: float | torch.Tensor = 0.1, **options: Any) -> None:
        super().__init__(eps, **options)

    def forward(
        self,
        visual: torch.Tensor,
        text: torch.Tensor,
        a: Any = None,
        b: Any = None,
        init: Any = None,
    ) -> Result:
        return backend.align(visual, text, a, b, init=init, **self._get_options())
