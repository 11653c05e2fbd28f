"""GeomLoss's `ot.solve`, on PyTorch."""

from typing import Any

import torch
from geomloss import ot

from sinkspec.conformance.adapters import convert_kl_value

# GeomLoss has no default iteration count and no stopping rule. This is POT's limit.
_MAX_ITER = 1000


def solve(cost: Any, a: Any, b: Any, eps: float) -> dict[str, Any]:
    result = ot.solve(cost, reg=eps, a=a, b=b, max_iter=_MAX_ITER)
    return {"plan": result.plan, "objective": convert_kl_value(result.value, a, b, eps, torch)}
