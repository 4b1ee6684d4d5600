"""The table of tiles, and the shape of a task that selects from it.

Each entry compiles for its targets within their shared and tensor memory, which the tests check.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int  # of pairs; for `contract`, of features
    step: int  # along the sum of a product; `streamed` takes all features at once
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        """For a launch. Triton's releases differ in whether they fuse multiplications and additions by default."""
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


Key = tuple[str, bool, int]  # the kernel, split, and the widest operands that it serves or 0 for any
Table = dict[Key, Tile]

# 99 KiB of shared memory: sm_86, sm_89, sm_120, and cards that are not listed.
COMPACT: Table = {
    ("streamed", True, 64): Tile(64, 32, 0, 4, 2),
    ("streamed", True, 128): Tile(64, 32, 0, 4, 2),
    ("streamed", False, 64): Tile(64, 64, 0, 4, 2),
    ("streamed", False, 128): Tile(64, 32, 0, 4, 2),
    ("make_falls", True, 0): Tile(128, 128, 32, 8, 2),
    ("make_falls", False, 0): Tile(128, 128, 32, 8, 3),
    ("contract", True, 0): Tile(128, 64, 32, 8, 3),
    ("contract", False, 0): Tile(128, 128, 32, 8, 3),
}
AMPERE: Table = {
    **COMPACT,
    ("make_falls", True, 0): Tile(128, 128, 32, 8, 4),
    ("make_falls", False, 0): Tile(128, 128, 64, 8, 3),
    ("contract", False, 0): Tile(128, 128, 64, 8, 3),
}
HOPPER: Table = {
    ("streamed", True, 64): Tile(64, 64, 0, 4, 2),
    ("streamed", True, 128): Tile(64, 32, 0, 4, 2),
    ("streamed", False, 64): Tile(64, 64, 0, 4, 3),
    ("streamed", False, 128): Tile(64, 64, 0, 4, 3),
    ("make_falls", True, 0): Tile(128, 128, 64, 8, 3),
    ("make_falls", False, 0): Tile(128, 128, 64, 8, 3),
    ("contract", True, 0): Tile(128, 128, 64, 8, 3),
    ("contract", False, 0): Tile(128, 128, 64, 8, 3),
}
TABLES = {80: AMPERE, 90: HOPPER, 100: AMPERE}


class Shape(NamedTuple):
    """All that the launchers know of a task. Pairs are indexed by side."""

    capability: int
    tiles: tuple[int, int]
    swept_tiles: tuple[int, int]
    operand_width: int
    gradient: tuple[bool, bool]
    split: bool
    kernel: tuple[int, int, bool]  # FAMILY, TERMS and MOMENT in radial.py

    def key(self, name: str) -> Key:
        return name, self.split, max(64, self.operand_width) if name == "streamed" else 0

    def tile(self, name: str) -> Tile:
        return TABLES.get(self.capability, COMPACT)[self.key(name)]
