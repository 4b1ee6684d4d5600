"""The level and the power of `two_sample_test`, by simulation: `python -m bench.power` prints a Markdown table."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import trange

from mmd_cuda import Energy, Gaussian, Kernel, two_sample_test

Samples = tuple[Tensor, Tensor]
LEVEL = 0.05


def mean_shift(rows: int, shift: float) -> Samples:
    """Standard normals in 10 dimensions; the first feature of `y` is shifted."""
    x, y = torch.randn(2, rows, 10)
    y[:, 0] += shift
    return x, y


def blobs(rows: int, correlation: float) -> Samples:
    """Unit normals on a 3 x 3 grid of spacing 10; within each blob of `y` the two features are correlated."""
    x, y = torch.randn(2, rows, 2)
    y[:, 1] = correlation * y[:, 0] + (1 - correlation**2) ** 0.5 * y[:, 1]
    return x + 10 * torch.randint(3, (rows, 2)), y + 10 * torch.randint(3, (rows, 2))


def laplace(rows: int) -> Tensor:
    """Mean 0 and variance 1."""
    first, second = torch.empty(2, rows).exponential_()
    return (first - second) / 2**0.5


PROBLEMS: dict[str, Callable[[], Samples]] = {
    "Null: normal, d = 10, 100 rows a side": lambda: mean_shift(100, 0),
    "Null: normal, d = 10, 10 against 190 rows": lambda: (torch.randn(10, 10), torch.randn(190, 10)),
    "Null: three values, d = 1, 100 rows a side": lambda: (torch.randint(3, (100,)), torch.randint(3, (100,))),
    "One mean shifted by 0.5, d = 10, 100 rows a side": lambda: mean_shift(100, 0.5),
    "Standard deviation times 1.15, d = 10, 100 rows a side": lambda: (
        torch.randn(100, 10),
        1.15 * torch.randn(100, 10),
    ),
    "Normal against Laplace, d = 1, 200 rows a side": lambda: (torch.randn(200), laplace(200)),
    "Blobs with correlation 0.95, d = 2, 300 rows a side": lambda: blobs(300, 0.95),
}
TESTS: dict[str, Kernel | list[Kernel] | None] = {
    "Default": None,
    '`Gaussian("median")`': Gaussian("median"),
    "`Energy()`": Energy(),
    "Wide list": [Gaussian("median", (4.0**power,)) for power in range(-4, 3)],
}


def rejection_rates(name: str, trials: int, permutations: int, device: str) -> list[float]:
    """For each test, the share of trials with a p-value at or below the level. All tests see the same samples."""
    torch.manual_seed(0)
    pvalues = []
    for _ in trange(trials, desc=name, leave=False):
        x, y = (sample.to(device) for sample in PROBLEMS[name]())
        pvalues += [two_sample_test(x, y, kernel, permutations=permutations).pvalue for kernel in TESTS.values()]
    return (torch.stack(pvalues).view(trials, -1) <= LEVEL).float().mean(0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--null-trials", type=int, default=1000)
    parser.add_argument("--trials", type=int, default=200, help="for each alternative")
    parser.add_argument("--permutations", type=int, default=199)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    print(f"| Samples | Trials | {' | '.join(TESTS)} |\n|---|{'---:|' * (1 + len(TESTS))}")
    for name in PROBLEMS:
        trials = args.null_trials if name.startswith("Null") else args.trials
        rates = rejection_rates(name, trials, args.permutations, args.device)
        print(f"| {name} | {trials} | {' | '.join(f'{rate:.3f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
