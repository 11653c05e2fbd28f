"""Transport problems whose rows are split over the ranks of `torch.distributed`."""

import zlib
from typing import Any, Literal

import torch
import torch.distributed as dist

from sinkspec.backends.algorithms.primitive import Array
from sinkspec.backends.algorithms.transport import primitives as transport
from sinkspec.backends.algorithms.transport.status import check_status
from sinkspec.backends.algorithms.validation import ValidatedCall, validate_transport_call
from sinkspec.backends.torch.autodiff import OPS
from sinkspec.backends.torch.collective import SplitRowOps
from sinkspec.spec.result import SinkhornResult, Status
from sinkspec.spec.rules import MACHINE_EPSILON


def sinkhorn(
    cost: Array,
    a: Any = None,
    b: Any = None,
    *,
    eps: Any,
    tol: float | None = None,
    max_iter: int | None = None,
    sweeps: int | None = None,
    init: Any = None,
    grad: Literal["exact", "fixed_plan"] = "exact",
    group: Any = None,
) -> SinkhornResult[torch.Tensor]:
    """`sinkspec.sinkhorn` on the rows of all ranks of `group` together. Each rank must call it.

    Every rank must also run the backward pass, which gives the gradient of the sum of the ranks'
    losses. The gradient in `b` or `eps` is the sum of the ranks' `.grad`.

    Args:
        cost: This rank's rows `(..., M_rank, N)`, with at least one row.
        a: This rank's row weights `(..., M_rank)`.
        b, eps, tol, max_iter, sweeps, init, grad: As in `sinkspec.sinkhorn`, and the same on every
            rank, except for the rows in `init`. `eps` must be positive.
        group: The process group; by default, all ranks.

    Returns:
        A result whose `plan` and `f` hold this rank's rows. The rest is the same on every rank.

    Raises:
        ValueError, TypeError: On every rank, if the arguments of any are invalid or disagree.
        RuntimeError: The ranks round so differently that their potentials differ.
    """
    xp = SplitRowOps(group)
    try:
        call = validate_transport_call(
            OPS, "sinkhorn", {"cost": cost}, a=a, b=b, eps=eps, tol=tol, max_iter=max_iter,
            sweeps=sweeps, init=init, grad=grad, engine="native",
        )  # fmt: skip
        if call.options.eps == 0:
            raise ValueError("eps must be positive when the rows are split, got 0")
        summary: Any = _summarize_call(call)
    except (TypeError, ValueError) as error:
        summary = error  # raising it only here would leave the other ranks waiting
    _check_agreement(xp.gather_objects(summary))

    inputs, options, engine = call
    result = xp.synchronize_backward(transport.solve_transport(xp, inputs, options, engine))
    _check_potentials(xp, call, result)
    if inputs.a is not None and (result.status >= Status.NEGATIVE_WEIGHT).any():
        # The error message quotes the weights of all ranks.
        inputs = inputs._replace(a=torch.cat(xp.gather_objects(inputs.a.detach().cpu()), -1))
    return check_status(OPS, inputs, options, result)


def _summarize_call(call: ValidatedCall) -> dict[str, Any]:
    """What must be the same on every rank, by its description."""
    cost, a, b, eps, _, initial_g = call.inputs

    def compute_checksum(x: Array | None) -> str | None:
        return None if x is None else f"checksum {zlib.crc32(x.numpy(force=True).tobytes()):08x}"

    return {
        "the dtype": OPS.get_dtype(cost),
        "the number of columns": cost.shape[-1],
        "the batch shape": tuple(transport.broadcast_inputs(OPS, call.inputs).cost.shape[:-2]),
        "the batch shape of a": None if a is None else tuple(a.shape[:-1]),
        "b": compute_checksum(b),
        "the array eps": compute_checksum(eps),
        "init g": compute_checksum(initial_g),
        **call.options._asdict(),
        "requires_grad of cost, a, b and eps": [OPS.tracks([x]) for x in (cost, a, b, eps)],
    }


def _check_agreement(summaries: list[Any]) -> None:
    for rank, summary in enumerate(summaries):
        if isinstance(summary, Exception):
            raise type(summary)(f"on rank {rank}: {summary}")
    for rank, summary in enumerate(summaries):
        for name, first in summaries[0].items():
            if summary[name] != first:
                raise ValueError(
                    f"{name} must be the same on every rank, "
                    f"got {first} on rank 0 and {summary[name]} on rank {rank}"
                )


def _check_potentials(xp: SplitRowOps, call: ValidatedCall, result: SinkhornResult[Any]) -> None:
    """Each rank updates its own copy of g. The residual would not show a difference."""
    g, options, eps = result.g.detach().nan_to_num(), call.options, call.inputs.eps
    high, negated_low = xp.all_reduce(torch.stack([g, -g]), dist.ReduceOp.MAX)
    eps = options.eps if eps is None else eps.detach().abs()[..., None]
    allowed = eps * options.tol + 8 * MACHINE_EPSILON[OPS.get_dtype(g)] * (eps + high.abs())
    if (high + negated_low > allowed).any():
        raise RuntimeError(
            "the ranks arrived at different potentials, as they round differently; "
            "give them the same kind of device, or use float64"
        )
