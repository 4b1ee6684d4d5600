"""What a kernel's settings may be. Each check returns the value to keep."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import checks


def bandwidth(value: Any) -> float | Tensor | str:
    if isinstance(value, Tensor):
        return checks.tensor("bandwidth", value)
    if not isinstance(value, str):
        return checks.number("bandwidth", value)
    if value not in ("mean", "median"):
        raise ValueError(f'bandwidth must be a number, a tensor, "mean" or "median", not {value!r}')
    return value


def scales(values: Any) -> tuple[float, ...]:
    numbers = _numbers("scales", values, zero=False)
    checks.count("the length of scales", len(numbers), checks.MAX_TERMS)
    if max(numbers) > min(numbers) * checks.MAX_SCALE_RATIO:
        raise ValueError("scales span more than the limit of a factor 2**64")
    return numbers


def weights(values: Any) -> tuple[float, ...] | Tensor:
    if isinstance(values, Tensor):
        if checks.tensor("weights", values).ndim != 1:
            raise ValueError(f"weights must have one entry for each scale, not the shape {tuple(values.shape)}")
        return values
    numbers = _numbers("weights", values, zero=True)
    checks.number("the sum of weights", sum(numbers))
    return numbers


def nu(value: Any) -> float:
    if value not in (1.5, 2.5):
        raise ValueError(f"nu must be 1.5 or 2.5, not {value!r}: Laplace is nu=0.5, and Gaussian the limit")
    return float(value)


def _numbers(name: str, values: Any, zero: bool) -> tuple[float, ...]:
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise ValueError(f"{name} cannot be learned: learn the bandwidth or the weights")
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of numbers, not {type(values).__name__}: use ({values},)")
    return tuple(checks.number(name, value, zero) for value in values)


def sparing(convert: Callable[[Tensor], Tensor], spared: Iterable[Tensor | None]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`: a model's `.half()` leaves the `spared` tensors their dtype, whose range they need."""
    identities = {id(tensor) for tensor in spared}

    def spare(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        is_narrowed = converted.dtype != tensor.dtype and converted.dtype in (torch.float16, torch.bfloat16)
        return tensor.to(converted.device) if is_narrowed and id(tensor) in identities else converted

    return spare
