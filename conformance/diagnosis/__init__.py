"""Finds the likely causes of a failure, by testing hypotheses against the wrong output."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from sinkspec.conformance.checks.families import Family
from sinkspec.conformance.checks.inputs import TestInput
from sinkspec.conformance.checks.results import has_wrong_outputs
from sinkspec.conformance.diagnosis import costs, gradients, losses, shapes, transport
from sinkspec.conformance.execution.protocol import (
    ExecutionRequest,
    ExecutionResult,
    ImplementationHost,
)
from sinkspec.conformance.storage.check_results import DerivativeMode


def diagnose_failure(
    test_input: TestInput,
    request: ExecutionRequest,
    result: ExecutionResult,
    host: ImplementationHost | None,
) -> list[str]:
    """The hypotheses that fit, with the greatest fault first.

    Some need further calls of the port, and so a `host`.
    """
    oracle, outputs, causes = test_input.oracle, result.outputs, list[str]()
    name = oracle.call.primary_output_name
    with np.errstate(all="ignore"):
        if request.derivative_mode != DerivativeMode.VALUES:
            return list(dict.fromkeys(gradients.find_causes(test_input, request, outputs, host)))
        if not has_wrong_outputs(outputs, oracle):
            return []
        if oracle.is_transport:
            causes += transport.find_causes(oracle, request, outputs, host)
        elif oracle.family is Family.PAIRWISE_COST:
            causes += islice(costs.find_causes(oracle, outputs[name]), 1)
        else:
            causes += losses.find_causes(oracle, outputs[name])
        if not causes and name in outputs:
            causes += shapes.find_unit_axis_faults(outputs[name], oracle.expected[name])
    return list(dict.fromkeys(causes))


def count_causes(causes_by_test: Iterable[Sequence[str]]) -> list[tuple[str, int]]:
    """Each cause with the number of tests that it fits, starting with the most important.

    A lesser fault can fit more tests than a greater one, so the causes are ordered by how often
    each is the greatest.
    """
    causes_by_test = list(causes_by_test)
    counts = Counter(cause for causes in causes_by_test for cause in causes)
    first_counts = Counter(causes[0] for causes in causes_by_test if causes)
    return sorted(counts.most_common(), key=lambda item: -first_counts[item[0]])
