"""The class-wise and the joint MMD of domain adaptation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import checks
from .joint import Weighting, linear_estimate, quadratic_form
from .kernels import Kernel, or_default
from .problem import compute_dtype, pair_counts, sum_dtype


def lmmd(
    source: Tensor, target: Tensor, source_labels: Tensor, target_probs: Tensor, kernel: Kernel | None = None
) -> Tensor:
    """DSAN's local MMD: the mean of the weighted MMDs of the classes that both sides show; 0 if there is none.

    Args:
        source: `(n, d)`.
        target: `(m, d)`.
        source_labels: `(n,)` integers from 0 to `classes - 1`.
        target_probs: `(m, classes)`, non-negative. They get no gradient. The target shows the classes of their argmax.
        kernel: As in `mmd2`.
    """
    source, target = checks.samples(source, target, ("source", "target"))
    checks.pooled_rows(source.shape[0] + target.shape[0], "source and target")
    labels, probs = checks.tensor("source_labels", source_labels), checks.tensor("target_probs", target_probs)
    if labels.is_floating_point():
        raise TypeError(f"source_labels must be integers, not {labels.dtype}: use source_labels.long()")
    if labels.shape != source.shape[:1]:
        raise ValueError(
            f"source_labels must have the shape ({len(source)},), a class a row, not {tuple(labels.shape)}"
        )
    if probs.ndim != 2 or probs.shape[0] != target.shape[0] or not probs.shape[1]:
        raise ValueError(f"target_probs must have the shape ({len(target)}, classes), not {tuple(probs.shape)}")
    checks.same_device("source_labels", labels, "source", source)
    checks.same_device("target_probs", probs, "target", target)

    weighting = _class_weighting(labels.long(), probs.byte() if probs.dtype == torch.bool else probs.detach())
    return quadratic_form([(source, target, or_default(kernel))], weighting, False).to(compute_dtype(source.dtype))


def _class_weighting(labels: Tensor, probs: Tensor) -> Weighting:
    """A column for each class that can be shared: one-hot over its count, then minus the probability over its sum."""
    n, (m, classes), dtype = labels.shape[0], probs.shape, sum_dtype(probs.device)
    inside = labels.clamp(0, classes - 1)
    counts = labels.new_zeros(classes).scatter_add(0, inside, torch.ones_like(labels))
    masses = probs.sum(0, dtype=dtype)
    shared = (counts * masses > 0) & torch.zeros_like(counts).scatter(0, probs.argmax(1), 1).bool()
    valid = (inside == labels).all() & (probs.amin() >= 0) & (masses.sum() < torch.inf)
    divisor = torch.where(valid, shared.sum(dtype=dtype).clamp_min(1), torch.nan)
    rank = min(classes, n, m)
    kept = shared.to(dtype).sort(descending=True, stable=True).indices[:rank]
    units = torch.where(shared, torch.stack([counts.to(dtype), -masses]).reciprocal(), 0)[:, kept]

    def factors(rows: Tensor, *tables: Tensor) -> tuple[Tensor, Tensor]:
        labels, probs, kept, units, divisor = tables
        as_source = (labels[rows.clamp_max(n - 1), None] == kept) * units[0]
        as_target = probs[(rows - n).clamp_min(0)[:, None], kept] * units[1]
        weights = torch.where(rows[:, None] < n, as_source, as_target)
        return weights / divisor, weights

    return Weighting(factors, (labels, probs, kept, units, divisor), rank)


def jmmd(
    source_layers: Sequence[Tensor],
    target_layers: Sequence[Tensor],
    kernels: Sequence[Kernel | None] | None = None,
    *,
    estimator: str = "biased",
) -> Tensor:
    """The joint MMD of several layers of features, whose kernel is the product of the layers' kernels.

    Args:
        source_layers: For each layer an `(n, d)` tensor; `d` may differ between layers.
        target_layers: For each layer an `(m, d)` tensor.
        kernels: One for each layer, as in `mmd2`. A bandwidth rule sees its own layer.
        estimator: As in `mmd2`.
    """
    count = len(_sequence("source_layers", source_layers, None))
    _sequence("target_layers", target_layers, count)
    layers = []
    for k, kernel in enumerate([None] * count if kernels is None else _sequence("kernels", kernels, count)):
        names = (f"source_layers[{k}]", f"target_layers[{k}]")
        x, y = checks.samples(source_layers[k], target_layers[k], names)
        checks.same_device(names[0], x, "source_layers[0]", source_layers[0])
        if (x.shape[0], y.shape[0]) != (source_layers[0].shape[0], target_layers[0].shape[0]):
            raise ValueError(f"{names[0]} and {names[1]} must have the same rows as the first layer's")
        layers.append((x, y, or_default(kernel, f"kernels[{k}]")))
    n, m = x.shape[0], y.shape[0]
    checks.estimator(estimator, n, m)
    dtype = torch.float64 if any(layer[0].dtype == torch.float64 for layer in layers) else torch.float32
    if dtype == torch.float64:
        layers = [(x.double(), y.double(), kernel) for x, y, kernel in layers]
    if estimator == "linear":
        return linear_estimate(layers)

    checks.pooled_rows(n + m, "source_layers and target_layers")
    xx, xy, yy = (1 / pairs for pairs in pair_counts(n, m, estimator == "unbiased"))

    def factors(rows: Tensor) -> tuple[Tensor, Tensor]:
        in_y = (rows >= n).to(sum_dtype(rows.device))
        in_x = 1 - in_y
        return torch.stack([in_x * xx - in_y * xy, in_y * yy - in_x * xy], 1), torch.stack([in_x, in_y], 1)

    return quadratic_form(layers, Weighting(factors, (), 2), estimator == "unbiased").to(dtype)


def _sequence(name: str, value: Any, length: int | None) -> Sequence[Any]:
    if not isinstance(value, Sequence | torch.nn.ModuleList):
        raise TypeError(f"{name} must be a list with an entry for each layer, not {type(value).__name__}")
    if not len(value) or length not in (None, len(value)):
        raise ValueError(f"{name} must have {length or 'one or more'} entries, one for each layer, not {len(value)}")
    return list(value)
