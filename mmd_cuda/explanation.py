"""Says how a call is computed."""

import torch
from torch import Tensor

from . import checks
from .backends import blocked, fused, primitives
from .backends.choice import Path, choose
from .kernels import Kernel, or_default
from .problem import Operands


@torch.no_grad()
def explain(x: Tensor, y: Tensor, kernel: Kernel | None = None) -> str:
    """The backend and path that `mmd2(x, y, kernel)` takes, and why. It may run the sweep and sync."""
    x, y = checks.samples(x, y)
    checks.pooled_rows(len(x) + len(y))
    operands, spec = or_default(kernel).bind(Operands(x, y))
    task = primitives.sweep_task(spec, x.dtype, len(x), len(y), x.shape[1])
    path, reason = choose(task, x)
    if x.is_meta:
        return "No backend: meta tensors only carry shapes."
    arithmetic = blocked.describe(task, operands) if path == Path.BLOCKED else fused.describe(path, task, operands)
    return f"{path.backend} backend, {path.name.lower()} path, because {reason}; {arithmetic}."
