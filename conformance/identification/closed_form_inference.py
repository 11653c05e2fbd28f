"""Infers the options of a loss, or the orientation of a cost, by comparison with the reference."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.diagnosis.hypotheses import compute_relative_error
from sinkspec.conformance.identification.probe_inputs import (
    build_closed_form_call,
    get_port_batch_shape,
)
from sinkspec.conformance.identification.prober import Evidence, Inference, Prober
from sinkspec.conformance.storage.convention import Convention, Returns
from sinkspec.spec import rules

MAX_NEAR_ERROR = 1e-3
_LOSS_BATCH_SHAPE, _LOSS_TABLE_SHAPE = (7,), (4, 3)
# Distances of up to 3, which satisfy any usual margin, while softplus is far from rounding to 0.
_HINGE_PROBE_NORM = 1.5


def is_loss(convention: Convention) -> bool:
    return "reduction" in convention.signature.options


def _iterate_option_hypotheses(candidate: Convention) -> Iterator[Convention]:
    if not is_loss(candidate):
        yield from (replace(candidate, returns=Returns(transposed=x)) for x in (False, True))
        return
    distances = rules.DISTANCES if candidate.op == "triplet_loss" else (None,)
    for distance, reduction in product(distances, rules.REDUCTIONS):
        yield replace(candidate, distance=distance, reduction=reduction)


def infer_closed_form(prober: Prober, candidate: Convention, dtype: str) -> Inference | None:
    """None if the port returns nothing with the shape of the result."""
    batch_shape = _LOSS_BATCH_SHAPE if is_loss(candidate) else get_port_batch_shape(candidate)
    returned = prober.call_port(candidate, build_closed_form_call(candidate, dtype, batch_shape))
    name, fits = candidate.signature.outputs[0].name, []
    for convention in _iterate_option_hypotheses(candidate) if returned else ():
        expected = Oracle(build_closed_form_call(convention, dtype, batch_shape)).expected[name]
        expected = expected.mT if convention.returns.transposed else expected
        for key, item in returned.items.items() if returned else ():
            if item is not None and item.shape == expected.shape and returned:
                returns = replace(convention.returns, outputs=returned.declare_outputs({key: name}))
                fits.append(
                    (compute_relative_error(item, expected), replace(convention, returns=returns))
                )
    if not fits:
        return None
    error, best = min(fits, key=lambda fit: fit[0])
    if error < MAX_NEAR_ERROR:
        return Inference(best, dtype, Evidence.NEAR)
    nearest = fits[0][1]
    causes = list(_detect_hinge(prober, nearest, dtype)) if is_loss(nearest) else []
    return Inference(nearest, dtype, Evidence.EXPLAINED if causes else Evidence.HAS_SHAPE, causes)


def _detect_hinge(prober: Prober, convention: Convention, dtype: str) -> Iterator[str]:
    """Only a hinge is exactly 0 on an easy triplet. Its value on a tie is its margin."""
    call = build_closed_form_call(convention, dtype, (1,))
    first = next(iter(call.arrays.values()))
    anchor = _HINGE_PROBE_NORM * first / np.linalg.norm(first)

    def compute_loss(positive: float, negative: float) -> float:
        """The samples are these multiples of the anchor."""
        arrays = {"x": abs(anchor * (1 - positive)), "y": abs(anchor * (1 - negative))}
        if convention.op == "triplet_loss":
            arrays = {
                "anchor": anchor,
                "positive": positive * anchor,
                "negative": negative * anchor,
            }
        loss = prober.execute_call(convention, call.replace_arrays(**arrays)).outputs.get("loss")
        return np.nan if loss is None else float(loss.sum())

    if compute_loss(0.99, -1) == 0 and compute_loss(-1, 0.99) > 0:
        margin = round(compute_loss(-1, -1), 4)
        yield (
            f"the loss is a hinge loss, max(0, d⁺ − d⁻ + {margin:g}), and not the distance-ratio "
            "loss, softplus(d⁺ − d⁻)"
        )


def infer_loss_batch_axes(prober: Prober, inference: Inference) -> Convention:
    """Several batch axes are in the domain if the port reduces them as sinkspec can."""
    convention = inference.convention
    reductions = [convention.reduction, *["mean"] * (convention.reduction == "batchmean")]
    for reduction in reductions:
        trial = replace(
            convention, reduction=reduction, domain=replace(convention.domain, batch="any")
        )
        call = build_closed_form_call(trial, inference.dtype, _LOSS_TABLE_SHAPE)
        loss = prober.execute_call(trial, call).outputs.get("loss")
        if (
            loss is not None
            and compute_relative_error(loss, Oracle(call).expected["loss"]) < MAX_NEAR_ERROR
        ):
            return trial
    return convention
