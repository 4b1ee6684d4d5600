"""The kernel modules."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks
from .median import median_bandwidth
from .moments import moments
from .problem import Operands, Spec, compute_dtype, sum_dtype
from .profiles import DEFAULT_SCALES, Family, Profile

Self = TypeVar("Self", bound="Kernel")
Numbers = Iterable[float] | Tensor
MAX_DEGREE = 64


class Kernel(nn.Module):
    """What the losses ask of a kernel. Only the kernels of this module have fused code behind them."""

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        """The operands with this kernel's tensors, and its plain numbers.

        A bandwidth in `operands` stands for a rule's value. Otherwise the mean rule is left to the backend.
        """
        raise NotImplementedError

    def resolve(self: Self, x: Tensor, y: Tensor | None = None) -> Self:
        """A copy whose `bandwidth`, if that is a rule, is the rule's value on the pooled sample."""
        graph = {id(tensor): tensor for tensor in self.buffers() if not tensor.is_leaf}  # these cannot be deep-copied
        return copy.deepcopy(self, graph)


class RadialKernel(Kernel):
    """`sum over s of weights[s] * f(D / (bandwidth * scales[s]))`, for a squared distance `D`.

    Args:
        bandwidth: A positive number, a tensor (which may be learned), `"mean"` or `"median"`. The two rules take that
            statistic of `D` over the pairs of the pooled sample, without gradient.
        scales: Positive numbers.
        weights: One non-negative number for each scale, or a tensor of them (which may be learned). None is all ones.
    """

    family: ClassVar[Family]
    bandwidth: float | Tensor | str
    weights: tuple[float, ...] | Tensor

    def __init__(
        self, bandwidth: float | Tensor | str = "mean", scales: Numbers = (1,), weights: Numbers | None = None
    ):
        super().__init__()
        self.scales = _numbers("scales", scales, zero=False)
        checks.count("the length of scales", len(self.scales), checks.MAX_TERMS)
        if max(self.scales) > min(self.scales) * checks.MAX_SCALE_RATIO:
            raise ValueError("scales span more than the limit of a factor 2**64")
        if isinstance(bandwidth, str) and bandwidth not in ("mean", "median"):
            raise ValueError(f'bandwidth must be a number, a tensor, "mean" or "median", not {bandwidth!r}')
        self._hold(
            "bandwidth", bandwidth if isinstance(bandwidth, str | Tensor) else checks.number("bandwidth", bandwidth)
        )

        if not isinstance(weights, Tensor):
            weights = (1.0,) * len(self.scales) if weights is None else _numbers("weights", weights, zero=True)
            checks.number("the sum of weights", sum(weights))
        shape = tuple(weights.shape) if isinstance(weights, Tensor) else (len(weights),)
        if shape != (len(self.scales),):
            raise ValueError(
                f"weights must have one entry for each of the {len(self.scales)} scales, not the shape {shape}"
            )
        self._hold("weights", weights)

    def _hold(self, name: str, value: Any) -> None:
        """Register a tensor itself, not a copy, so that gradients reach the caller's tensor."""
        if not isinstance(value, Tensor):
            setattr(self, name, value)
        elif isinstance(checks.tensor(name, value), nn.Parameter) or (value.requires_grad and value.is_leaf):
            self._parameters[name] = value  # type: ignore[assignment]
        else:
            self.register_buffer(name, value)

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return self.family, ()

    def rule_value(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """The value of the bandwidth rule, in the sum dtype."""
        return median_bandwidth(operands, group) if self.bandwidth == "median" else moments(operands).spread

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        x, bandwidth, weights = operands.x, self.bandwidth, self.weights
        if isinstance(weights, Tensor):
            mix = weights.to(x.device, sum_dtype(x.device), non_blocking=x.is_cuda)
            invalid = (mix.detach().amin() < 0) | (mix.detach().amax() == 0)
            mix = mix * torch.ones_like(mix).masked_fill(invalid, torch.nan)
            operands, weights = operands._replace(mix=mix.expand(*x.shape[:-2], -1)), (1.0,) * len(self.scales)
        family, parameters = self._form()
        spec = Spec(Profile(family, self.scales, weights, parameters))
        if isinstance(bandwidth, str):
            if bandwidth == "median" and operands.bandwidth is None:
                operands = operands._replace(bandwidth=self.rule_value(operands, group))
            return operands, spec
        return with_bandwidth("bandwidth", bandwidth, operands._replace(bandwidth=None), spec)

    def resolve(self: Self, x: Tensor, y: Tensor | None = None) -> Self:
        kernel: Any = Kernel.resolve(self, x, y)
        x, other = checks.samples(x, x if y is None else y)
        checks.pooled_rows(len(x) + (0 if y is None else len(other)))
        if isinstance(kernel.bandwidth, str):
            value = kernel.rule_value(Operands(x, None if y is None else other))
            del kernel.bandwidth
            kernel.register_buffer("bandwidth", value.to(compute_dtype(x.dtype)))
        return kernel

    def extra_repr(self) -> str:
        return f"bandwidth={self.bandwidth!r}, scales={self.scales}, weights={self.weights}"


class Gaussian(RadialKernel):
    """`f(t) = exp(-t)`."""

    family = Family.GAUSSIAN


class Laplace(RadialKernel):
    """`f(t) = exp(-sqrt(t))`."""

    family = Family.LAPLACE


class Matern(RadialKernel):
    """The Matérn function of `sqrt(t)` with length scale 1, for `nu` of 1.5 or 2.5."""

    def __init__(
        self,
        bandwidth: float | Tensor | str = "mean",
        scales: Numbers = (1,),
        weights: Numbers | None = None,
        nu: float = 1.5,
    ) -> None:
        super().__init__(bandwidth, scales, weights)
        if nu not in (1.5, 2.5):
            raise ValueError(f"nu must be 1.5 or 2.5, not {nu!r}: Laplace is nu=0.5, and Gaussian the limit")
        self.nu = nu

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return Family.MATERN_3_2 if self.nu == 1.5 else Family.MATERN_5_2, ()


class RationalQuadratic(RadialKernel):
    """`f(t) = (1 + t) ** -alpha`. `alpha=0.5` and `alpha=1` are the two inverse multiquadrics."""

    def __init__(
        self,
        bandwidth: float | Tensor | str = "mean",
        scales: Numbers = (1,),
        weights: Numbers | None = None,
        alpha: float = 1.0,
    ) -> None:
        super().__init__(bandwidth, scales, weights)
        self.alpha = checks.number("alpha", alpha)

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return Family.RATIONAL_QUADRATIC, (self.alpha,)


class Energy(Kernel):
    """`k = -sqrt(D)`, whose MMD is the energy distance. It has no bandwidth."""

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        return operands, Spec(Profile(Family.ENERGY))


class Polynomial(Kernel):
    """`k = (gamma * <x, y> + coef0) ** degree`, the kernel of KID. `gamma=None` is one over the count of features."""

    def __init__(self, degree: int = 3, gamma: float | None = None, coef0: float = 1.0) -> None:
        super().__init__()
        self.degree = checks.count("degree", degree, MAX_DEGREE)
        self.gamma = None if gamma is None else checks.number("gamma", gamma)
        self.coef0 = checks.number("coef0", coef0, zero=True)

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        parameters = (float(self.degree), self.gamma or 0.0, self.coef0)
        return operands, Spec(Profile(Family.POLYNOMIAL, parameters=parameters))

    def extra_repr(self) -> str:
        return f"degree={self.degree}, gamma={self.gamma}, coef0={self.coef0}"


def with_bandwidth(name: str, value: float | Tensor, operands: Operands, spec: Spec) -> tuple[Operands, Spec]:
    """Give a call its fixed bandwidth: a number, or a tensor of one value or one for each problem."""
    x = operands.x
    if not isinstance(value, Tensor):
        if not torch.compiler.is_compiling():
            return operands, spec._replace(bandwidth=value)
        value = x.new_ones((), dtype=sum_dtype(x.device)) * value  # as a tensor, a new value needs no recompilation
    if value.numel() != 1 and value.shape != x.shape[:-2]:
        each = f" or one for each of the {len(x)} problems" if x.ndim == 3 else ""
        raise ValueError(f"{name} must hold one value{each}, not the shape {tuple(value.shape)}")
    value = value.to(x.device, sum_dtype(x.device), non_blocking=x.is_cuda)
    return operands._replace(bandwidth=value.reshape(()).expand(x.shape[:-2]) if value.numel() == 1 else value), spec


def _numbers(name: str, values: Any, zero: bool) -> tuple[float, ...]:
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise ValueError(f"{name} cannot be learned: learn the bandwidth or the weights")
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence of numbers, not {type(values).__name__}: use ({values},)")
    return tuple(checks.number(name, value, zero) for value in values)


_DEFAULT = Gaussian("mean", DEFAULT_SCALES)


def or_default(kernel: Any, name: str = "kernel") -> Kernel:
    """The checked kernel; for None, the five Gaussians at the mean rule. That one is shared, so never store it."""
    if kernel is None:
        return _DEFAULT
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel of mmd_cuda, such as Gaussian() or Energy(), not {kernel!r}")
    return kernel
