"""The benchmark compares equal things, survives its rivals, and reports from its rows. Nothing here is timed."""

import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import comparison, floor, measure, memory, report, rows, runner, truth, tune
from bench.cases import ASIDE, OURS, RIVAL, Case, Contender, Shape, always
from bench.plan import Selection, plan
from bench.worker import Worker
from bench.workloads import WORKLOADS

CPU = torch.device("cpu")
SMALL = Case("grid", Shape(12, 9, 5), "float32")
GRID = WORKLOADS["grid"]


def timed_row(contender: str, n: int, step_ms: float | None, status: str = rows.OK) -> rows.Row:
    row = rows.identity(Case("grid", Shape(n, n, 64), "float32"), GRID.contender(contender))
    row |= {"status": status, "card": "A card", "versions": "torch 2"}
    if step_ms is None:
        return row
    return row | {"step_ms": step_ms, "peak_mib": 1.0, "loss_error": 1e-7, "gradient_error": 1e-6}


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.truth])
def test_rivals_and_truth_compute_what_we_do(name: str) -> None:
    workload = WORKLOADS[name]
    equal_sides = name in ("linear", "kid")
    shape = Shape(24, 24 if equal_sides else 19, 6, 3 if name == "energy" else 1)
    inputs = workload.inputs(shape, CPU, torch.float32)
    expected = workload.truth(inputs, shape)
    for contender in workload.contenders:
        builds_code = contender.compiled or "pykeops" in contender.packages
        if contender.role in (OURS, RIVAL) and contender.is_installed() and not builds_code:
            errors = truth.errors(*measure.Step(contender, inputs)(), expected)
            assert len(errors) == 1 + any(tensor.requires_grad for tensor in inputs)
            assert all(error < 2e-3 for error in errors.values()), (contender.name, errors)


def test_truth_checks_a_large_sample_on_some_rows() -> None:
    shape = Shape(1100, 1030, 2)
    inputs = GRID.inputs(shape, CPU, torch.float64)
    expected = truth.ladder_loss(inputs, shape)
    assert expected.stride == 2
    assert all(
        error < 1e-9 for error in truth.errors(*measure.Step(GRID.contender("ours"), inputs)(), expected).values()
    )


def test_the_shares_of_two_ranks_add_up_to_the_loss() -> None:
    workload = WORKLOADS["ranks"]
    x, y = workload.inputs(Shape(64, 64, 4), CPU, torch.float32)
    whole, half = (workload.contender(name).function((x, y)) for name in ("one-device", "2-ranks"))
    other_half = workload.contender("2-ranks").function((x.roll(32, 0), y.roll(32, 0)))
    torch.testing.assert_close(half() + other_half(), whole(), rtol=1e-4, atol=0)
    assert all(contender.role == ASIDE for contender in workload.contenders)


def test_peak_memory_counts_what_is_freed_again() -> None:
    assert 4 << 20 <= memory.peak(lambda: [torch.ones(1 << 20).sum() for _ in range(3)], CPU) < 5 << 20


def test_a_rival_too_large_for_the_host_is_a_row_and_never_runs() -> None:
    case = Case("grid", Shape(10**6, 10**6, 2048), "float32")
    row = measure.measure(case, GRID.contender("naive"), CPU, 0.001)
    assert (row["status"], row["note"][:7]) == (rows.OUT_OF_MEMORY, "not run")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), rows.OUT_OF_MEMORY),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), rows.OUT_OF_MEMORY),
        (ValueError("no such option"), rows.FAILED),
    ],
)
def test_a_rival_that_raises_is_a_row(error: Exception, status: str) -> None:
    def fail(*_: torch.Tensor) -> torch.Tensor:
        raise error

    row = measure.measure(SMALL, Contender("faulty", RIVAL, always(fail)), CPU, 0.001)
    assert row["status"] == status
    assert str(error) in row["note"]


def test_a_run_saves_its_rows_and_can_go_on(tmp_path: Path) -> None:
    jobs = plan(Selection(workloads=["grid"], shapes=[SMALL.shape], contenders=["ours", "ours-cuda", "naive"]), False)
    runner.run(jobs, tmp_path, Worker(CPU, seconds=0.001, timeout=600), slowest_ms=math.inf)
    ours, forced, naive = rows.read(tmp_path)
    assert [row["status"] for row in (ours, forced, naive)] == [rows.OK, rows.CANNOT_SERVE, rows.OK]
    assert all(ours[column] for column in rows.COLUMNS if not column.startswith("replay"))
    assert float(ours["gradient_error"]) < 2e-5
    assert not runner.pending(jobs, tmp_path)


