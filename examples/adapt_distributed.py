"""Adapt from MNIST to the UCI digits with the MMD of the global batch, under DDP, autocast and `torch.compile`.

Launch with `torchrun --standalone --nproc-per-node=2 examples/adapt_distributed.py`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import OUT, Classifier, Digits, mnist, plot_features, save, uci
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from mmd_cuda import mmd2


def join() -> torch.device:
    """Join the process group: NCCL if each rank has a GPU of its own, and gloo otherwise."""
    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def train(model: Classifier, source: Digits, target: Digits, steps: int, rows: int, compiler: str) -> float:
    """Train on `rows` images of each data set on this rank. Returns the last step's MMD."""
    device = source.images.device.type
    network = torch.compile(DistributedDataParallel(model), backend=compiler)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    scaler = torch.amp.GradScaler(device, enabled=device == "cuda")
    for step in trange(steps, desc="training", disable=dist.get_rank() > 0):
        (images, labels), unlabelled = source.sample(rows), target.sample(rows).images
        with torch.autocast(device):  # float16 on a GPU, bfloat16 on the CPU
            features, logits = network(torch.cat([images, unlabelled]))
            # Every rank gets the same float32 loss, and DDP's averaging makes its gradient exact.
            discrepancy = mmd2(features[:rows], features[rows:], group=dist.group.WORLD)
            loss = F.cross_entropy(logits[:rows], labels) + step / steps * discrepancy
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return discrepancy.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=256, help="rows of each data set on each rank")
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile")
    parser.add_argument("--shown", type=int, default=600, help="images of each data set in the picture")
    parser.add_argument("--picture", type=Path, default=OUT / "adapt_distributed.png")
    args = parser.parse_args()

    device = join()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)  # the ranks draw different batches; DDP copies rank 0's weights to all
    source, target, model = mnist(device), uci(device), Classifier().to(device)
    last = train(model, source, target, args.steps, args.batch, args.compiler)
    print(f"Rank {rank} on {device}: last MMD {last:.6f}, accuracy on UCI {model.accuracy(target):.1%}\n", end="")
    dist.destroy_process_group()
    if rank == 0:
        save(plot_features({f"{ranks} ranks of {args.batch} rows": model}, source, target, args.shown), args.picture)


if __name__ == "__main__":
    main()
