"""PyTorch's array operations."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from sinkspec.backends.algorithms.array_ops import BATCH_FIRST, to_contiguous_numpy
from sinkspec.backends.algorithms.ops import Ops
from sinkspec.backends.algorithms.primitive import Array, Arrays, Record
from sinkspec.spec.rules import Shape

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "int32", "int64", "bool")}
_MIN_SLICED_ELEMENTS = 1 << 17
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@torch.compiler.assume_constant_result
def _rounds_float32(on_cpu: bool) -> bool:
    backend = torch.backends.mkldnn if on_cpu else torch.backends.cuda
    return backend.matmul.fp32_precision in ("tf32", "bf16")


def _convert_traced_numpy(x: Any) -> Any:
    """`torch.compile` traces a NumPy array or scalar as a tensor, but cannot read its dtype."""
    return (
        torch.as_tensor(x)
        if isinstance(x, np.ndarray) and torch.compiler.is_dynamo_compiling()
        else x
    )


def _expand_indices(indices: Array, shape: Shape, axis: int) -> Array:
    return indices.view([-1 if k == axis else 1 for k in range(len(shape))]).expand(shape)


class TorchArrayOps(Ops):
    prefers_batch_last = True

    def __init__(self) -> None:
        super().__init__(torch)

    @property
    def is_compiling(self) -> bool:  # type: ignore[override]
        return bool(torch.compiler.is_compiling())

    is_tracing_bytecode = is_compiling

    def get_dtype(self, x: Any) -> str:
        name = isinstance(x, torch.Tensor) and _DTYPE_NAMES.get(x.dtype)
        return name or super().get_dtype(_convert_traced_numpy(x))

    def get_device(self, x: Any) -> Any:
        # As in torch itself, a scalar on the CPU goes with tensors anywhere.
        return x.device if isinstance(x, torch.Tensor) and (x.ndim or not x.is_cpu) else None

    def is_on_accelerator(self, x: Array) -> bool:
        return not x.is_cpu

    def share_working_dtype(self, values: Iterable[Any]) -> bool:
        dtypes = [isinstance(x, torch.Tensor) and x.is_cpu and x.dtype for x in values]
        return dtypes[0] in (torch.float32, torch.float64) and dtypes[1:] == dtypes[:-1]

    def asarray(self, x: Any, dtype: str, device: Any = None) -> Array:
        if not isinstance(x, torch.Tensor):
            if isinstance(x := _convert_traced_numpy(x), torch.Tensor):
                return x.to(device=device, dtype=DTYPES[dtype])
            return torch.tensor(to_contiguous_numpy(x, dtype), device=device)
        if x.dtype == DTYPES[dtype] and x.ndim:
            return x
        return x.to(device=device, dtype=DTYPES[dtype])

    def astype(self, x: Array, dtype: str) -> Array:
        return x.to(DTYPES[dtype])

    def permute_dims(self, x: Array, order: Sequence[int]) -> Array:
        return x.permute(*order)

    def make_contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def eye_like(self, like: Array) -> Array:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)

    def concat(self, parts: Arrays, axis: int) -> Array:
        return torch.cat(list(parts), axis)

    def exp_in_place(self, x: Array) -> Array:
        return x.exp_()

    def softplus(self, z: Array) -> Array:
        return torch.nn.functional.softplus(z, threshold=40)  # the default loses digits in float64

    def sigmoid(self, z: Array) -> Array:
        return z.sigmoid()

    def maximum(self, x: Array, y: Any) -> Array:
        return torch.maximum(x, y) if isinstance(y, torch.Tensor) else x.clamp_min(y)

    def minimum(self, x: Array, y: Any) -> Array:
        return torch.minimum(x, y) if isinstance(y, torch.Tensor) else x.clamp_max(y)

    def sum(self, x: Array, axis: int) -> Array:
        return x.sum(axis, keepdim=True)

    def max(self, x: Array, axis: int) -> Array:
        return x.amax(axis, keepdim=True)

    def min(self, x: Array, axis: int) -> Array:
        return x.amin(axis, keepdim=True)

    def matmul(self, x: Array, y: Array) -> Array:
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return super().matmul(x, y)
        with torch.autocast(x.device.type, enabled=False):
            return super().matmul(x, y)

    def rounds_products(self, x: Array) -> bool:
        return x.dtype == torch.float32 and (x.is_cpu or x.is_cuda) and _rounds_float32(x.is_cpu)

    def sum_product(self, x: Array, y: Array, axis: int) -> Array:
        is_large = x.is_cpu and not self.is_compiling and x.numel() >= _MIN_SLICED_ELEMENTS
        if not is_large or len(x) > 16 or self.tracks([x, y]):
            return self.sum(x * y, axis)
        # A slice at a time, which saves making an array as large as `x` and reading it again.
        pairs = list(zip(x.split(1), y.expand_as(x).split(1), strict=True))
        if axis:
            return torch.cat([self.sum(p * q, axis) for p, q in pairs])
        total = torch.mul(*pairs[0])
        for p, q in pairs[1:]:
            total.addcmul_(p, q)
        return total

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return torch.linalg.solve_ex(matrix, rhs)[0]  # neither raises nor waits for the device

    def select_axis_order(self, shape: Shape) -> tuple[int, int, int]:
        return BATCH_FIRST if self.is_compiling else super().select_axis_order(shape)

    def find_nonzero(self, mask: Array) -> Array:
        return mask.nonzero()[:, 0]

    def scatter_selected(
        self, x: Array, mask: Array, indices: Array, values: Array, axis: int
    ) -> Array:
        return x.scatter(axis, _expand_indices(indices, values.shape, axis), values)

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        if axis == 0:
            return x.index_select(0, indices)
        shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
        return x.gather(
            axis, _expand_indices(indices, shape, axis)
        )  # `index_select` is slow across rows

    def run_algorithm(self, algorithm: Any, inputs: Record, options: Any, engine: Any) -> Any:
        return algorithm.function(self, inputs, options, engine)

    def call_eagerly(self, function: Any, inputs: Record, *arguments: Any) -> Any:
        return function(self, inputs, *arguments)
