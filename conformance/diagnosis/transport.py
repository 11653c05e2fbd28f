"""Combines the hypotheses about the outputs of a transport operation."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.results import has_wrong_outputs
from sinkspec.conformance.checks.transport import VALUE_NAMES, check_convergence_flag
from sinkspec.conformance.diagnosis import plans, shapes, values
from sinkspec.conformance.diagnosis.hypotheses import Fault, compute_relative_error, sort_causes
from sinkspec.conformance.execution.protocol import ExecutionRequest, ImplementationHost
from sinkspec.spec.operations import Arrays


def find_causes(
    oracle: Oracle, request: ExecutionRequest, outputs: Arrays, host: ImplementationHost | None
) -> Iterator[str]:
    if cause := next(shapes.find_misplaced_outputs(oracle, outputs), None):
        yield cause
        return
    wrong_names = [
        name
        for name in ("plan", *VALUE_NAMES)
        if name in outputs and has_wrong_outputs({name: outputs[name]}, oracle)
    ]
    if "plan" in wrong_names:
        faults = plans.find_faults(oracle, request, outputs["plan"], host)
        yield from sort_causes([*faults, *_find_value_faults(oracle, outputs)])
    else:
        for name in wrong_names:
            yield from islice(values.find_causes(oracle, name, outputs[name], "plan" in outputs), 1)
    reference = oracle.reference
    if (
        outputs.get("plan", reference.plan).shape == reference.plan.shape
        and np.shape(outputs.get("converged", True)) in ((), reference.converged.shape)
        and list(check_convergence_flag(outputs, oracle))
    ):
        yield "the port reports converged when it has not"


def _find_value_faults(oracle: Oracle, outputs: Arrays) -> Iterator[Fault]:
    """The faults that the values would have even if the port's own plan were correct."""
    problem, plan = oracle.problem, outputs["plan"]
    if plan.shape == problem.cost.shape:
        for name in filter(outputs.__contains__, VALUE_NAMES):
            size = compute_relative_error(outputs[name], values.compute_value(problem, plan, name))
            for cause in islice(values.find_wrong_formulas(problem, plan, name, outputs[name]), 1):
                yield Fault(size, cause)
