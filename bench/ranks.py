"""One rank's share of a global-batch loss, on one device, and a model of the communication that goes with it.

A share is a rank's rows against all columns, with their gradient. The baseline, `NO_SYMMETRY`, is one sweep of N rows
against N other rows with the gradient of the first: the N^2 pairs that the ranks divide, with no symmetry for any path
to use. `ONE_DEVICE` is the sweep that a single process really runs, with symmetry where its path has it. A share can
exceed 100% of the baseline's pace where the path uses symmetry among the rank's own rows.
"""

from functools import partial

from torch import Tensor

import mmd_cuda
from mmd_cuda.backends.primitives import sweep
from mmd_cuda.problem import Operands

from . import data
from .cases import ASIDE, Contender, Function
from .rivals import LADDER

RANKS = (2, 4, 8, 16, 32, 64)
ONE_DEVICE, NO_SYMMETRY = "one-device", "no-symmetry"

# Assumed, not measured: NVLink within a node of eight GPUs, and one 400 Gb/s port for each GPU between nodes.
NODE_RANKS, NODE_BYTES_PER_SECOND, NETWORK_BYTES_PER_SECOND = 8, 300e9, 50e9
COLLECTIVES, LATENCY_SECONDS = 4, 30e-6  # the shards' sizes, x, y and the loss


def communication_ms(ranks: int, global_bytes: int) -> float:
    """Ring all-gathers of the global batch, overlapped with nothing."""
    rate = NODE_BYTES_PER_SECOND if ranks <= NODE_RANKS else NETWORK_BYTES_PER_SECOND
    return 1e3 * (COLLECTIVES * LATENCY_SECONDS + global_bytes * (ranks - 1) / ranks / rate)


def share_name(ranks: int) -> str:
    return f"{ranks}-ranks"


def _sweep(x: Tensor, y: Tensor, gradient: tuple[bool, bool], **changes: object) -> Function:
    operands, spec = mmd_cuda.Gaussian("mean", LADDER).bind(Operands(x, y))
    spec = spec._replace(precise=True, **changes)
    return lambda *_: sweep(operands, spec, gradient=gradient).loss


def _share(x: Tensor, y: Tensor, ranks: int) -> Function:
    return _sweep(x, y, (True, True), share=(max(1, len(x) // ranks), max(1, len(y) // ranks)))


def _rectangle(x: Tensor, y: Tensor) -> Function:
    rows = len(x) + len(y)
    return _sweep(*data.samples(rows, rows, x.shape[1], x.device, x.dtype), (True, False), blocks=(0.0, -1.0, 0.0))


CONTENDERS = [
    Contender(ONE_DEVICE, ASIDE, partial(_sweep, gradient=(True, True))),
    Contender(NO_SYMMETRY, ASIDE, _rectangle),
    *(Contender(share_name(ranks), ASIDE, partial(_share, ranks=ranks)) for ranks in RANKS),
]
