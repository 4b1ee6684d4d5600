"""Adapt a classifier from MNIST to the UCI digits with `get_MMD`, and compare its cost with the naive formula's."""

import argparse
import os
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import DEVICE, OUT, Classifier, Digits, mnist, plot_features, save, uci
from torch import Tensor
from tqdm import trange

from mmd_cuda import explain, get_MMD, reference

BATCH = 256
NAIVE_COPIES = 4  # of the N x N x d tensor, alive at once in the naive formula's backward pass
CPU_BUDGET = 1 << 30  # the naive formula is not run on the CPU if it needs more bytes than this


def train(source: Digits, target: Digits, steps: int, adapt: bool) -> Classifier:
    """Learn from the source's labels. The target's labels are never read."""
    torch.manual_seed(0)
    model = Classifier().to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for step in trange(steps, desc="with MMD" if adapt else "without MMD"):
        (images, labels), unlabelled = source.sample(BATCH), target.sample(BATCH).images
        features, logits = model(images)
        loss = F.cross_entropy(logits, labels)
        if adapt:  # the weight rises from 0 to 1, so that the classes form first
            loss = loss + step / steps * get_MMD(features, model.body(unlabelled))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that PyTorch's allocator holds for the call at one time."""
    if DEVICE.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in changes))


def cost(loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> str:
    """The time and the peak memory of forward plus backward."""

    def call() -> None:
        torch.autograd.grad(loss(x, y), (x, y))
        if x.is_cuda:
            torch.cuda.synchronize()

    call()  # compiles and warms up
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 0.3:
        call()
        calls += 1
    return f"{1000 * seconds / calls:>10,.2f} ms {peak_bytes(call) / 2**20:>9,.1f} MiB"


def naive_bytes(x: Tensor, y: Tensor) -> int:
    return NAIVE_COPIES * (len(x) + len(y)) ** 2 * x.shape[1] * x.element_size()


def compare(model: Classifier, source: Digits, target: Digits, batches: list[int]) -> None:
    budget = torch.cuda.mem_get_info()[0] // 2 if DEVICE.type == "cuda" else CPU_BUDGET
    lines, paths = [], {}
    for rows in batches:
        x, y = (model.body(digits.sample(rows).images).detach().requires_grad_() for digits in (source, target))
        need = naive_bytes(x, y)
        naive = cost(reference.get_MMD, x, y) if need <= budget else f"not run: needs {need / 2**30:,.0f} GiB"
        lines.append(f"{rows:>11,}   {cost(get_MMD, x, y):>27}   {naive:>27}")
        paths.setdefault(explain(x, y), []).append(f"{rows:,}")
    print(f"{'rows a side':>11}   {'get_MMD':>27}   {'naive formula':>27}", *lines, sep="\n")
    for path, sizes in paths.items():
        print(f"\nAt {' / '.join(sizes)} rows: {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batches", type=int, nargs="+", default=[32, BATCH, 1024, 8192], help="rows a side to time")
    parser.add_argument("--shown", type=int, default=600, help="images of each data set in the picture")
    parser.add_argument("--picture", type=Path, default=OUT / "demo.png")
    args = parser.parse_args(argv)

    print(f"Training on MNIST and testing on the UCI digits, on {DEVICE}.")
    source, target = mnist(DEVICE), uci(DEVICE)
    plain, adapted = (train(source, target, args.steps, adapt) for adapt in (False, True))
    print(f"\nAccuracy on UCI: {plain.accuracy(target):.1%} without MMD, {adapted.accuracy(target):.1%} with MMD.")
    print("\nTime and peak memory of forward plus backward, on the network's 128 features:", flush=True)
    compare(adapted, source, target, args.batches)
    print("\nDrawing the features.", flush=True)
    save(plot_features({"Without MMD": plain, "With MMD": adapted}, source, target, args.shown), args.picture)


if __name__ == "__main__":
    main()
