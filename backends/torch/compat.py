"""Every use of a private PyTorch API. PyTorch has no public equivalent of any of them."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils import _pytree


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or a level of forward-mode autodiff is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_tensor(x: Any) -> bool:
    """Whether the tensor's memory can be read, and no tracer or dispatch mode records its use."""
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and not (x.is_meta or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack())
        and not _functorch.is_legacy_batchedtensor(x)
    )


def read_transformed_tensor(x: torch.Tensor) -> Any:
    """The values of a tensor inside `torch.func.grad` or `jvp`; `None` inside `vmap`."""
    while _functorch.is_functorch_wrapped_tensor(x):
        if not _functorch.is_gradtrackingtensor(x):
            return None
        x = _functorch.get_unwrapped(x)
    with torch._C._DisableFuncTorch():
        return x.numpy(force=True) if is_plain_tensor(x) else None


def enable_forward_mode() -> AbstractContextManager[Any]:
    """PyTorch disables forward mode inside `Function.jvp`, which would zero an outer derivative."""
    return forward_ad._set_fwd_grad_enabled(True)


def register_named_tuple(cls: type, serialized_name: str) -> None:
    """`torch.export.save` rejects a module that returns a named tuple with no registered name."""
    _pytree._register_namedtuple(cls, serialized_type_name=serialized_name)


def get_extension_path() -> str:
    """The shared library through which PyTorch's OpenMP runtime can be found."""
    return torch._C.__file__


def set_recompile_limit(limit: int) -> None:
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = limit
