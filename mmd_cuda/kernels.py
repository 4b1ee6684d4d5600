"""The kernel modules."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import checks, settings
from .autograd.modes import is_transformed
from .median import median_bandwidth
from .moments import moments
from .problem import Operands, Spec, compute_dtype, sum_dtype
from .profiles import DEFAULT_SCALES, Family, Profile

Numbers = Iterable[float] | Tensor
MAX_DEGREE = 64


class Kernel(nn.Module):
    """What the losses ask of a kernel. Only the kernels of this module have fused code behind them."""

    checked: ClassVar[dict[str, Callable[[Any], Any]]] = {}  # setting -> its check, which gives the value to keep

    def __setattr__(self, name: str, value: Any) -> None:
        """Checks each setting. A tensor is registered itself, so that gradients reach the caller's."""
        if name not in self.checked:
            return super().__setattr__(name, value)
        value = self.checked[name](value)
        for table in (self._parameters, self._buffers, self.__dict__):
            table.pop(name, None)
        if not isinstance(value, Tensor):
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            self._parameters[name] = value  # type: ignore[assignment]
        else:
            self.register_buffer(name, value)

    @property
    def rule(self) -> str | None:
        """`"mean"` or `"median"` if the bandwidth follows the data, and None if not."""
        bandwidth = getattr(self, "bandwidth", None)
        return bandwidth if isinstance(bandwidth, str) else None

    def _adopt(self, is_replaced: Callable[[str, Tensor], bool]) -> None:
        """PyTorch can change a plain learned tensor in place, but can replace only an `nn.Parameter`."""
        for name, tensor in self._parameters.items():
            if tensor is not None and not isinstance(tensor, nn.Parameter) and is_replaced(name, tensor):
                self._parameters[name] = nn.Parameter(tensor, tensor.requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        always = torch.__future__.get_overwrite_module_params_on_conversion()
        self._adopt(lambda _, tensor: always or fn(tensor).is_meta != tensor.is_meta)
        return super()._apply(settings.sparing(fn, self.buffers()), recurse)

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        """The operands with this kernel's tensors, and its plain numbers.

        A bandwidth in `operands` stands for a rule's value. Otherwise the mean rule is left to the backend.
        """
        raise NotImplementedError

    def resolve(self, x: Tensor, y: Tensor | None = None) -> Self:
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
    checked: ClassVar = {"bandwidth": settings.bandwidth, "scales": settings.scales, "weights": settings.weights}
    bandwidth: Any
    scales: Any
    weights: Any

    def __init__(
        self, bandwidth: float | Tensor | str = "mean", scales: Numbers = (1,), weights: Numbers | None = None
    ):
        super().__init__()
        self.bandwidth, self.scales = bandwidth, scales
        self.weights = (1.0,) * len(self.scales) if weights is None else weights
        self._check_terms()

    def _check_terms(self) -> None:
        if len(self.weights) != len(self.scales):
            raise ValueError(
                f"weights must have one entry for each of the {len(self.scales)} scales, not {len(self.weights)}"
            )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, metadata: Any, *rest: Any) -> None:
        """The state of a resolved kernel also opens in the kernel that it was resolved from."""
        if self.rule and prefix + "bandwidth" in state:
            self.bandwidth = state[prefix + "bandwidth"].detach().clone()
        self._adopt(lambda name, _: metadata.get("assign_to_params_buffers") and prefix + name in state)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return self.family, ()

    def rule_value(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> Tensor:
        """The value of the bandwidth rule, in the sum dtype."""
        return median_bandwidth(operands, group) if self.rule == "median" else moments(operands).spread

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        self._check_terms()
        x, bandwidth, weights = operands.x, self.bandwidth, self.weights
        if isinstance(weights, Tensor):
            mix = _beside(weights, x)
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

    def resolve(self, x: Tensor, y: Tensor | None = None) -> Self:
        kernel: Any = Kernel.resolve(self, x, y)
        x, other = checks.samples(x, x if y is None else y)
        checks.pooled_rows(len(x) + (0 if y is None else len(other)))
        if kernel.rule:
            value = kernel.rule_value(Operands(x, None if y is None else other))
            kernel.bandwidth = value.to(compute_dtype(x.dtype))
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

    checked: ClassVar = {**RadialKernel.checked, "nu": settings.nu}

    def __init__(
        self,
        bandwidth: float | Tensor | str = "mean",
        scales: Numbers = (1,),
        weights: Numbers | None = None,
        nu: float = 1.5,
    ) -> None:
        super().__init__(bandwidth, scales, weights)
        self.nu = nu

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return Family.MATERN_3_2 if self.nu == 1.5 else Family.MATERN_5_2, ()


class RationalQuadratic(RadialKernel):
    """`f(t) = (1 + t) ** -alpha`. `alpha=0.5` and `alpha=1` are the two inverse multiquadrics."""

    checked: ClassVar = {**RadialKernel.checked, "alpha": partial(checks.number, "alpha")}

    def __init__(
        self,
        bandwidth: float | Tensor | str = "mean",
        scales: Numbers = (1,),
        weights: Numbers | None = None,
        alpha: float = 1.0,
    ) -> None:
        super().__init__(bandwidth, scales, weights)
        self.alpha = alpha

    def _form(self) -> tuple[Family, tuple[float, ...]]:
        return Family.RATIONAL_QUADRATIC, (self.alpha,)


class Energy(Kernel):
    """`k = -sqrt(D)`, whose MMD is the energy distance. It has no bandwidth."""

    def bind(self, operands: Operands, group: "dist.ProcessGroup | None" = None) -> tuple[Operands, Spec]:
        return operands, Spec(Profile(Family.ENERGY))


class Polynomial(Kernel):
    """`k = (gamma * <x, y> + coef0) ** degree`, the kernel of KID. `gamma=None` is one over the count of features."""

    checked: ClassVar = {
        "degree": partial(checks.count, "degree", most=MAX_DEGREE),
        "gamma": lambda gamma: None if gamma is None else checks.number("gamma", gamma),
        "coef0": partial(checks.number, "coef0", zero=True),
    }

    def __init__(self, degree: int = 3, gamma: float | None = None, coef0: float = 1.0) -> None:
        super().__init__()
        self.degree, self.gamma, self.coef0 = degree, gamma, coef0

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
    value = _beside(value, x)
    return operands._replace(bandwidth=value.reshape(()).expand(x.shape[:-2]) if value.numel() == 1 else value), spec


def _beside(values: Tensor, x: Tensor) -> Tensor:
    """On x's device in the sum dtype. A few constants on the host are filled in, since no graph can capture a copy."""
    dtype = sum_dtype(x.device)
    on_host = values.is_cpu and not x.is_cpu and values.numel() <= checks.MAX_TERMS
    if on_host and not (values.requires_grad or torch.compiler.is_compiling() or is_transformed()):
        return torch.stack([x.new_full((), value, dtype=dtype) for value in values.flatten().tolist()]).view_as(values)
    return values.to(x.device, dtype)


_DEFAULT = Gaussian("mean", DEFAULT_SCALES)


def or_default(kernel: Any, name: str = "kernel") -> Kernel:
    """The checked kernel; for None, the five Gaussians at the mean rule. That one is shared, so never store it."""
    if kernel is None:
        return _DEFAULT
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel of mmd_cuda, such as Gaussian() or Energy(), not {kernel!r}")
    return kernel
