"""Hypotheses about outputs of the wrong shape."""

from collections.abc import Iterator

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.spec.operations import Arrays


def find_misplaced_outputs(oracle: Oracle, outputs: Arrays) -> Iterator[str]:
    """Tests whether what a transport port returned first, and so as its plan, is something else."""
    expected = oracle.reference
    if "plan" not in outputs or (shape := outputs["plan"].shape) == expected.plan.shape:
        return
    if shape in ((), (1,), expected.transport_cost.shape):
        first_output = "a value"
    elif shape == expected.f.shape and len(outputs) > 1:
        first_output = "a potential or a scaling"
    else:
        return
    if any(output.shape == expected.plan.shape for output in outputs.values()):
        yield f"the port returns {first_output} before the plan; the plan must be first"
    else:
        yield f"the port returns {first_output}, and no plan"


def find_unit_axis_faults(actual: np.ndarray, expected: np.ndarray) -> Iterator[str]:
    if actual.ndim != expected.ndim and actual.squeeze().shape == expected.squeeze().shape:
        if actual.ndim < expected.ndim:
            yield "an axis of size 1 is dropped, as by squeeze() without an axis"
        else:
            yield "the output has an extra axis of size 1"
    elif 1 in expected.shape and actual.size > expected.size > 0:
        yield "an axis of size 1 is broadcast against another, as after squeeze() without an axis"
