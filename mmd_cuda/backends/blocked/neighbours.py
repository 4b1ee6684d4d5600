"""The linear estimator of a radial kernel and its gradient, by exact differences, a strip of rows at a time."""

import torch
from torch import Tensor

from ...moments import moments
from ...problem import Buffers, Operands, Task, compute_dtype, strips, sum_dtype
from . import cloud
from .terms import Terms, cast

CPU_ENTRIES, ACCELERATOR_ENTRIES = 1 << 18, 1 << 21  # of one side in a strip


def _longest(task: Task, device: torch.device) -> int:
    return max(1, (CPU_ENTRIES if device.type == "cpu" else ACCELERATOR_ENTRIES) // task.features)


def together(task: Task, device: torch.device) -> int:
    """How many problems fill one strip."""
    return max(1, _longest(task, device) // task.sizes[0])


def sweep(task: Task, operands: Operands, buffers: Buffers) -> None:
    x, y = operands.x, operands.y
    assert y is not None and buffers.loss is not None
    (problems, n, d), dtype = x.shape, compute_dtype(x.dtype)
    terms = Terms(task, operands, moments(operands).spread, cloud.can_branch(x.device))
    unit, gain = cast(terms.unit, dtype), cast(terms.unit * terms.height * (2 / n), dtype)
    sides = slice(1 - task.gradient[0], 1 + task.gradient[1])
    total = x.new_zeros(problems, 1, 1, dtype=sum_dtype(x.device))

    for rows in strips(0, n, _longest(task, x.device)):
        points = _with_neighbours(x, y, rows)
        steps = points[:, None, :, 1:] - points[:, :, None, :-1]  # problem, side of row i, side of row i + 1, i
        lengths = torch.linalg.vector_norm(steps.view(problems, -1, d).mul_(unit), dim=-1)
        values, falls = terms.exact_kernel(lengths.square_().view(problems, 4, -1), any(task.gradient), torch.inf)
        xx, xy, yx, yy = values[..., 1:].to(total.dtype).split(1, 1)
        total += (xx - xy + (yy - yx)).sum(2, keepdim=True)
        if falls is not None and buffers.gradient is not None:
            falls[:, 1:3].neg_()
            pulls = _pulls(steps, falls.view(problems, 2, 2, -1, 1), sides)
            gradient = buffers.gradient.view(problems, -1, n, d)[:, :, rows]
            torch.mul(pulls, gain[..., None] if isinstance(gain, Tensor) else gain, out=gradient)
    buffers.loss.copy_(total.mul_(terms.height / n).view(-1))


def _with_neighbours(x: Tensor, y: Tensor, rows: slice) -> Tensor:
    """`(problem, side, row, feature)`: the rows, between the one before and the one after them on a ring."""
    before, after = (rows.start - 1) % x.shape[1], rows.stop % x.shape[1]
    parts = slice(before, before + 1), rows, slice(after, after + 1)
    points = torch.cat([z[:, part].to(compute_dtype(z.dtype)) for z in (x, y) for part in parts], 1)
    return points.unflatten(1, (2, -1))


def _pulls(steps: Tensor, falls: Tensor, sides: slice) -> Tensor:
    """Each row is pulled along its steps to the next rows, and back along those from the rows before."""
    pulls = steps[:, sides, 0, 1:] * falls[:, sides, 0, 1:]
    pulls.addcmul_(steps[:, sides, 1, 1:], falls[:, sides, 1, 1:])
    for side in (0, 1):
        pulls.addcmul_(steps[:, side, sides, :-1], falls[:, side, sides, :-1], value=-1)
    return pulls
