"""Runs each example small, and checks what it prints and draws."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

from mmd_cuda import get_MMD, reference

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports an example by its name. One thread runs it: on a busy machine, small steps wait on a second."""
    monkeypatch.syspath_prepend(EXAMPLES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.fixture
def picture(tmp_path):
    return tmp_path / "out" / "picture.png"


def numbers(pattern, text):
    match = re.search(pattern, text)
    assert match, text
    return [float(group) for group in match.groups()]


def assert_drawn(picture):
    """Axes and titles are grey, so colour is data."""
    pixels = imread(picture)[..., :3]
    assert (pixels.max(2) - pixels.min(2) > 0.2).sum() > 500


def test_demo(example, picture, capsys, monkeypatch):
    demo = example("demo")
    monkeypatch.setattr(demo, "CPU_BUDGET", 1 << 26)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 27, 1 << 27))
    demo.main(["--steps=300", "--batches", "32", "1024", "--shown=60", f"--picture={picture}"])
    out, err = capsys.readouterr()
    plain, adapted = numbers(r"([\d.]+)% without MMD, ([\d.]+)% with MMD", out)
    assert 60 < plain < adapted - 3
    fused, naive = numbers(r" 32 +[\d.,]+ ms +([\d.]+) MiB +[\d.,]+ ms +([\d.]+) MiB", out)
    assert fused < naive
    assert re.search(r"1,024 .* MiB +not run: needs 8 GiB", out)
    assert re.search(r"rows: (torch|cuda|triton) backend", out)
    assert "300/300" in err
    assert_drawn(picture)


def test_demo_states_the_naive_formulas_real_need(example):
    demo = example("demo")
    x, y = (torch.randn(64, 128, device=demo.DEVICE, requires_grad=True) for _ in range(2))
    measured = demo.peak_bytes(lambda: torch.autograd.grad(reference.get_MMD(x, y), (x, y)))
    assert measured == pytest.approx(demo.naive_bytes(x, y), rel=0.05)


def test_dead_features_give_no_loss_and_no_gradient(example):
    digits = example("digits")
    model, target = digits.Classifier().to(digits.DEVICE), digits.uci(digits.DEVICE)
    torch.nn.init.constant_(model.body[2].bias, -100)
    loss = get_MMD(model.body(target.sample(32).images), model.body(target.sample(32).images))
    assert loss == 0
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss, list(model.body.parameters())))


def test_distributed_adaptation(picture):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--steps=100", "--batch=64", "--compiler=aot_eager", "--shown=60", f"--picture={picture}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],  # one GPU at most: gloo
        "OMP_NUM_THREADS": "1",
    }
    command = [*launch, "--nproc-per-node=2", EXAMPLES / "adapt_distributed.py", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, second = (numbers(rf"Rank {rank} .* MMD ([\d.]+), .* ([\d.]+)%", done.stdout) for rank in range(2))
    assert first == second  # though each rank draws its own batches
    assert 0 < first[0] < 0.25  # about 0.5 if the MMD gives no gradient
    assert first[1] > 50
    assert_drawn(picture)


def test_generator(example, picture, capsys):
    example("generator").main(["--steps=120", "--batch=128", f"--picture={picture}"])
    first, last = numbers(r"fell from ([\d.]+) to (\d+\.\d+)", capsys.readouterr().out)
    assert 0 < last < first / 40
    assert_drawn(picture)


def test_drift(example, picture, capsys):
    example("drift").main(["--rows=400", "--turned=0.3", f"--picture={picture}"])
    out = capsys.readouterr().out
    assert numbers(r"Fresh batch: p = ([\d.]+), no sign of drift", out)[0] > 0.05
    assert numbers(r"Drifted batch: p = ([\d.]+), drift", out)[0] < 0.01
    assert numbers(r"(\d+)% were turned", out)[0] > 70
    assert_drawn(picture)
