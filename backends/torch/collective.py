"""Array operations under which the native engine solves problems whose rows span several ranks.

Every reduction along the rows becomes an all-reduce. As in `torch.distributed`'s differentiable
collectives, a backward pass gives the gradient of the sum of all ranks' losses.
"""

from typing import Any

import torch
import torch.distributed as dist

from sinkspec.backends.algorithms.control_flow import Condition, State, Step
from sinkspec.backends.algorithms.engine import NO_KERNELS, Engine
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Primitive, Record
from sinkspec.backends.torch.autodiff import OPS
from sinkspec.backends.torch.flattening import PrimitiveCall, pull_back_saved_call, save_call
from sinkspec.backends.torch.kernel_launch import TorchKernelOps
from sinkspec.spec.rules import Shape
from sinkspec.spec.signatures import SIGNATURES

_SIGNATURE = SIGNATURES["sinkhorn"]
# Every rank has a copy of each array that has no row dimension.
_IS_INPUT_REPLICATED = ["M" not in spec.core_dimensions for spec in _SIGNATURE.arrays]
_IS_OUTPUT_REPLICATED = ["M" not in spec.core_dimensions for spec in _SIGNATURE.outputs]


class SplitRowOps(TorchKernelOps):
    prefers_batch_last = False
    min_propagates_nan = False

    def __init__(self, group: Any) -> None:
        super().__init__()
        self.group, self.rank_count = group, dist.get_world_size(group)

    def all_reduce(self, x: Array, operation: Any) -> Array:
        """`x` reduced over the ranks, without a derivative."""
        x = x.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, operation, self.group)
        return x

    def gather_objects(self, value: Any) -> list[Any]:
        """Each rank's Python object."""
        values = [None] * self.rank_count
        dist.all_gather_object(values, value, self.group)
        return values

    def get_shape(self, x: Array) -> Shape:
        # No choice may depend on a rank's own number of rows, or the ranks would diverge.
        return (*x.shape[:-2], None, x.shape[-1]) if x.ndim > 1 else tuple(x.shape)

    def get_dynamic_shape(self, x: Array) -> Shape:
        return tuple(x.shape)

    def sum(self, x: Array, axis: int) -> Array:
        local = super().sum(x, axis)
        return _AllReduceSum.apply(self, local) if _is_row_axis(x, axis) else local

    def max(self, x: Array, axis: int) -> Array:
        local = super().max(x, axis)
        return self.all_reduce(local, dist.ReduceOp.MAX) if _is_row_axis(x, axis) else local

    def min(self, x: Array, axis: int) -> Array:
        local = super().min(x, axis)
        return self.all_reduce(local, dist.ReduceOp.MIN) if _is_row_axis(x, axis) else local

    def matmul(self, x: Array, y: Array) -> Array:
        return OPS.matmul(x, y)

    def sum_over_rows(self, x: Array, y: Array) -> Array:
        return _AllReduceSum.apply(self, OPS.sum_over_rows(x, y))

    sum_product = Ops.sum_product

    def iterate_while(
        self, is_active: Condition, step: Step, state: State, data: Record, batch_axis: int = 0
    ) -> State:
        # Ranks that round differently must still leave the loop together.
        def is_active_on_any_rank(state: State) -> Array:
            return self.all_reduce(is_active(state).int(), dist.ReduceOp.MAX) > 0

        return super().iterate_while(is_active_on_any_rank, step, state, data, batch_axis)

    def detach(self, x: Array) -> Array:
        return x.detach()

    def tracks(self, arrays: Arrays) -> bool:
        return OPS.tracks(arrays)

    def apply(self, primitive: Primitive, inputs: Arrays, options: Any, engine: Engine) -> Arrays:
        if not primitive.differentiable_count:
            return self.evaluate(primitive, inputs, options, NO_KERNELS)
        return _Solve.apply(PrimitiveCall(self, primitive, options, NO_KERNELS), *inputs)

    def synchronize_backward(self, outputs: Record) -> Record:
        """The same tensors; if one rank's loss uses any, every rank's backward pass visits it."""
        tracked = [y for y in outputs if y.requires_grad]
        synchronized = iter(_SynchronizedBackward.apply(self, *tracked) if tracked else ())
        return type(outputs)(*[next(synchronized) if y.requires_grad else y for y in outputs])


def _is_row_axis(x: Array, axis: int) -> bool:
    return bool(axis % x.ndim == x.ndim - 2)


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xp: SplitRowOps, x: Array) -> Array:
        ctx.xp = xp
        return xp.all_reduce(x, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> Any:
        return None, _AllReduceSum.apply(ctx.xp, cotangent)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PrimitiveCall, *inputs: Array) -> Any:
        outputs = call.xp.evaluate(call.primitive, inputs, call.options, call.engine)
        save_call(ctx, call, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Any:
        xp = ctx.call.xp
        summed = [
            _AllReduceSum.apply(xp, bar) if is_replicated and bar is not None else bar
            for bar, is_replicated in zip(cotangents, _IS_OUTPUT_REPLICATED, strict=True)
        ]
        gradients = pull_back_saved_call(ctx, ctx.saved_tensors, summed)
        return None, *[
            bar / xp.rank_count if is_replicated and bar is not None else bar
            for bar, is_replicated in zip(gradients, _IS_INPUT_REPLICATED, strict=True)
        ]


class _SynchronizedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xp: SplitRowOps, *outputs: Array) -> Any:
        ctx.xp, ctx.zero, ctx.shapes = xp, outputs[0].new_zeros(()), [y.shape for y in outputs]
        ctx.set_materialize_grads(False)
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Any:
        is_used = ctx.zero.new_tensor([bar is not None for bar in cotangents])
        is_used = ctx.xp.all_reduce(is_used, dist.ReduceOp.MAX).tolist()
        return None, *[
            ctx.zero.expand(shape) if bar is None and is_used_on_any_rank else bar
            for bar, is_used_on_any_rank, shape in zip(cotangents, is_used, ctx.shapes, strict=True)
        ]
