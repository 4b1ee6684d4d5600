"""The tensors of each kind of workload."""

import torch

from . import data
from .cases import Inputs, Shape

CLASSES = 31  # of Office-31


def constant(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    return data.samples(shape.n, shape.m, shape.d, device, dtype, batch=(shape.batch,) if shape.batch > 1 else ())


def both_sides(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    return tuple(rows.requires_grad_() for rows in constant(shape, device, dtype))


def one_side(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    x, y = constant(shape, device, dtype)
    return x.requires_grad_(), y


def weighted_reference(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    weights = 0.1 + data.uniform(shape.m, device=device)
    return *one_side(shape, device, dtype), weights / weights.sum()


def with_bandwidth(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    x, y = both_sides(shape, device, dtype)
    return x, y, torch.tensor(data.typical_distance(x), device=device, requires_grad=True)


def with_queries(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    """As many queries as `x` has rows, from its distribution. Only they get a gradient."""
    rows, y = constant(shape._replace(n=2 * shape.n), device, dtype)
    return rows[: shape.n].clone(), y, rows[shape.n :].clone().requires_grad_()


def with_classes(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    labels = (CLASSES * data.uniform(shape.n, device=device)).long()
    probabilities = (8 * data.uniform(shape.m, CLASSES, device=device, seed=2)).softmax(1)
    return *both_sides(shape, device, dtype), labels, probabilities


def two_layers(shape: Shape, device: torch.device, dtype: torch.dtype) -> Inputs:
    """Features, and a classifier's outputs."""
    outputs = data.samples(shape.n, shape.m, CLASSES, device, dtype, seed=1)
    return *both_sides(shape, device, dtype), *(rows.requires_grad_() for rows in outputs)