def test_a_slow_rival_is_left_out_only_where_another_is_much_faster() -> None:
    case, naive = Case("grid", Shape(1024, 1024, 64), "float32"), GRID.contender("naive")
    history = [timed_row("naive", 128, 100.0)]
    assert runner.foreseen(case, naive, history, 1000) is None
    assert runner.foreseen(case, naive, [*history, timed_row("three-product", 1024, 5000.0)], 1000) is None
    row = runner.foreseen(case, naive, [*history, timed_row("three-product", 1024, 50.0)], 1000)
    assert row is not None and row["status"] == rows.TOO_SLOW


def test_the_report_is_drawn_from_the_rows(tmp_path: Path) -> None:
    for row in (
        timed_row("ours", 32, 1.0),
        timed_row("ours-torch", 32, 0.5),
        timed_row("three-product", 32, 3.0),
        timed_row("naive", 32, 2.0),
        timed_row("ours", 1024, 10.0),
        timed_row("three-product", 1024, 80.0),
        timed_row("naive", 1024, None, rows.OUT_OF_MEMORY),
        timed_row("ours", 65536, 500.0),
    ):
        rows.append(tmp_path, row)
    cells = comparison.compare(comparison.load(tmp_path))
    assert list(cells.rival_contender[:2]) == ["naive", "three-product"]
    assert "| grid | float32 | 2 of 3 | 4x | 2x | 32 x 64 |" in report.write(tmp_path)
    text = (tmp_path / report.FILE).read_text()
    assert rows.OUT_OF_MEMORY in text
    for plot in ("time", "memory", "speedup", "error"):
        assert f"({plot}-float32.png)" in text
        assert (tmp_path / f"{plot}-float32.png").exists()


def test_a_nan_of_ours_is_reported_as_a_failure(tmp_path: Path) -> None:
    faulty = Contender("ours", OURS, always(lambda x, y: (x.sum() + y.sum()) * math.nan))
    row = measure.measure(SMALL._replace(workload="gaussian"), faulty, CPU, 0.001)
    rows.append(tmp_path, row | rows.environment(CPU))
    assert "| ours | ok | inf |" in report.write(tmp_path)


def test_the_full_preset_holds_the_grid_of_the_contract() -> None:
    cases = {case for case, _ in plan(Selection("full", ["grid"]), on_gpu=True)}
    assert cases == {
        Case("grid", Shape(n, n, d), dtype)
        for n in (32, 128, 1024, 4096, 16384, 65536)
        for d in (3, 64, 256, 2048)
        for dtype in ("float32", "tf32", "bfloat16")
    }


def test_the_floor_names_the_busiest_unit() -> None:
    rates = floor.Rates(products=4e14, fma=3e13, exponentials=4e12, bytes=3e12, launches=2e5, graph_launches=1e6)
    floors = {(n, d): floor.floor(Shape(n, n, d), "float32", True, rates) for n in (32, 16384) for d in (3, 2048)}
    assert [found.bound for found in floors.values()] == ["launches", "launches", "FMA", "tensor cores"]
    assert floors[16384, 2048].ms == pytest.approx(3 * 1.5 * 32768**2 * 2048 / 4e14 * 1e3)


def test_tuning_tries_each_tile_and_path(card):
    key, tile = ("streamed", True, 64), tune.Tile(128, 128, 0, 8, 2)
    with (
        mock.patch.multiple(tune, CANDIDATES={"streamed": [tile]}),
        mock.patch.multiple(tune.tiles, TABLES={}, COMPACT={key: tune.tiles.COMPACT[key]}),
        mock.patch.object(tune.timing, "measure", side_effect=[tune.timing.Timing(ms, 0) for ms in (2, 1)]),
    ):
        (line,) = map(tune.verdict, tune.tile_trials(torch.empty(0, device=card).device, 9))
    assert line.startswith(f"{key}: {tile}")
    with mock.patch.object(tune, "CROSSINGS", [(9, 3)]), mock.patch.object(tune.timing, "elapsed", return_value=1e4):
        (line,) = map(tune.verdict, tune.path_trials(torch.empty(0, device=card).device))
    assert all(path in line for path in ("small", "few", "tiled", "streamed", "wide"))
