"""The differences between implementations on the same cases, without the reference."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from sinkspec.conformance.checks.check import compute_absolute_error
from sinkspec.conformance.checks.derivatives import POTENTIAL_NAMES
from sinkspec.conformance.storage.check_results import LargestDifference
from sinkspec.spec.operations import Arrays
from sinkspec.spec.signatures import SIGNATURES


class CaseKey(NamedTuple):
    op: str
    case_name: str
    dtype: str


def compute_relative_difference(left: np.ndarray, right: np.ndarray) -> float:
    """‖left − right‖₁ divided by the larger L1 norm. It is infinite if only one side is finite."""
    if left.shape != right.shape:
        return np.inf
    distance = compute_absolute_error(left, right).sum()
    norm = max(abs(x[np.isfinite(x)]).sum() for x in (left, right))
    return 0.0 if distance == 0 else float(distance / norm) if np.isfinite(distance) else np.inf


def compare_outputs(op: str, left: Arrays, right: Arrays) -> dict[str, float]:
    """Potentials are not compared: they have a gauge, and `tol` does not determine them."""
    return {
        name: compute_relative_difference(left[name], right[name])
        for name in SIGNATURES[op].differentiable_outputs
        if name in left and name in right and name not in POTENTIAL_NAMES
    }


def find_largest_differences(
    outputs: Mapping[str, Mapping[CaseKey, Arrays]],
) -> list[LargestDifference]:
    """One record for each operation, dtype and pair of the implementations in `outputs`."""
    largest: dict[tuple[str, ...], LargestDifference] = {}
    for left, right in combinations(outputs, 2):
        for key in filter(outputs[right].__contains__, outputs[left]):
            group = left, right, key.op, key.dtype
            differences = compare_outputs(key.op, outputs[left][key], outputs[right][key])
            for name, difference in differences.items():
                if group not in largest or difference > (largest[group].difference or 0):
                    largest[group] = LargestDifference(*group, key.case_name, name, difference)
    return list(largest.values())
