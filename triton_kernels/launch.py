"""From a task to the tensor-core launches that serve it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import triton
from torch import Tensor

from ..problem import Task
from . import streamed, wide
from .header import ALIGNMENT, TILE
from .radial import LADDER
from .tiles import Shape


class Launcher(NamedTuple):
    operand_width: int
    workspace_bytes: int
    launch: Callable[[int, Tensor, int, int], None]  # takes spans, scratch, a problem's bytes, and problems


def launcher(task: Task, is_wide: bool, split: bool, capability: int) -> Launcher:
    d, profile = task.features, task.spec.profile
    width = triton.cdiv(d, wide.DEPTH.value) * wide.DEPTH.value if is_wide else max(16, triton.next_power_of_2(d))
    x_tiles, y_tiles, x_swept, y_swept = (triton.cdiv(rows, TILE.value) for rows in (*task.sizes, *task.rows))
    kernel = (LADDER.value if profile.is_ladder else int(profile.family), len(profile.scales), profile.moment)
    shape = Shape(capability, (x_tiles, y_tiles), (x_swept, y_swept), width, task.gradient, split, kernel)
    launch = partial(wide.launch if is_wide else streamed.launch, shape)
    return Launcher(
        width,
        wide.workspace_bytes(shape) if is_wide else 0,
        lambda spans, scratch, size, problems: launch(spans, scratch, size // ALIGNMENT.value, problems),
    )
