"""Measures time, memory and the hardware's limits. Times are in microseconds."""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from results import FORWARD
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

# The profiler would otherwise stay attached, and add a quarter to the host's cost of a launch.
os.environ.setdefault("TEARDOWN_CUPTI", "1")

_EXPONENTIALS_PER_CLOCK = 16  # One multiprocessor computes this many.
_FLUSH_BYTES = 256 * 2**20
_FLUSH_KERNEL = "FillFunctor<signed char>"
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm"}


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def kernel_time(call: Call, repeats: int = 15) -> float:
    """The median over calls of the sum of a call's GPU kernels, each call with a cold L2."""
    return kernel_times([call], repeats)[0]


def kernel_times(calls: Sequence[Call], repeats: int) -> list[float]:
    """The same for calls that take turns, and so meet the same changes of the GPU's clock."""
    order = [i for _ in range(repeats) for i in random.sample(range(len(calls)), len(calls))]
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for i in order:
            flush.fill_(1)
            calls[i]()
            torch.cuda.synchronize()
    kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    sums: list[float] = []
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        if _FLUSH_KERNEL in kernel.name:
            sums.append(0.0)
        elif sums:
            sums[-1] += kernel.time_range.elapsed_us()
    timed = list(zip(reversed(order), reversed(sums), strict=False))  # The first may be lost.
    return [statistics.median(us for i, us in timed if i == own) for own in range(len(calls))]


def _is_in_product(event: Any) -> bool:
    return event is not None and (event.name in _PRODUCTS or _is_in_product(event.cpu_parent))


def _without_products(call: Call, device: str) -> float:
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device == "cuda")
    with profile(activities=activities, acc_events=True) as trace:
        if device == "cuda":
            torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=device).fill_(1)
        wall = _loop(call, device, 1)
    events = trace.events()
    products = [e for e in events if e.name in _PRODUCTS and not _is_in_product(e.cpu_parent)]
    if device == "cpu":
        return float(wall - sum(event.cpu_time_total for event in products))
    kernels = [e for e in events if e.device_type == DeviceType.CUDA]
    total = sum(e.time_range.elapsed_us() for e in kernels if _FLUSH_KERNEL not in e.name)
    return float(total - sum(event.device_time_total for event in products))


def time_without_products(call: Call, device: str, repeats: int = 15) -> float:
    """A call's kernel time, or on the CPU its wall time, less that of torch's matrix products."""
    return statistics.median(_without_products(call, device) for _ in range(repeats))


def _loop(call: Call, device: str, count: int) -> float:
    """The mean wall time of `count` calls in a row."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / count * 1e6


def wall_time(call: Call, device: str, seconds: float) -> float:
    """The cost of a call in an eager loop: the median of five loops that share `seconds`."""
    loop_us = seconds * 1e6 / 5
    count = max(1, int(loop_us / _loop(call, device, 1)))
    if count > 1:  # The first call was cold, so the count is estimated again.
        count = max(1, int(loop_us / _loop(call, device, count)))
    return statistics.median(_loop(call, device, count) for _ in range(5))


def _rounds(calls: Sequence[Call], device: str, seconds: float) -> list[list[float]]:
    """In each round every call runs a short loop, so that all meet the same noise."""
    count = 20 if device == "cuda" else 5  # On a GPU, a loop must spread its synchronisation.
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([_loop(call, device, count) for call in calls])
    return rounds


def wall_times(calls: Sequence[Call], device: str, seconds: float) -> list[float]:
    """The wall times of calls that take turns, each from its least disturbed loop."""
    return [min(times) for times in zip(*_rounds(calls, device, seconds), strict=True)]


def time_beyond(call: Call, other: Call, seconds: float) -> float:
    """How much longer than `other` a call takes on the CPU."""
    return statistics.median(a - b for a, b in _rounds([call, other], "cpu", seconds))


def min_time(call: Call, seconds: float, device: str = "cpu") -> float:
    """The quickest of at least two calls, which a busy machine disturbs least."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds * 1e6:
        times.append(_loop(call, device, 1))
    return min(times)


def peak_mib(call: Call) -> float:
    """The most GPU memory that a call holds beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@functools.cache
def copy_bytes_per_us(device: str) -> float:
    """The bandwidth of a large copy, counting the bytes that it reads and that it writes."""
    source = torch.ones(2**28 if device == "cuda" else 2**26, device=device)
    destination = torch.zeros_like(source)
    return 2 * source.nbytes / wall_time(lambda: destination.copy_(source), device, 0.1)


def roofline_time(device: str, bytes_moved: int, exponentials: int = 0) -> float:
    """The time of the slower of memory and, on a GPU, the exponential units."""
    roofline = bytes_moved / copy_bytes_per_us(device)
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        per_us = _EXPONENTIALS_PER_CLOCK * gpu.multi_processor_count * gpu.clock_rate / 1e3
        roofline = max(roofline, exponentials / per_us)
    return roofline


def memory_roofline(device: str, forward_bytes: int, both_bytes: int = 0) -> Callable[[str], float]:
    """The roofline, by direction, of a case that only memory limits."""
    return lambda direction: roofline_time(
        device, forward_bytes if direction == FORWARD else both_bytes
    )
