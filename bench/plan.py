"""Which contenders run on which cases: the presets, and the filters on them."""

from collections.abc import Sequence
from typing import NamedTuple

from .cases import BACKEND, RIVAL, Case, Contender, Shape
from .data import DTYPES
from .workloads import WORKLOADS

Job = tuple[Case, Contender]
CPU_COMPILED_ROWS = 4096  # the speed contract compares with the compiled three-product form from here on


class Selection(NamedTuple):
    """An empty filter leaves the choice to the preset."""

    preset: str = "quick"
    workloads: Sequence[str] = ()
    rows: Sequence[int] = ()
    features: Sequence[int] = ()
    shapes: Sequence[Shape] = ()  # in place of the preset's
    dtypes: Sequence[str] = ()
    contenders: Sequence[str] = ()


def plan(selection: Selection, on_gpu: bool) -> list[Job]:
    jobs = []
    for name in selection.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        shapes = selection.shapes or getattr(workload.gpu if on_gpu else workload.cpu, selection.preset)
        every_dtype = on_gpu and name == "grid" and selection.preset == "full"
        dtypes = selection.dtypes or (DTYPES if every_dtype else ["float32"])
        cases = [
            Case(name, shape, dtype)
            for shape in shapes
            for dtype in dtypes
            if shape.n in (selection.rows or [shape.n]) and shape.d in (selection.features or [shape.d])
        ]
        jobs += [
            (case, contender)
            for case in cases
            for contender in workload.contenders
            if case.dtype in contender.dtypes and contender.is_installed()
            if _is_chosen(case, contender, selection, on_gpu)
        ]
    return jobs


def _is_chosen(case: Case, contender: Contender, selection: Selection, on_gpu: bool) -> bool:
    if selection.contenders:
        return contender.name in selection.contenders
    on_grid = case.workload == "grid"
    if contender.role == BACKEND:  # the CPU has one backend, and PyTorch's computes every dtype in float32
        return on_grid and on_gpu and (contender.backend != "torch" or case.dtype == "float32")
    if selection.preset == "full" or contender.role != RIVAL:
        return True
    if on_grid and not on_gpu and case.shape.n >= CPU_COMPILED_ROWS:
        return contender.name == "three-product-compiled"
    if contender.compiled:
        return on_grid and on_gpu
    return "pykeops" not in contender.packages  # it compiles each formula for seconds
