"""Cuts a batch into runs of problems whose scratch memory fits a backend's budget."""

from collections.abc import Iterator
from typing import Any

from ..problem import Buffers, Operands, strips


def chunks(operands: Operands, buffers: Buffers, together: int) -> Iterator[tuple[Operands, Buffers]]:
    """Views of at most `together` problems each, with one batch axis."""
    unbatched = operands.x.ndim == 2
    for part in [None] if unbatched else strips(0, len(operands.x), together):
        inputs: list[Any] = [None if tensor is None else tensor[part] for tensor in operands]
        yield Operands(*inputs), Buffers(*[None if tensor is None else tensor[part] for tensor in buffers])
