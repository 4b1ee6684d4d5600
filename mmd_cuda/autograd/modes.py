"""What PyTorch is doing around a call, and what follows from that."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Under `torch.func` or forward mode, a gradient that was stored as a constant gives wrong derivatives."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor | None) -> bool:
    """By the older `vmap`, which serves `is_grads_batched=True` and `vectorize=True`."""
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def across_batch(function: Callable[..., tuple[Tensor, ...]], tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """`function(*tensors)`. The older `vmap` ignores a Function's rule, so its batch goes to `torch.vmap`."""
    axes = tuple(0 if is_batched(tensor) else None for tensor in tensors)
    if 0 not in axes:
        return function(*tensors)
    plain = [torch._remove_batch_dim(t, level=1, batch_size=0, out_dim=0) if is_batched(t) else t for t in tensors]
    return tuple(torch._add_batch_dim(part, batch_dim=0, level=1) for part in torch.vmap(function, axes)(*plain))


def is_traced(x: Tensor) -> bool:
    """Whether something records operators or fakes tensors, and so would miss a kernel launch."""
    return (
        torch.compiler.is_compiling()
        or type(x) not in _PLAIN_TYPES
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_fake(tensor: Tensor) -> bool:
    """It claims a device, but has no memory there."""
    return isinstance(tensor, FakeTensor)


def refuse_recording() -> None:
    """For work that a recorded graph would miss or replay wrongly."""
    if get_proxy_mode() is not None:
        raise RuntimeError(
            "this call is computed tile by tile, which make_fx, torch.export and torch.func.linearize cannot record: "
            "call it eagerly, and use torch.func.jvp in place of linearize"
        )


def savable(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Features from an `inference_mode` teacher cannot be saved for backward as they are."""
    return [tensor.clone() if tensor is not None and tensor.is_inference() else tensor for tensor in tensors]


@contextmanager
def own_graph() -> Iterator[None]:
    """Records a passing graph, apart from the caller's hooks: checkpointing would rerun the model for each one."""
    is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # `torch.func` forbids any
    hooks = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor) if is_hooked else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def uncompiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable`, but without importing the compiler, which takes seconds."""

    @wraps(function)
    def call(*arguments: Any) -> Any:
        may_compile = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if may_compile else function)(*arguments)

    return cast(Function, call)
