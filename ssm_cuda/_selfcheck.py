"""The comparisons behind `ssm-cuda check`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import _testing, reference
from ._backends import use_backend
from ._chunk_scan import chunk_scan
from ._chunk_stages import chunk_readout, chunk_states
from ._selective_scan import selective_scan


class Outcome(NamedTuple):
    ok: bool
    text: str


def _selective_scan_calls(
    dtype: torch.dtype, device: torch.device
) -> dict[str, _testing.Arguments]:
    def make(*shape: int, state_rows: int | None = None) -> _testing.Arguments:
        return _testing.selective_scan_arguments(
            *shape, dtype=dtype, device=device, state_rows=state_rows
        )

    channel_last = make(2, 72, 75, 24, 3)
    channel_last["x"] = channel_last["x"].mT.contiguous().mT
    offsets = torch.tensor([0, 5, 5, 70, 131], device=device)
    return {
        "plain": make(2, 128, 96),
        "long": make(1, 16, 1024, 4),
        "packed": make(1, 40, 131, state_rows=4) | {"cu_seqlens": offsets},
        "grouped, reversed": channel_last | {"reverse": True},
    }


def _chunk_scan_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.chunk_scan_arguments, dtype=dtype, device=device)
    offsets = torch.tensor([0, 5, 5, 70, 131], device=device)
    return {
        "plain": make(2, 96, 2),
        "packed": make(1, 131, 3, 20, 9, state_rows=4) | {"cu_seqlens": offsets},
        "grouped": make(2, 75, 6, 32, 16, 3),
    }


def _stage_calls(make: Callable[..., _testing.Arguments]) -> Callable[..., Any]:
    return lambda dtype, device: {
        "plain": make(48, 2, 100, 4, 32, 16, 2, dtype=dtype, device=device)
    }


# Each operator, its reference, and the calls to compare.
_OPERATORS: list[tuple[Callable[..., Any], ...]] = [
    (selective_scan, reference.selective_scan, _selective_scan_calls),
    (chunk_scan, reference.chunk_scan, _chunk_scan_calls),
    (chunk_states, reference.chunk_states, _stage_calls(_testing.chunk_states_arguments)),
    (chunk_readout, reference.chunk_readout, _stage_calls(_testing.chunk_readout_arguments)),
]


def run(device: torch.device) -> Iterator[Outcome]:
    """Compares outputs and gradients, and names the one that is closest to its bound."""
    for operator, exact, calls in _OPERATORS:
        for dtype in _testing.BOUNDS:
            for label, arguments in calls(dtype, device).items():
                title = f"{operator.__name__:<15}{str(dtype).removeprefix('torch.'):<9}{label:<19}"
                try:
                    with use_backend("native"):
                        errors = _testing.errors_against_float64(operator, exact, arguments)
                except RuntimeError as failure:
                    yield Outcome(False, f"{title}{failure}")
                    continue
                name, (error, bound) = max(errors.items(), key=lambda e: e[1][0] / e[1][1])
                yield Outcome(error <= bound, f"{title}{name} off by {error:.1e}, bound {bound:g}")
