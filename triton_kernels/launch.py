"""From a task to the tensor-core launches that serve it."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import triton
from torch import Tensor

from ..problem import Kind, Task
from ..profiles import Family
from . import matrices, streamed, wide
from .dispatch import Dispatcher
from .header import TILE
from .radial import LADDER
from .tiles import Shape


class Launcher(NamedTuple):
    operand_width: int
    workspace_bytes: int
    launch: Callable[..., None]  # takes spans, scratch, a problem's stride in it, problems, and `Buffers.matrix`


def launcher(task: Task, is_wide: bool, split: bool, capability: int) -> Launcher:
    d, profile, depth = task.features, task.spec.profile, matrices.DEPTH.value
    width = triton.cdiv(d, depth) * depth if is_wide else max(16, triton.next_power_of_2(d))
    x_tiles, y_tiles, x_swept, y_swept = (triton.cdiv(rows, TILE.value) for rows in (*task.sizes, *task.rows))
    terms = int(profile.parameters[0]) if profile.family == Family.POLYNOMIAL else len(profile.scales)
    kernel = (LADDER.value if profile.is_ladder else int(profile.family), terms, profile.moment)
    shape = Shape(capability, (x_tiles, y_tiles), (x_swept, y_swept), width, task.gradient, split, kernel)
    module: ModuleType = matrices if task.kind == Kind.MATRIX else wide if is_wide else streamed
    kept = Dispatcher()

    def launch(spans: int, scratch: Tensor, stride: int, problems: int, matrix: Tensor | None) -> None:
        dispatch = kept if matrix is None else Dispatcher()  # a matrix's alignment and strides specialise a kernel
        module.launch(shape, dispatch, spans, scratch, stride, problems, matrix)

    return Launcher(width, wide.workspace_bytes(shape) if module is wide else 0, launch)
