"""Launches past Triton's dispatch, which on a thousand rows takes longer than the kernels do."""

from typing import Any

from .tiles import Tile


class Dispatcher:
    """Keeps each kernel as it was compiled for its first launch, so all launches must specialise alike."""

    def __init__(self) -> None:
        self.compiled: dict[Any, Any] = {}

    def __call__(self, kernel: Any, grid: tuple[int, int, int], tile: Tile, *arguments: Any) -> None:
        if compiled := self.compiled.get(kernel.fn):
            compiled[grid](*arguments)
        else:
            self.compiled[kernel.fn] = kernel[grid](*arguments, **tile.options)
