"""The peak memory of a call, and the memory that there is."""

import os
from itertools import accumulate
from pathlib import Path

import torch

from .timing import Call, synchronize

HEADROOM = 0.7  # the part of the host's free memory that a contender may take


def peak(call: Call, device: torch.device) -> int:
    """The most bytes that a call holds at once in PyTorch's allocator, its results included and its inputs not."""
    if device.type == "cuda":
        synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))


def may_fit(size: float, device: torch.device) -> bool:
    """Whether to try a call of this estimated size. A GPU refuses with an exception; a host kills a process."""
    return device.type == "cuda" or size <= HEADROOM * _host_free()


def ran_out(error: BaseException) -> bool:
    """Also where a compiler or a library has wrapped the allocator's exception."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def _host_free() -> int:
    meminfo, cgroup = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")
    if not meminfo.exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    free = int(meminfo.read_text().split("MemAvailable:")[1].split()[0]) * 1024
    limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    return free if limit == "max" else min(free, int(limit))
