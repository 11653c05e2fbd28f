"""Explains a wrong plan by undoing one fault after another.

The layout, the kernel, the marginals and the iteration each leave a trace that the later ones do
not change, so faults in several of them can be named together.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sinkspec.conformance.checks.families import Family
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.results import has_wrong_outputs
from sinkspec.conformance.diagnosis import iteration
from sinkspec.conformance.diagnosis.gibbs_kernel import fit_kernel
from sinkspec.conformance.diagnosis.hypotheses import Fault, compute_relative_error
from sinkspec.conformance.diagnosis.marginals import fit_marginals
from sinkspec.conformance.diagnosis.single_problem import (
    build_problem_oracle,
    find_worst_index,
    is_degenerate,
)
from sinkspec.conformance.execution.protocol import ExecutionRequest, ImplementationHost
from sinkspec.spec.arrays import to_float64


class _Explanation(NamedTuple):
    faults: list[Fault]
    is_complete: bool
    """Whether the kernel and the marginals were both identified."""


def find_faults(
    oracle: Oracle, request: ExecutionRequest, plan: np.ndarray, host: ImplementationHost | None
) -> list[Fault]:
    if not oracle.solvable_mask.any():
        return []
    has_right_shape = plan.shape == oracle.reference.plan.shape
    if has_right_shape and host and _depends_on_batch(oracle, request, plan, host):
        return [Fault(np.inf, "the result depends on the other problems in the batch")]
    if oracle.has_unsolvable_problem:
        return []
    faults: list[Fault] = []
    for layout_causes, candidate in _undo_layouts(plan):
        is_plausible = np.isfinite(candidate).all() and candidate.any() and (candidate >= 0).all()
        if candidate.shape != oracle.reference.plan.shape or not is_plausible:
            continue
        explanation = _explain_plan(oracle, candidate)
        found = [*(Fault(np.inf, cause) for cause in layout_causes), *explanation.faults]
        if len(found) > 1 and is_degenerate(oracle.problem):
            continue
        if explanation.is_complete:
            return found
        if not layout_causes:
            faults = found
    if has_right_shape and (not np.isfinite(plan).all() or not plan.any()):
        if not oracle.problem.allowed_pairs.all():
            return [Fault(np.inf, "zero weights or infinite costs turn into NaN")]
        if iteration.is_kernel_out_of_range(oracle) or oracle.call.dtype == "float16":
            return [Fault(np.inf, iteration.KERNEL_OUT_OF_RANGE)]
    return faults


def _undo_layouts(plan: np.ndarray) -> Iterator[tuple[list[str], np.ndarray]]:
    causes = []
    if (plan < 0).any():
        causes, plan = ["the port returns the logarithm of the plan"], np.exp(plan)
    yield causes, plan
    if plan.ndim >= 2:
        yield [*causes, "the plan is transposed"], plan.mT
    if plan.ndim == 4:
        yield [*causes, "images and classes are swapped"], plan.swapaxes(0, 1)


def _explain_plan(batch_oracle: Oracle, plans: np.ndarray) -> _Explanation:
    if not has_wrong_outputs({"plan": plans}, batch_oracle):
        return _Explanation([], is_complete=True)
    index, call, faults = find_worst_index(batch_oracle, plans), batch_oracle.call, []
    plan, features = plans[index], []
    oracle = build_problem_oracle(batch_oracle, plan, index)
    if batch_oracle.family is Family.FEATURE_TRANSPORT:
        names = call.signature.required_names
        features = [to_float64(call.arrays[name][i]) for name, i in zip(names, index, strict=True)]

    kernel = fit_kernel(oracle, plan, batch_oracle.cost_op, features)
    if kernel.cost is not None:
        corrected = build_problem_oracle(oracle, plan, cost=kernel.cost)
        size = compute_relative_error(corrected.reference.plan, oracle.reference.plan)
        oracle, faults = corrected, [Fault(size, kernel.cause)]
    if kernel.is_identified and not has_wrong_outputs({"plan": plan}, oracle):
        return _Explanation(faults, is_complete=True)
    if kernel.is_identified and (others := iteration.find_other_iteration(oracle, plan)):
        return _Explanation(faults + others, is_complete=True)

    marginals = fit_marginals(oracle.problem, plan)
    is_complete = kernel.is_identified and marginals is not None
    # Without a known kernel, some combination of faults fits any constant matrix.
    if marginals and marginals.faults and (is_complete or len(marginals.faults) == 1):
        plan, faults = marginals.plan, faults + marginals.faults
        oracle = build_problem_oracle(oracle, plan, a=marginals.a, b=marginals.b)
        if not has_wrong_outputs({"plan": plan}, oracle):
            return _Explanation(faults, is_complete)
        if others := iteration.find_other_iteration(oracle, plan):
            return _Explanation(faults + others, is_complete)
    inaccuracies = list(iteration.find_inaccuracies(oracle, plan, kernel.is_identified))
    return _Explanation(faults + inaccuracies, is_complete)


def _depends_on_batch(
    oracle: Oracle, request: ExecutionRequest, plan: np.ndarray, host: ImplementationHost
) -> bool:
    """Solves the problem with the largest error again, in a batch of copies of itself."""
    if oracle.family is not Family.COST_TRANSPORT or plan.ndim != 3:
        return False
    (index,) = find_worst_index(oracle, plan)
    repeated_request = replace(request, call=request.call.repeat_problem(index))
    repeated = host.execute_request(repeated_request).outputs.get("plan")
    if repeated is None or repeated.shape != plan.shape or not np.isfinite(repeated).all():
        return False
    change = compute_relative_error(plan[index], repeated[index])
    return change > oracle.transport_bounds.plan[index] / 2
