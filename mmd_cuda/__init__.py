"""The maximum mean discrepancy for PyTorch, in linear memory, on fused CUDA and Triton kernels."""

from . import reference
from .adaptation import jmmd, lmmd
from .anchored import ReferenceMMD
from .backends.choice import backend
from .dropin import get_MMD, guassian_kernel
from .evaluation import kernel_matrix, witness
from .explanation import explain
from .kernels import Energy, Gaussian, Kernel, Laplace, Matern, Polynomial, RationalQuadratic
from .losses import MMDLoss, mmd2
from .two_sample import TwoSampleResult, two_sample_test

__all__ = [
    "Energy",
    "Gaussian",
    "Kernel",
    "Laplace",
    "MMDLoss",
    "Matern",
    "Polynomial",
    "RationalQuadratic",
    "ReferenceMMD",
    "TwoSampleResult",
    "backend",
    "explain",
    "get_MMD",
    "guassian_kernel",
    "jmmd",
    "kernel_matrix",
    "lmmd",
    "mmd2",
    "reference",
    "two_sample_test",
    "witness",
]
