"""Argument checks and size limits. They read shapes, dtypes and Python numbers, never a tensor's values."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

MAX_ROWS = 1 << 23  # of the pooled sample, wherever the work is quadratic
MAX_FEATURES = 1 << 20
MAX_MATRIX_ENTRIES = 1 << 36
MAX_TERMS = 64  # `kMaxTerms` in csrc/job.h
MAX_SCALE_RATIO = 2.0**64
MAX_PERMUTATIONS = 1 << 24

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def tensor(name: str, value: Any) -> Tensor:
    """A dense tensor of real numbers."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}: use torch.as_tensor({name})")
    if value.is_complex():
        raise TypeError(f"{name} is complex: use torch.view_as_real({name}).flatten(-2)")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested: pass a dense tensor, such as {name}.to_dense()")
    return value


def same_device(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on the device {value.device} but {other_name} is on {other.device}: "
            f"use {name}.to({other_name}.device)"
        )


def sample(name: str, value: Any, batched: bool = False, may_be_empty: bool = False) -> Tensor:
    shape = tensor(name, value).shape
    if len(shape) != 2 + batched:
        if batched:
            raise ValueError(f"with batched=True, {name} must be 3-D (batch, rows, features), not {tuple(shape)}")
        mend = f"{name}.flatten(1)" if len(shape) > 2 else f"{name}[:, None]" if shape else f"{name}.reshape(1, 1)"
        raise ValueError(f"{name} must be 2-D (rows, features), not {tuple(shape)}: use {mend}")
    if not (shape[-1] and (may_be_empty or shape[-2]) and (not batched or shape[0])):
        raise ValueError(f"{name} is empty, of shape {tuple(shape)}: it needs at least one row and one feature")
    if shape[-1] > MAX_FEATURES:
        raise ValueError(f"{name} has {shape[-1]:,} features, past the limit of {MAX_FEATURES:,}")
    return value


def samples(
    x: Any, y: Any, names: tuple[str, str] = ("x", "y"), batched: bool = False, may_be_empty: bool = False
) -> tuple[Tensor, Tensor]:
    """Two samples that can be compared, in one floating dtype."""
    x, y = sample(names[0], x, batched, may_be_empty), sample(names[1], y, batched, may_be_empty)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"{names[0]} has {x.shape[-1]} features but {names[1]} has {y.shape[-1]}: the last dimensions must be equal"
        )
    if batched and x.shape[0] != y.shape[0]:
        raise ValueError(f"{names[0]} has a batch of {x.shape[0]} but {names[1]} of {y.shape[0]}: use .expand() on one")
    same_device(names[1], y, names[0], x)
    if x.dtype == y.dtype and x.dtype in _FLOATS:
        return x, y
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    return x.to(dtype), y.to(dtype)


def pooled_rows(rows: int, names: str = "x and y") -> None:
    if rows > MAX_ROWS:
        raise ValueError(f"{names} have {rows:,} rows together, past the limit of {MAX_ROWS:,}: use a subsample")


def matrix_size(n: int, m: int) -> None:
    if n * m > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"a kernel matrix of {n:,} x {m:,} is past the limit of {MAX_MATRIX_ENTRIES:,} entries: "
            "the losses do not store it"
        )


def estimator(name: Any, n: int | None = None, m: int | None = None) -> None:
    """The estimator's name and, where they are given, the row counts that it needs."""
    if name not in ("biased", "unbiased", "linear"):
        raise ValueError(f'estimator must be "biased", "unbiased" or "linear", not {name!r}')
    if n is None or m is None:
        return
    if name == "linear" and n != m:
        raise ValueError(f'estimator="linear" needs samples of equal size, not {n} and {m} rows: cut the longer one')
    if name != "biased" and (n < 2 or m < 2):
        raise ValueError(f'estimator="{name}" needs at least two rows a side, not {n} and {m}')


def number(name: str, value: Any, zero: bool = False) -> float:
    """A finite number above 0, or from 0 on if `zero`."""
    if not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    value = float(value)
    if not ((value >= 0 if zero else value > 0) and value < math.inf):
        raise ValueError(f"{name} must be finite and {'non-negative' if zero else 'positive'}, not {value}")
    return value


def count(name: str, value: Any, most: int) -> int:
    if not isinstance(value, int | Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be from 1 to the limit of {most:,}, not {value}")
    return int(value)
