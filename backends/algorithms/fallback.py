"""Recomputes the items of a batch that a kernel rejected or could not finish."""

import logging
from collections.abc import Callable
from typing import Any

from sinkspec.backends.algorithms.primitive import Array, Record, map_arrays

logger = logging.getLogger("sinkspec")


def run_fallback(
    xp: Any,
    mask: Array,
    function: Callable[..., Record],
    inputs: Record,
    outputs: Record,
    options: Any,
    reason: str,
) -> None:
    """Overwrites the items of `outputs` that `mask` selects with `function(xp, inputs, options)`.

    `mask` has the batch shape. `reason` says what those items are, for the debug log.
    """
    if not mask.any():
        return
    if logger.isEnabledFor(logging.DEBUG):  # counting would wait for a GPU
        logger.debug("fallback for %d of %d %s", int(mask.sum()), len(mask.reshape(-1)), reason)
    results = xp.call_eagerly(function, map_arrays(lambda x: x[mask], inputs), options)
    for name, output in zip(outputs._fields, outputs, strict=True):
        if (result := getattr(results, name)) is not None:
            output[mask] = result.reshape(-1, *output.shape[mask.ndim :])
