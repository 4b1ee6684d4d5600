"""Lets the fused backends serve CPU tensors: the .cu files run on fibers, and Triton's kernels in its interpreter."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from mmd_cuda.backends import gpu, primitives
from mmd_cuda.problem import Kind

from . import fibers

PROCESSORS = 2  # few, so that small inputs reach both one span and several
SLOW_CALL, PREPARED = InterpretedFunction.__call__, set()


def truncating_dot(builder, a, b, accumulator, *options):
    """As tensor cores add: 16 exact products at a time, then cut toward zero."""
    total = accumulator.data
    for k in range(0, a.data.shape[1], 16):
        exact = a.data[:, k : k + 16].astype(np.float64) @ b.data[k : k + 16].astype(np.float64) + total
        total = (exact.view(np.int64) & ~(2**29 - 1)).view(np.float64).astype(np.float32)
    return type(accumulator)(total, accumulator.dtype.scalar)


def fused_multiply_add(builder, a, b, c):
    return type(c)((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def call_device_function(function, *arguments, **options):
    """The interpreter prepares the whole language at every call, which is most of its time. Once is enough."""
    if function not in PREPARED:
        PREPARED.add(function)
        return SLOW_CALL(function, *arguments, **options)
    return function.rewrite()(*arguments, **options)


def poisoned_empty(*shape, empty=torch.empty, **options):
    """Scratch memory full of NaN shows a read of anything that no kernel wrote."""
    tensor = empty(*shape, **options)
    return tensor.fill_(255) if options.get("dtype") == torch.uint8 else tensor


def poisoned_run(task, operands, buffers, run=primitives._run):
    """Results full of NaN show any part that no kernel wrote."""
    for result in buffers[: 3 if task.kind == Kind.PULLBACK else 4]:
        if result is not None:
            result.fill_(torch.nan)
    return run(task, operands, buffers)


@contextmanager
def emulated_card(capability=90):
    module = fibers.load(sanitized="FIBERS_SANITIZED" in os.environ)
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(
                gpu,
                extension=lambda: module,
                card=lambda device: gpu.Card(capability, PROCESSORS),
                place=lambda device: (0, 0),
                selected=lambda device: nullcontext(),
                cuda_obstacle=lambda device: None,
                triton_obstacle=lambda device: None,
            )
        )
        stack.enter_context(
            mock.patch.multiple(InterpreterBuilder, create_dot=truncating_dot, create_fma=fused_multiply_add)
        )
        stack.enter_context(mock.patch.object(InterpretedFunction, "__call__", call_device_function))
        stack.enter_context(mock.patch.object(primitives, "_run", poisoned_run))
        stack.enter_context(mock.patch.object(torch, "empty", poisoned_empty))
        stack.enter_context(np.errstate(all="ignore"))
        yield
