"""The MMD of a batch that is sharded over the ranks of a process group.

The ranks gather all rows. Each puts its own first, sweeps those against all columns, and adds its part to the loss.
"""

import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import checks, weights
from .autograd.first_order import per_operand, scale, sweep_derivatives
from .autograd.modes import is_transformed, savable, uncompiled
from .backends.choice import choose
from .backends.primitives import sweep_task
from .kernels import Kernel, or_default
from .problem import Operands, Spec, compute_dtype, sum_dtype


@uncompiled
def global_mmd2(
    x: Any, y: Any, kernel: Any, estimator: str, x_weights: Any, y_weights: Any, batched: bool, group: dist.ProcessGroup
) -> Tensor:
    """`mmd2` with `group=`."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that holds this rank, such as dist.group.WORLD, not {group!r}")
    try:
        kernel, (x, y) = or_default(kernel), checks.samples(x, y, batched=batched, may_be_empty=True)
        checks.estimator(estimator)
        if is_transformed():
            raise RuntimeError("group= gives first derivatives only, by backward: not torch.func or forward mode")
        if estimator == "linear":
            raise ValueError('estimator="linear" takes no group: use "biased" or "unbiased"')
        local = [weights.checked("x_weights", x_weights, "x", x), weights.checked("y_weights", y_weights, "y", y)]
        settings = _fingerprint(x, kernel, estimator)
    except (TypeError, ValueError, RuntimeError):
        _exchange([_FAILED] * 7, None, x, group)
        raise
    shards = _agree(settings, (x, y), local, group)
    checks.estimator(estimator, *(sum(sizes) for sizes in shards.sizes))

    # The median needs the same order on every rank; the sweep needs this rank's rows first.
    everything = [
        _gather(weights.clear_padding(z, w).detach(), s, group)
        for z, w, s in zip((x, y), local, shards.sizes, strict=True)
    ]
    gathered: list[Tensor | None] = [None, None]
    for side, (rows, own) in enumerate(zip((x, y), local, strict=True)):
        if shards.weighted[side]:
            local[side] = own = rows.new_ones(rows.shape[:-1], dtype=sum_dtype(x.device)) if own is None else own
            gathered[side] = _gather(own.detach()[..., None], shards.sizes[side], group)[..., 0]
    bound, spec = kernel.bind(Operands(everything[0], everything[1], gathered[0], gathered[1]), group)

    rank, world, unbiased = dist.get_rank(group), dist.get_world_size(group), estimator == "unbiased"
    relative: list[Tensor | None] = [None, None]
    for side, (own, others) in enumerate(zip(local, gathered, strict=True)):
        before = sum(shards.sizes[side][:rank])
        everything[side] = everything[side].roll(-before, -2)
        if own is not None and others is not None:
            own = own.detach() + world * (own - own.detach())  # DDP divides each gradient by the world size
            others = others.roll(-before, -1)[..., own.shape[-1] :]
            relative[side] = weights.relative(torch.cat([own, others], -1), unbiased)
    normalisers = weights.normalisers(relative[0], relative[1], unbiased)
    spec = spec._replace(unbiased=unbiased, precise=True, share=(x.shape[-2], y.shape[-2]))
    operands = Operands(everything[0], everything[1], relative[0], relative[1], normalisers, bound.bandwidth, bound.mix)
    needs = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (x, y, *operands[2:])]
    needs[4] = shards.weights_learn
    return _Share.apply(spec, group, needs, operands[:2], *savable((x, y)), *operands[2:])


_FAILED = -1


class _Shards(NamedTuple):
    sizes: tuple[list[int], list[int]]  # of each rank's x and y
    weighted: tuple[bool, bool]  # on any rank
    weights_learn: bool


def _fingerprint(x: Tensor, kernel: Kernel, estimator: str) -> tuple[int, Tensor]:
    """Digests of all that the ranks must have in common: of the plain settings, and of the kernel's tensors."""
    if x.is_meta:
        raise ValueError("x is a meta tensor, which has no rows to exchange")
    placeholder = x.new_ones((), dtype=sum_dtype(x.device))  # keeps a rule from running
    operands, spec = kernel.bind(Operands(x.detach(), None, bandwidth=placeholder))
    choose(sweep_task(spec, x.dtype, 2, 2, x.shape[-1]), x)  # a forced backend may refuse
    learned = [None if t is None else torch.is_grad_enabled() and t.requires_grad for t in operands[5:]]
    common = x.shape[:-2], x.shape[-1], x.dtype, estimator, spec, learned, kernel.rule
    bits = torch.cat([t.detach().flatten() for t in (placeholder, *operands[5:]) if t is not None]).view(torch.int32)
    return zlib.crc32(repr(common).encode()), (bits * torch.arange(1, len(bits) + 1, device=x.device)).sum()


