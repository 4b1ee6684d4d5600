"""All that the fused backends ask of the machine: the extension, Triton, the card and its current stream."""

import importlib
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int


@cache
def extension() -> Any:
    return importlib.import_module("mmd_cuda._C")


@cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def place(device: torch.device) -> tuple[int, int]:
    """The device's index and the handle of its current stream, without the cost of a `Stream` object."""
    return device.index, torch._C._cuda_getCurrentRawStream(device.index)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device."""
    return torch.cuda.device(device.index)


@cache
def cuda_obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return f"the samples are on {device}, not on an NVIDIA GPU"
    try:
        failure = extension().probe(device.index)
    except ImportError as error:
        return f"the CUDA extension is not built ({error})"
    return f"the CUDA extension cannot run here ({failure})" if failure else None


@cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on a device that the CUDA kernels serve, or None if they can."""
    if card(device).capability < 80:
        return "Triton uses no tensor cores before sm_80"
    try:
        importlib.import_module("mmd_cuda.triton_kernels.launch")
    except ImportError as error:
        return f"Triton is missing ({error})"
    return None
