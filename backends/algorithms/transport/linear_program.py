"""The parts of `eps=0` that are array operations. The solver itself is a CPU kernel."""

from typing import Any

from sinkspec.backends.algorithms.engine import Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Primitive, map_arrays
from sinkspec.backends.algorithms.transport.implicit_vjp import SAVED_OUTPUTS, pull_back_solution
from sinkspec.backends.algorithms.transport.postprocess import build_result
from sinkspec.backends.algorithms.transport.preprocess import preprocess_inputs
from sinkspec.backends.algorithms.transport.types import (
    Solution,
    SolveOptions,
    TransportInputs,
    infer_result_specs,
)
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import TRANSPORT_OUTPUTS

LINEAR_PROGRAM = Primitive(
    "linear_program",
    TransportInputs,
    SinkhornResult,
    SolveOptions,
    infer_result_specs,
    pullback=pull_back_solution,
    differentiable_count=sum(spec.is_differentiable for spec in TRANSPORT_OUTPUTS),
    saved_outputs=SAVED_OUTPUTS,
)


def solve_linear_program(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, engine: Engine
) -> SinkhornResult[Any]:
    dtype = xp.get_dtype(inputs.cost)
    if dtype == xp.widest_float:
        return LINEAR_PROGRAM.apply(xp, inputs, options, engine)
    # The linear system of a basic solution's derivatives is a deep tree, which needs the digits.
    wide_inputs = map_arrays(lambda x: xp.astype(x, xp.widest_float), inputs)
    result = LINEAR_PROGRAM.apply(xp, wide_inputs, options, engine)
    pairs = zip(TRANSPORT_OUTPUTS, result, strict=True)
    return SinkhornResult(
        *[xp.astype(y, dtype) if spec.dtype_kind == "float" else y for spec, y in pairs]
    )


def build_unsolved_result(
    xp: Ops, inputs: TransportInputs, options: SolveOptions
) -> SinkhornResult[Any]:
    """The result of problems that are invalid, empty or infeasible."""
    inputs = TransportInputs(inputs.cost, inputs.a, inputs.b)
    inputs = map_arrays(lambda x: xp.astype(x, "float64"), inputs)
    batch = preprocess_inputs(xp, inputs, options._replace(eps=1), may_transpose=False)
    cost, marginals, one = batch.problem
    zero, plan = 0 * one, xp.full_like(cost.to_dense(), 0.0)
    solution = Solution(plan, zero, 0 * marginals.a, 0 * marginals.b, zero, is_infeasible=one > 0)
    return build_result(
        batch._replace(problem=batch.problem._replace(eps=zero)), solution, options.tol
    )
