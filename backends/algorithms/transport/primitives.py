"""Selects the primitive that solves and differentiates a transport call."""

from dataclasses import replace
from typing import Any

from sinkspec.backends.algorithms.broadcasting import broadcast_batches
from sinkspec.backends.algorithms.control_flow import Algorithm
from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.metric.pairwise import compute_alignment_cost
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Primitive
from sinkspec.backends.algorithms.transport import fixed_sweeps_vjp
from sinkspec.backends.algorithms.transport.linear_program import (
    LINEAR_PROGRAM,
    solve_linear_program,
)
from sinkspec.backends.algorithms.transport.solve import solve_chunk, solve_natively
from sinkspec.backends.algorithms.transport.types import AlignInputs, SolveOptions, TransportInputs
from sinkspec.spec.result import SinkhornResult
from sinkspec.spec.signatures import SIGNATURES


def _specialize_options(options: SolveOptions, tangents: TransportInputs) -> SolveOptions:
    has_weight_tangents = tangents.a is not None or tangents.b is not None
    return options if has_weight_tangents else options._replace(weight_gradients=False)


# It has the records and the implicit derivative of the linear program.
SINKHORN = replace(
    LINEAR_PROGRAM,
    name="sinkhorn",
    native=solve_natively,
    dynamic_option="eps",
    specialize_options=_specialize_options,
)
# The same solve with `sweeps`, whose derivative is that of the sweeps and not of their limit.
FIXED_SWEEPS = replace(
    SINKHORN,
    name="sweeps",
    variant_of=SINKHORN,
    pullback=fixed_sweeps_vjp.pull_back_sweeps,
    specialize_options=None,
    differentiable_native=solve_chunk,
    has_gradient_kernel=fixed_sweeps_vjp.has_gradient_kernel,
)


def select_primitive(options: SolveOptions) -> Primitive:
    if options.eps == 0:
        return LINEAR_PROGRAM
    return SINKHORN if options.sweeps is None or options.fixed_plan else FIXED_SWEEPS


def broadcast_inputs(xp: Ops, inputs: TransportInputs) -> TransportInputs:
    return broadcast_batches(xp, SIGNATURES["sinkhorn"], inputs)


def solve_transport(
    xp: Ops, inputs: TransportInputs, options: SolveOptions, engine: Engine
) -> SinkhornResult[Any]:
    if (inputs.a is not None or inputs.b is not None) and not xp.tracks([inputs.a, inputs.b]):
        options = options._replace(weight_gradients=False)
    inputs, primitive = broadcast_inputs(xp, inputs), select_primitive(options)
    if primitive is LINEAR_PROGRAM:
        result = solve_linear_program(xp, inputs, options, engine)
    elif primitive is FIXED_SWEEPS and not engine.is_fused:
        result = solve_chunk(xp, inputs, options)  # the framework differentiates the sweeps
    else:
        result = primitive.apply(xp, inputs, options, engine)
    if not options.fixed_plan:
        return result
    return result._replace(
        plan=xp.detach(result.plan), f=xp.detach(result.f), g=xp.detach(result.g)
    )


def _solve_alignment(
    xp: Ops, inputs: AlignInputs, options: SolveOptions, engine: Engine
) -> SinkhornResult[Any]:
    # The features are much larger than the cost, so they are not worth copying to a kernel.
    cost_engine = engine if engine.is_zero_copy_cpu else NO_KERNELS
    cost = compute_alignment_cost(xp, inputs.visual, inputs.text, cost_engine)
    return solve_transport(xp, inputs.with_cost(cost), options, engine)


def _is_one_native_loop(inputs: TransportInputs, options: SolveOptions, engine: Engine) -> bool:
    return not engine.is_fused and options.sweeps is None and options.eps != 0


TRANSPORT = Algorithm(SIGNATURES["sinkhorn"], solve_transport, "eps", _is_one_native_loop)
ALIGNMENT = Algorithm(SIGNATURES["align"], _solve_alignment, "eps")
