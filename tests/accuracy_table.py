"""Prints the table of docs/accuracy.md: python -m tests.accuracy_table"""

import torch

from mmd_cuda import get_MMD, reference

from . import routes, truth
from .hard_inputs import HARD_INPUTS

ROWS = (200, 180)
PATHS = ("cpu", "small", "few", "tiled", "streamed", "wide")

print(f"| Input | Naive | {' | '.join(PATHS)} |\n|---|{'---:|' * (1 + len(PATHS))}")
for name, harden in {"ordinary": lambda x, y: (x, y, {}), **HARD_INPUTS}.items():
    cells = []
    for path, function in [("cpu", reference.get_MMD), *[(path, get_MMD) for path in PATHS]]:
        with routes.taken(path) as route:
            torch.manual_seed(0)
            x, y, options = harden(*route.samples(*ROWS, 8 if path == "few" else 32))
            cells.append("{:.3f} / {:.3f}".format(*truth.errors(*truth.get_mmd_case(function, x, y, **options))))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
