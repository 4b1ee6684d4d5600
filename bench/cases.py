"""The vocabulary of the suite: a workload, at a shape and a dtype, is a case, which each contender runs."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]  # those that require a gradient are differentiated
Function = Callable[..., Tensor]  # of the inputs

OURS, BACKEND, RIVAL, ASIDE = "ours", "backend", "rival", "aside"  # an aside computes something else, for scale


class Shape(NamedTuple):
    n: int
    m: int
    d: int
    batch: int = 1

    @property
    def pairs(self) -> int:
        return self.batch * (self.n + self.m) ** 2

    def __str__(self) -> str:
        rows = f"{self.n}" if self.n == self.m else f"{self.n}+{self.m}"
        return f"{self.batch} of " * (self.batch > 1) + f"{rows} x {self.d}"


class Case(NamedTuple):
    workload: str
    shape: Shape
    dtype: str  # a key of `data.DTYPES`


class Contender(NamedTuple):
    name: str
    role: str
    prepare: Callable[..., Function]  # from the inputs to the timed function; its own work is not timed
    matrices: float = 0  # at most so many float32 matrices over the pooled rows are alive at once,
    cubes: float = 0  # and so many tensors with a feature axis besides
    compiled: bool = False
    backend: str | None = None
    packages: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ("float32", "tf32", "bfloat16")

    def footprint(self, shape: Shape) -> float:
        return 4 * shape.pairs * (self.matrices + self.cubes * shape.d)

    def is_installed(self) -> bool:
        return all(find_spec(package) for package in self.packages)

    def function(self, inputs: Inputs) -> Function:
        """A compiled contender starts afresh, with static shapes, so that it never meets the recompile limit."""
        function = self.prepare(*inputs)
        if not self.compiled:
            return function
        torch.compiler.reset()
        return torch.compile(function, dynamic=False)


class Expected(NamedTuple):
    """The float64 results. Gradients are those of every `stride`-th row."""

    value: Tensor | None
    gradients: Sequence[Tensor]
    stride: int = 1


class Shapes(NamedTuple):
    quick: Sequence[Shape]
    full: Sequence[Shape]


class Workload(NamedTuple):
    title: str
    inputs: Callable[[Shape, torch.device, torch.dtype], Inputs]
    contenders: Sequence[Contender]  # ours first, then the rivals from the likeliest winner down
    truth: Callable[[Inputs, Shape], Expected | None] | None
    cpu: Shapes
    gpu: Shapes
    has_floor: bool = False  # it is the default loss with both gradients, which `floor` models
    new_process: bool = False

    def contender(self, name: str) -> Contender:
        return next(contender for contender in self.contenders if contender.name == name)


def always(function: Function) -> Callable[..., Function]:
    """The `prepare` of a contender that has nothing to set up."""
    return lambda *inputs: function


def eager_and_compiled(name: str, prepare: Callable[..., Function], **options: Any) -> list[Contender]:
    eager = Contender(name, RIVAL, prepare, **options)
    return [eager._replace(name=f"{name}-compiled", compiled=True), eager]
