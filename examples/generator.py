"""Train a generator of 8 x 8 digits by MMD alone: no discriminator, and all the UCI digits in every step."""

import argparse
from pathlib import Path

import torch
from digits import DEVICE, OUT, save, uci
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

from mmd_cuda import Gaussian, ReferenceMMD

NOISE = 12


def train(real: Tensor, steps: int, batch: int) -> tuple[nn.Module, Tensor]:
    """The generator, and the loss of each step."""
    layers = [nn.Linear(NOISE, 128), nn.ReLU(), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64), nn.Sigmoid()]
    generator = nn.Sequential(*layers).to(DEVICE)
    # The real digits fix the bandwidth, and their own term is computed once. The narrow Gaussians sharpen the strokes.
    mmd = ReferenceMMD(real, Gaussian("median", scales=(1 / 8, 1 / 4, 1 / 2, 1)))
    optimizer = torch.optim.Adam(generator.parameters(), lr=5e-3)
    losses = real.new_empty(steps)
    for step in trange(steps, desc="training"):
        loss = mmd(generator(torch.randn(batch, NOISE, device=DEVICE)))
        optimizer.zero_grad()
        loss.sqrt().backward()  # the root keeps the gradient large as the loss nears 0
        optimizer.step()
        losses[step] = loss.detach()
    return generator, losses


def plot(real: Tensor, generated: Tensor, losses: Tensor) -> Figure:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    *panels, curve = figure.subplots(1, 3)
    for axes, images, title in zip(panels, (real, generated), ("Real", "Generated"), strict=True):
        framed = nn.functional.pad(images[:64].view(8, 8, 8, 8), (1, 1, 1, 1))
        axes.imshow(framed.transpose(1, 2).reshape(80, 80).tolist(), cmap="gray_r", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
    curve.plot(losses.tolist())
    curve.set(title="Squared MMD", xlabel="step", yscale="log")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch", type=int, default=2048, help="generated rows in each step")
    parser.add_argument("--picture", type=Path, default=OUT / "generator.png")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    real = uci(DEVICE)
    generator, losses = train(real.images, args.steps, args.batch)
    print(f"The squared MMD fell from {losses[0]:.5f} to {losses[-1]:.5f}.")
    with torch.no_grad():
        save(plot(real.sample(64).images, generator(torch.randn(64, NOISE, device=DEVICE)), losses), args.picture)


if __name__ == "__main__":
    main()
