"""Sets our rows beside the fastest rival's, like with like."""

from pathlib import Path

import numpy as np
import pandas as pd

from . import rows
from .cases import OURS, RIVAL

MEASURES = ("step_ms", "forward_ms", "replay_ms")


def load(folder: Path) -> pd.DataFrame:
    frame = pd.read_csv(folder / rows.FILE, dtype={"note": str, "floor_bound": str})
    return frame.drop_duplicates([*rows.CELL, "contender"], keep="last").fillna({"note": "", "floor_bound": ""})


def compare(frame: pd.DataFrame) -> pd.DataFrame:
    """Our rows, with the fastest rival's step as `rival_*`, and a `*_speedup` over the fastest in each measure."""
    done = frame[frame.status == rows.OK]
    cells, rivals = done[done.role == OURS].set_index(rows.CELL), done[done.role == RIVAL]
    fastest = rivals.sort_values("step_ms").drop_duplicates(rows.CELL).set_index(rows.CELL).reindex(cells.index)
    for column in ("contender", "step_ms", "peak_mib", "loss_error", "gradient_error"):
        cells[f"rival_{column}"] = fastest[column]
    for measure in MEASURES:
        best = rivals.groupby(rows.CELL)[measure].min().reindex(cells.index)
        cells[measure.replace("_ms", "_speedup")] = best / cells[measure]
    naive = rivals[rivals.contender == "naive"].set_index(rows.CELL).reindex(cells.index)
    cells["naive_speedup"] = naive.step_ms / cells.step_ms
    return cells.reset_index()


def geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values.astype(float)).mean()))
