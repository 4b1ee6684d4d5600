"""Runs a plan, and saves each row as it comes."""

import math
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from . import rows
from .cases import BACKEND, RIVAL, Case, Contender, Shape
from .plan import Job
from .rows import Row
from .worker import Worker
from .workloads import WORKLOADS

OVERHEAD_MS = 5.0  # a shorter time may be all overhead, which does not grow with the pairs
HOPELESS = 4  # a slow rival is left out only if another is so many times faster, so that no speed-up is inflated


def pending(jobs: Sequence[Job], folder: Path) -> list[Job]:
    done = {rows.key(row) for row in rows.read(folder)}
    return [job for job in jobs if rows.key(rows.identity(*job)) not in done]


def run(jobs: Sequence[Job], folder: Path, worker: Worker, slowest_ms: float, deadline: float = math.inf) -> None:
    """No job starts after the `deadline`, a value of `time.monotonic`."""
    environment, history = rows.environment(worker.device), rows.read(folder)
    try:
        for case, contender in (progress := tqdm(jobs, desc="measuring", unit="row", mininterval=2)):
            if time.monotonic() > deadline:
                break
            progress.set_postfix_str(f"{case.workload} {case.shape} {case.dtype} {contender.name}", refresh=False)
            workload = WORKLOADS[case.workload]
            if workload.new_process and contender == workload.contenders[0]:
                worker.start(cold=True)
            row = foreseen(case, contender, history, slowest_ms) or worker.measure(case, contender)
            rows.append(folder, row | environment)
            history.append(row)
            if row["status"] == rows.FAILED:
                progress.write(f"{case.workload} {case.shape} {case.dtype} {contender.name} failed: {row['note']}")
    finally:
        worker.stop()


def foreseen(case: Case, contender: Contender, history: Sequence[Row], slowest_ms: float) -> Row | None:
    """The row of a rival or a forced backend that, by its result on fewer rows, is not worth running."""
    row, shape = rows.identity(case, contender), case.shape
    alike = [past for past in history if _same(past, row, "workload", "dtype", "d")]
    smaller = [past for past in alike if _same(past, row, "contender") and _shape(past).pairs < shape.pairs]
    if contender.role not in (RIVAL, BACKEND) or not smaller:
        return None
    nearest = max(smaller, key=lambda past: _shape(past).pairs)
    if nearest["status"] in (rows.OUT_OF_MEMORY, rows.TOO_SLOW):
        return row | {"status": nearest["status"], "note": f"not run: the same at {_shape(nearest)}"}
    if nearest["status"] != rows.OK or float(nearest["step_ms"]) < OVERHEAD_MS:
        return None
    predicted = float(nearest["step_ms"]) * shape.pairs / _shape(nearest).pairs
    if contender.role == RIVAL:
        others = [
            past for past in alike if _shape(past) == shape and (past["role"], past["status"]) == (RIVAL, rows.OK)
        ]
        slowest_ms = max(slowest_ms, HOPELESS * min((float(past["step_ms"]) for past in others), default=math.inf))
    if predicted <= slowest_ms:
        return None
    return row | {"status": rows.TOO_SLOW, "note": f"not run: about {predicted / 1e3:.2g} s, from {_shape(nearest)}"}


def _same(a: Row, b: Row, *columns: str) -> bool:
    return all(str(a[column]) == str(b[column]) for column in columns)


def _shape(row: Row) -> Shape:
    return Shape(*(int(row[field]) for field in Shape._fields))