def _exchange(numbers: list[int], last: Tensor | None, x: Any, group: dist.ProcessGroup) -> list[list[int]]:
    """For each of the numbers and then `last`, its value on every rank. This is the call's one host sync."""
    has_device = isinstance(x, Tensor) and not (x.is_meta or x.is_cpu)
    backends = dist.get_backend(group)
    device = "cpu" if "gloo" in backends else x.device if has_device else "cuda" if "nccl" in backends else "cpu"
    mine = torch.tensor([*numbers, 0]).to(device, non_blocking=True)
    if last is not None:
        mine[-1] = last
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, mine, group=group)
    return torch.stack(parts, 1).tolist()


def _agree(
    settings: tuple[int, Tensor], rows: tuple[Tensor, Tensor], local: list[Tensor | None], group: dist.ProcessGroup
) -> _Shards:
    """Every rank returns the same, or every rank raises."""
    learn = [torch.is_grad_enabled() and w is not None and w.requires_grad for w in local]
    mine = [settings[0], *[side.shape[-2] for side in rows], *[int(w is not None) for w in local], *map(int, learn)]
    exchanged = _exchange(mine, settings[1], rows[0], group)
    digests, x_sizes, y_sizes, x_weighted, y_weighted, x_learn, y_learn, kernel_digests = exchanged
    if _FAILED in digests:
        raise ValueError(f"rank {digests.index(_FAILED)} of the group had a bad argument: its error names the cause")
    if len(set(digests)) > 1:
        raise ValueError(
            "the ranks differ in features, batch size, dtype, estimator, kernel or grad mode: make them equal"
        )
    if len(set(kernel_digests)) > 1:
        raise ValueError("the ranks differ in the kernel's bandwidth or weights: use a rule, or broadcast one value")
    for name, sizes in (("x", x_sizes), ("y", y_sizes)):
        if not sum(sizes):
            raise ValueError(f"{name} is empty on every rank: it needs at least one row")
    checks.pooled_rows(sum(x_sizes) + sum(y_sizes))
    return _Shards((x_sizes, y_sizes), (any(x_weighted), any(y_weighted)), any(x_learn + y_learn))


def _gather(rows: Tensor, sizes: list[int], group: dist.ProcessGroup) -> Tensor:
    """All ranks' rows, in rank order."""
    padded = torch.nn.functional.pad(rows, (0, 0, 0, max(sizes) - rows.shape[-2])).contiguous()
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part[..., :size, :] for part, size in zip(parts, sizes, strict=True)], -2)


class _Share(torch.autograd.Function):
    """All collectives happen in forward, so a rank that runs no backward keeps no other waiting."""

    @staticmethod
    def forward(
        ctx: Any,
        spec: Spec,
        group: Any,
        needs: list[bool],
        samples: tuple[Tensor, Tensor],
        x: Tensor,
        y: Tensor,
        *rest: Any,
    ) -> Tensor:
        loss, (rows, *others) = sweep_derivatives(Operands(*samples, *rest), spec, needs)
        partial = [loss, *[part for part in others[2:] if part is not None]]
        total = torch.cat([part.flatten() for part in partial])
        dist.all_reduce(total, group=group)
        for part, summed in zip(partial, total.split([part.numel() for part in partial]), strict=True):
            part.copy_(summed.view_as(part))
        for side, own in enumerate(others[:2]):
            if own is not None:
                others[side] = torch.nn.functional.pad(own, (0, samples[side].shape[-2] - own.shape[-1]))
        ctx.needs = needs
        ctx.save_for_backward(x, None if rows is None else rows.mul_(dist.get_world_size(group)), *others)
        return loss.to(compute_dtype(x.dtype))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("mmd2 with group= has first derivatives only: create_graph=True needs a single process")
        x, *derivatives = ctx.saved_tensors
        return None, None, None, None, *per_operand(scale(derivatives, cotangents[0]), ctx.needs, x)
