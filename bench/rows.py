"""The rows of a run, and the CSV file that holds them."""

import csv
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .cases import Case, Contender

Row = dict[str, Any]
OK, OUT_OF_MEMORY, TOO_SLOW, CANNOT_SERVE, FAILED = "ok", "out of memory", "too slow", "cannot serve", "failed"
CAPTURE_FAILED = "graph capture failed"  # starts a note
FILE = "rows.csv"
CELL = ["workload", "dtype", "batch", "n", "m", "d"]
COLUMNS = [
    *CELL,
    "contender",
    "role",
    "status",
    "forward_ms",  # under no_grad
    "step_ms",  # forward plus backward; forward alone where no input needs a gradient
    "spread",  # of step_ms: the interquartile range over the median
    "replay_ms",  # the step as a CUDA graph
    "first_ms",  # the first step, with any compilation
    "peak_mib",
    "loss_error",
    "gradient_error",
    "floor_ms",
    "floor_bound",
    "replay_floor_ms",
    "note",
    "card",
    "versions",
]
PACKAGES = ("mmd-cuda", "triton", "pykeops", "geomloss", "torchmetrics")


def identity(case: Case, contender: Contender) -> Row:
    names = {"workload": case.workload, "dtype": case.dtype, "contender": contender.name, "role": contender.role}
    return names | case.shape._asdict()


def key(row: Row) -> tuple[str, ...]:
    return tuple(str(row[column]) for column in (*CELL, "contender"))


def environment(device: torch.device) -> Row:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [
        f"{name} {found.version}" for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]
    ]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"card": card, "versions": ", ".join(versions)}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} of {os.cpu_count()} threads"


def append(folder: Path, row: Row) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / FILE).open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        writer.writerow({name: f"{value:.5g}" if isinstance(value, float) else value for name, value in row.items()})


def read(folder: Path) -> list[Row]:
    """With every value as text."""
    if not (folder / FILE).exists():
        return []
    with (folder / FILE).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
