"""What PyTorch is doing around a call, and what follows from that."""

import sys
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under `torch.func` or forward mode, a gradient that was stored as a constant gives wrong derivatives."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_traced(x: Tensor) -> bool:
    """Whether something records operators or fakes tensors, and so would miss a kernel launch."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def savable(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Features from an `inference_mode` teacher cannot be saved for backward as they are."""
    return [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors]


def uncompiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable`, but without importing the compiler, which takes seconds."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        may_compile = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if may_compile else function)(*arguments)

    return cast(Function, call)
