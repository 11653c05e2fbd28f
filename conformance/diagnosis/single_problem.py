"""Reduces a failing transport call to one problem, on which hypotheses are cheap to test."""

from dataclasses import replace

import numpy as np

from sinkspec.conformance.cases import OperationCall
from sinkspec.conformance.checks.oracle import Oracle
from sinkspec.conformance.checks.transport import MATRIX_AXES
from sinkspec.spec.problem import Problem


def is_degenerate(problem: Problem) -> bool:
    """With a single row or column, many unrelated faults give the same plan."""
    return any((weights > 0).sum(-1).max() < 2 for weights in (problem.a, problem.b))


def find_worst_index(oracle: Oracle, plan: np.ndarray) -> tuple[int, ...]:
    """The batch index of the solvable problem whose plan has the largest error."""
    errors = np.nan_to_num(abs(plan - oracle.reference.plan).sum(MATRIX_AXES), nan=np.inf)
    index = np.unravel_index(np.argmax(np.where(oracle.solvable_mask, errors, -1)), errors.shape)
    return tuple(map(int, index))


def build_problem_oracle(
    oracle: Oracle, plan: np.ndarray, index: tuple[int, ...] = (), **replacements: np.ndarray
) -> Oracle:
    """The oracle for a port's `plan` of the problem at `index`, with another cost, a or b."""
    problem, call = oracle.problem, oracle.call
    arrays = {"cost": problem.given_cost[index], "a": problem.a[index], "b": problem.b[index]}
    options = {"eps": float(problem.eps[index]), "tol": oracle.tol, "sweeps": oracle.sweeps}
    single_call = OperationCall("sinkhorn", arrays | replacements, options, call.dtype, call.traits)
    if (counts := oracle.variant.sweep_counts) is not None and not replacements:
        return Oracle(single_call, replace(oracle.variant, sweep_counts=np.asarray(counts[index])))
    return Oracle(single_call).match_port_outputs({"plan": plan})


def select_worst_problem(oracle: Oracle, plan: np.ndarray) -> tuple[Oracle, np.ndarray]:
    index = find_worst_index(oracle, plan)
    return build_problem_oracle(oracle, plan[index], index), plan[index]
