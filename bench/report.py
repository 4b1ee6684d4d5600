"""Draws a run's tables and plots from its rows alone."""

from pathlib import Path

import pandas as pd

from . import comparison, plots, ranks, rows, tables
from .workloads import WORKLOADS

FILE = "report.md"
METHOD = (
    "Times are medians of forward plus backward through the public function, or of forward alone where no input needs"
    " a gradient. The spread is the interquartile range. A speed-up is over the fastest rival that ran in the same cell"
    " and the same measure: eager call, forward pass under `no_grad`, or CUDA graph replay. Memory is the peak in"
    " PyTorch's allocator beyond the inputs. Errors are relative, in norm, against float64 on the same values; the"
    " gradient of `get_MMD` on a large sample is checked on evenly spaced rows."
)
RANK_METHOD = (
    f"Ideal is the time of `{ranks.NO_SYMMETRY}` over the count of ranks: one sweep of as many pairs as the ranks"
    " divide, between two different samples, so that no path can use symmetry. A share can pass 100% where its path"
    f" uses symmetry among the rank's own rows. `{ranks.ONE_DEVICE}` is the sweep that a single process really runs."
    " All are measured on one device. Communication is not measured: it is modelled as ring all-gathers at"
    f" {ranks.NODE_BYTES_PER_SECOND / 1e9:.0f} GB/s up to {ranks.NODE_RANKS} ranks and"
    f" {ranks.NETWORK_BYTES_PER_SECOND / 1e9:.0f} GB/s beyond, plus {ranks.LATENCY_SECONDS * 1e6:.0f} us for each of"
    f" {ranks.COLLECTIVES} collectives."
)


def write(folder: Path) -> str:
    """Save the report and its plots beside the rows, and return the summary."""
    frame = comparison.load(folder)
    cells = comparison.compare(frame)
    machines = [f"{card}; {versions}." for card, versions in frame[["card", "versions"]].drop_duplicates().to_numpy()]
    summary, failures = tables.summary(cells), tables.failures(frame)
    parts = ["# Benchmark", *machines, METHOD, summary and "## Speed-up over the fastest rival", summary]
    parts += [failures and "## Failures", failures]
    for name, own in frame.groupby("workload", sort=False):
        own_cells = cells[cells.workload == name]
        parts += [f"## {name}", f"{WORKLOADS[name].title}." if name in WORKLOADS else ""]
        parts += _plots(own, own_cells, folder) if name == "grid" else []
        parts += _tables(name, own, own_cells)
    (folder / FILE).write_text(_paragraphs(parts), encoding="utf-8")
    return _paragraphs([*machines, summary, failures, f"The full report is {folder / FILE}."])


def _tables(name: str, frame: pd.DataFrame, cells: pd.DataFrame) -> list[str]:
    if name == "first-call":
        return [tables.first_calls(frame)]
    if name == "ranks":
        return [RANK_METHOD, tables.rank_scaling(frame), tables.contenders(frame)]
    usual = [tables.speedups(cells), tables.memory_and_errors(cells), tables.floors(cells), tables.contenders(frame)]
    return [tables.forward_passes(frame), *usual]


def _plots(frame: pd.DataFrame, cells: pd.DataFrame, folder: Path) -> list[str]:
    links = []
    for dtype, done in frame[(frame.status == rows.OK) & (frame.n == frame.m)].groupby("dtype", sort=False):
        figures = {
            "time": plots.against_rows(done, "step_ms", "forward plus backward, ms"),
            "memory": plots.against_rows(done, "peak_mib", "peak memory, MiB"),
        }
        own = cells[(cells.dtype == dtype) & (cells.n == cells.m)]
        if own.step_speedup.notna().any():
            figures |= {"speedup": plots.speedup_map(own), "error": plots.error_against_time(done)}
        for kind, figure in figures.items():
            figure.suptitle(f"{dtype} on {done.card.iloc[0]}", fontsize=10)
            figure.savefig(folder / f"{kind}-{dtype}.png", dpi=120)
            links.append(f"![{kind}, {dtype}]({kind}-{dtype}.png)")
    return links


def _paragraphs(parts: list[str]) -> str:
    return "\n\n".join(part for part in parts if part) + "\n"
