"""Clocks and gauges. Times are in microseconds."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]

_EXPONENTIALS_PER_CLOCK = 16  # Of one multiprocessor.
_FLUSH_BYTES = 256 * 2**20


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
        if "FillFunctor<signed char>" in kernel.name:
            sums.append(0.0)
        elif sums:
            sums[-1] += kernel.time_range.elapsed_us()
    timed = list(zip(reversed(order), reversed(sums), strict=False))  # The first may be lost.
    return [statistics.median(us for i, us in timed if i == own) for own in range(len(calls))]


def wall_time(call: Call, device: str, seconds: float) -> float:
    """The cost of a call in an eager loop: the median of five loops that share `seconds`."""

    def loop(count: int) -> float:
        _synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        _synchronize(device)
        return (time.perf_counter() - start) / count

    count = max(1, int(seconds / 5 / loop(1)))
    count = max(1, int(seconds / 5 / loop(count))) if count > 1 else 1  # The first call was cold.
    return statistics.median(loop(count) for _ in range(5)) * 1e6


def least_time(call: Call, seconds: float) -> float:
    """On the CPU: the quickest of at least two calls, which a busy machine disturbs least."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6


def time_beyond(call: Call, least: Call, seconds: float) -> float:
    """On the CPU: how much longer than `least` a call takes. They alternate, to share the noise."""
    samples: tuple[list[float], list[float]] = [], []
    end = time.perf_counter() + seconds
    while not samples[0] or time.perf_counter() < end:
        for each, times in zip((call, least), samples, strict=True):
            start = time.perf_counter()
            for _ in range(20):
                each()
            times.append((time.perf_counter() - start) / 20)
    return statistics.median(a - b for a, b in zip(*samples, strict=True)) * 1e6


def add_time(device: str, seconds: float) -> float:
    """The wall time of a small torch.add, which is about the least that any operator costs."""
    values = torch.ones(1024, device=device)
    return wall_time(functools.partial(torch.add, values, values), device, seconds)


def peak_mib(call: Call) -> float:
    """The most GPU memory that a call holds beyond its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@functools.cache
def copy_bytes_per_us(device: str) -> float:
    """Read plus written."""
    source = torch.ones(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / wall_time(lambda: target.copy_(source), device, 0.1)


def floor_time(device: str, bytes_moved: int, exponentials: int = 0) -> float:
    """The time of the slower of memory and, on a GPU, the exponential units."""
    floor = bytes_moved / copy_bytes_per_us(device)
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        per_us = _EXPONENTIALS_PER_CLOCK * gpu.multi_processor_count * gpu.clock_rate / 1e3
        floor = max(floor, exponentials / per_us)
    return floor
