"""Wall-clock time of eager calls and of CUDA graph replays.

Calls run back to back on the same inputs, so a time is the larger of the host's and the device's work, and small
inputs are in the cache, as features that a network has just made are.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

Call = Callable[[], object]
SAMPLES = 15


class Timing(NamedTuple):
    ms: float  # the median
    spread: float  # the interquartile range over the median; NaN from a single sample


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def elapsed(call: Call, device: torch.device, repeats: int = 1) -> float:
    """Milliseconds a call, over one run of `repeats` calls."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / repeats


def measure(call: Call, device: torch.device, seconds: float = 0.3) -> Timing:
    """Time a call that has run before, for about `seconds`. A call over ten times that long is timed once."""
    budget, first = seconds * 1e3, elapsed(call, device)
    if first > 10 * budget:
        return Timing(first, float("nan"))
    second = elapsed(call, device)
    if second > budget / 2:
        times = [first, second, elapsed(call, device)]
    else:
        repeats = max(1, int(budget / SAMPLES / second))
        times = [elapsed(call, device, repeats) for _ in range(min(SAMPLES, max(3, int(budget / second))))]
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def waits_for_device(call: Call) -> bool:
    """Whether a call makes the host wait for the GPU, which no graph can capture."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def replay(call: Call, device: torch.device, seconds: float = 0.3) -> Timing:
    """Time a call as a CUDA graph. No autograd graph of an earlier call may be alive."""
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    synchronize(device)
    with torch.cuda.graph(graph, stream=stream):
        call()
    graph.replay()
    return measure(graph.replay, device, seconds)
