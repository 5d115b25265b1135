"""Defines what a suite provides, and checks and times each of its cases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import timing
import torch
from results import BOTH, FORWARD, OURS, Row
from torch import Tensor

from ssm_cuda import _testing
from ssm_cuda._testing import Results

Errors = dict[str, tuple[float, float]]  # Each result's error against float64, and our bound.

# Beyond this error, a call computes something else. It is the only limit for a baseline, which
# runs at its default precision.
MAX_ERROR = 0.1


@dataclass
class Trial:
    """One implementation doing one pass."""

    implementation: str
    direction: str
    call: timing.Call
    errors: Callable[[], Errors]
    # This is the same call on one element. On the CPU, the kernel's time is the difference.
    smallest_call: timing.Call | None = None
    known_faults: tuple[str, ...] = ()  # A baseline is timed however wrong these results are.
    sent_bytes: int | None = None  # The call sends this much to other ranks.
    # The call does the work so many times, and a row has the wall time of one.
    repeats: int = 1


@dataclass
class Case:
    """One input, and the trials that run on it."""

    name: str
    device: str
    description: str
    trials: Callable[[], Iterator[Trial]]
    roofline_us: Callable[[str], float] | None = None  # It takes the direction.
    threads: int = 2  # Only CPU cases use it.
    by_wall: bool = False  # Ratios are of wall times, as they must be against a Python loop.
    is_overhead: bool = False  # The ratio is our time over the baseline's, and not the reverse.
    # The trials take turns, so that they meet the same changes of the clock and of the load.
    interleave: bool = False
    without_products: bool = False  # The kernel time leaves out torch's matrix products.


def dtype_for(device: str) -> torch.dtype:
    """The type of the activations, unless a case names another."""
    return torch.bfloat16 if device == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def errors_of(
    results: Results, exact: Results, bound: Callable[[str, Tensor], float] = _testing.bound
) -> Errors:
    return {k: (_testing.relative_error(v, exact[k]), bound(k, v)) for k, v in results.items()}


def _checked_row(case: Case, trial: Trial) -> Row:
    """Stops the benchmark rather than time a wrong result."""
    errors = trial.errors()
    for name, (error, bound) in errors.items():
        limit = min(bound, MAX_ERROR) if trial.implementation == OURS else MAX_ERROR
        if not (error <= limit or name in trial.known_faults):
            raise SystemExit(f"{case.name}: {trial.implementation}'s {name} is off by {error:.2e}")
    return Row(
        case=case.name,
        description=case.description,
        direction=trial.direction,
        implementation=trial.implementation,
        roofline_us=case.roofline_us(trial.direction) if case.roofline_us else None,
        peak_mib=timing.peak_mib(trial.call) if case.device == "cuda" else None,
        sent_bytes=trial.sent_bytes,
        errors={name: float(f"{error:.3g}") for name, (error, _) in errors.items()},
        by_wall=case.by_wall,
        is_overhead=case.is_overhead,
    )


def _one_by_one(case: Case, seconds: float) -> Iterator[Row]:
    """Times each trial before it asks for the next, so a suite may yield inside a `with` block."""
    for trial in case.trials():
        row = _checked_row(case, trial)
        if trial.repeats > 1:
            row.wall_us = timing.min_time(trial.call, seconds, case.device) / trial.repeats
            yield row
            continue
        row.wall_us = timing.wall_time(trial.call, case.device, seconds)
        if case.without_products:
            row.kernel_us = timing.time_without_products(trial.call, case.device)
        elif case.device == "cuda" and (trial.implementation == OURS or not case.by_wall):
            row.kernel_us = timing.kernel_time(trial.call)
        elif trial.smallest_call:
            row.kernel_us = timing.time_beyond(trial.call, trial.smallest_call, seconds)
        yield row


def _interleaved(case: Case, seconds: float) -> Iterator[Row]:
    trials = list(case.trials())
    for direction in (FORWARD, BOTH):
        chosen = [trial for trial in trials if trial.direction == direction]
        if not chosen:
            continue
        rows = [_checked_row(case, trial) for trial in chosen]
        calls = [trial.call for trial in chosen]
        with torch.set_grad_enabled(direction == BOTH):
            for row, time in zip(rows, timing.wall_times(calls, case.device, seconds), strict=True):
                row.wall_us = time
            if case.device == "cuda" and not case.by_wall:
                for row, time in zip(rows, timing.kernel_times(calls, repeats=60), strict=True):
                    row.kernel_us = time
        yield from rows


def measure(case: Case, seconds: float) -> Iterator[Row]:
    if case.device == "cpu":
        torch.set_num_threads(case.threads)
    return (_interleaved if case.interleave else _one_by_one)(case, seconds)
