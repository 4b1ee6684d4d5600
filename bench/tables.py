"""The Markdown tables of a report."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from . import ranks, rows
from .cases import BACKEND, OURS, Shape
from .comparison import geometric_mean
from .data import DTYPES
from .workloads import LOSS_FORWARD, NEW_SHAPE

MISSING = "-"
WRONG = 1e-2  # an error that no dtype's rounding explains


def table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    """Without the columns that hold nothing; empty if there are no lines."""
    body = [[str(entry).replace("|", "/") for entry in line] for line in lines]
    kept = [k for k in range(len(header)) if any(line[k] != MISSING for line in body)]
    text = ("| " + " | ".join(line[k] for k in kept) + " |" for line in (header, ["---"] * len(header), *body))
    return "\n".join(text) if body else ""


def number(value: float, unit: str = "") -> str:
    return MISSING if pd.isna(value) else (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") + unit


def _percent(value: float) -> str:
    return MISSING if pd.isna(value) else f"{value:.0%}"


def _error(value: float) -> str:
    return MISSING if pd.isna(value) else f"{value:.0e}"


def _cell(row: Any) -> list[str]:
    return [str(Shape(row.n, row.m, row.d, row.batch)), row.dtype]


def _by_cell(frame: pd.DataFrame) -> Iterable[tuple[list[str], pd.DataFrame]]:
    for _, part in frame.groupby(rows.CELL, sort=False):
        yield _cell(next(part.itertuples())), part.set_index("contender")


def summary(cells: pd.DataFrame) -> str:
    header = ["Workload", "Dtype", "Cells with a rival", "Geometric mean", "Worst", "Worst cell", "Forward", "Replay"]
    lines = []
    for (workload, dtype), part in cells.groupby(["workload", "dtype"], sort=False):
        if part.step_speedup.notna().any():
            worst = next(part.nsmallest(1, "step_speedup").itertuples())
            step, forward, replay = (geometric_mean(part[f"{name}_speedup"]) for name in ("step", "forward", "replay"))
            first = [workload, dtype, f"{part.step_speedup.count()} of {len(part)}", number(step, "x")]
            last = [number(forward, "x"), number(replay, "x")]
            lines.append([*first, number(worst.step_speedup, "x"), _cell(worst)[0], *last])
    return table(header, lines)


def speedups(cells: pd.DataFrame) -> str:
    header = ["Shape", "Dtype", "Ours, ms", "Spread", "Fastest rival", "Its ms", "Speed-up", "Over naive"]
    header += ["Forward, ms", "Forward speed-up", "Replay, ms", "Replay speed-up"]
    lines = [
        [
            *_cell(row),
            number(row.step_ms),
            _percent(row.spread),
            MISSING if pd.isna(row.rival_contender) else row.rival_contender,
            number(row.rival_step_ms),
            number(row.step_speedup, "x"),
            number(row.naive_speedup, "x"),
            number(row.forward_ms),
            number(row.forward_speedup, "x"),
            number(row.replay_ms),
            number(row.replay_speedup, "x"),
        ]
        for row in cells.itertuples()
    ]
    return table(header, lines)


def memory_and_errors(cells: pd.DataFrame) -> str:
    header = ["Shape", "Dtype", "Our MiB", "Rival's MiB", "Our loss error", "Rival's", "Our gradient error", "Rival's"]
    lines = [
        [
            *_cell(row),
            *map(number, (row.peak_mib, row.rival_peak_mib)),
            *map(_error, (row.loss_error, row.rival_loss_error, row.gradient_error, row.rival_gradient_error)),
        ]
        for row in cells.itertuples()
    ]
    return table(header, lines)


def floors(cells: pd.DataFrame) -> str:
    header = ["Shape", "Dtype", "Path", "Floor, ms", "Set by", "Ours over the floor", "The same, as a graph"]
    lines = [
        [
            *_cell(row),
            row.note.split(", because")[0] if ", because" in row.note else MISSING,
            number(row.floor_ms),
            row.floor_bound,
            number(row.step_ms / row.floor_ms, "x"),
            number(row.replay_ms / row.replay_floor_ms, "x"),
        ]
        for row in cells[cells.floor_ms.notna()].itertuples()
    ]
    return table(header, lines)


def contenders(frame: pd.DataFrame) -> str:
    """Every contender's step, or why there is none."""
    names, lines = list(frame.contender.unique()), []
    for cell, part in _by_cell(frame):
        shown = {row.Index: number(row.step_ms) if row.status == rows.OK else row.status for row in part.itertuples()}
        lines.append([*cell, *(shown.get(name, MISSING) for name in names)])
    return table(["Shape", "Dtype", *(f"{name}, ms" for name in names)], lines)


def first_calls(frame: pd.DataFrame) -> str:
    lines = [
        [*cell, *(number(part.first_ms.get(name)) for name in (OURS, NEW_SHAPE)), number(part.step_ms.get(OURS))]
        for cell, part in _by_cell(frame)
    ]
    return table(["Shape", "Dtype", "First call, ms", "First call with other sizes, ms", "Later calls, ms"], lines)


def forward_passes(frame: pd.DataFrame) -> str:
    lines = [
        [*cell, number(part.step_ms[OURS] / part.step_ms[LOSS_FORWARD])]
        for cell, part in _by_cell(frame)
        if {OURS, LOSS_FORWARD} <= set(part.index)
    ]
    return table(["Shape", "Dtype", "The test, in forward passes of the loss with its kernel"], lines)


def rank_scaling(frame: pd.DataFrame) -> str:
    header = ["Global batch", "Dtype", "Ranks", "Share, ms (measured)", "Of ideal (measured)"]
    header += ["Speed-up over one device (measured)", "Communication, ms (modelled)", "Of ideal, with it (modelled)"]
    lines = []
    for cell, part in _by_cell(frame):
        baseline, alone = (part.step_ms.get(name, float("nan")) for name in (ranks.NO_SYMMETRY, ranks.ONE_DEVICE))
        first = next(part.itertuples())
        for count in ranks.RANKS:
            if (share := part.step_ms.get(ranks.share_name(count))) is not None:
                talk = ranks.communication_ms(count, (first.n + first.m) * first.d * DTYPES[first.dtype].itemsize)
                measured = [number(share), _percent(baseline / count / share), number(alone / share, "x")]
                lines.append([*cell, count, *measured, number(talk), _percent(baseline / count / (share + talk))])
    return table(header, lines)


def failures(frame: pd.DataFrame) -> str:
    """Every failure, whatever else kept our automatic choice from a time, and our results that are plainly wrong."""
    error = frame[["loss_error", "gradient_error"]].max(axis=1)
    faulty = (frame.status == rows.FAILED) | frame.note.str.startswith(rows.CAPTURE_FAILED)
    faulty |= (frame.role == OURS) & (frame.status != rows.OK)
    faulty |= frame.role.isin([OURS, BACKEND]) & (error > WRONG)
    lines = [
        [row.workload, *_cell(row), row.contender, row.status, _error(error[row.Index]), row.note or MISSING]
        for row in frame[faulty].itertuples()
    ]
    return table(["Workload", "Shape", "Dtype", "Contender", "Status", "Error", "Note"], lines)
