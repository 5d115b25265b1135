"""The comparisons behind `ssm-cuda check`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _testing, reference
from .._core.backends import use_backend
from .._ops.causal_conv1d import causal_conv1d, causal_conv1d_update
from .._ops.chunk_scan import chunk_scan
from .._ops.chunk_stages import chunk_readout, chunk_states
from .._ops.deferred_update import deferred_update, fold_ring
from .._ops.gamma import gamma_scan, gamma_update
from .._ops.linear_scan import linear_scan
from .._ops.mamba2_step import mamba2_step
from .._ops.mamba3 import mamba3_scan, mamba3_update
from .._ops.rms_norm import rms_norm
from .._ops.s5 import s5_scan, s5_update
from .._ops.scan_updates import chunk_scan_update, selective_scan_update
from .._ops.selective_scan import selective_scan
from .._ops.state_update import state_update
from .selfcheck_hybrid import comparisons as hybrid_comparisons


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
        "large state": make(1, 65, 2, 16, 136),
    }


def _stage_calls(make: Callable[..., _testing.Arguments]) -> Callable[..., Any]:
    return lambda dtype, device: {
        "plain": make(48, 2, 100, 4, 32, 16, 2, dtype=dtype, device=device)
    }


def _conv_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.causal_conv1d_arguments, dtype=dtype, device=device)
    offsets = torch.tensor([0, 5, 5, 70, 131], device=device)
    return {
        "plain": make(2, 40, 96),
        "packed": make(1, 40, 131, 3, channel_last=True, state_rows=4) | {"cu_seqlens": offsets},
        "wide, reversed": make(2, 9, 75, 7) | {"reverse": True},
    }


def _norm_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.rms_norm_arguments, dtype=dtype, device=device)
    return {
        "plain": make(33, 1024),
        "grouped": make(5, 7, 60) | {"group_size": 20, "norm_before_gate": True},
    }


def _step_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.state_update_arguments, dtype=dtype, device=device)
    slots = torch.tensor([3, -1, 0], device=device)
    return {
        "Mamba-1": make(2, 72, 16),
        "Mamba-2": make(2, 4, 64, 128, groups=2, state_dtype=dtype),
        "tokens, slots": make(3, 2, 20, 9, tokens=4, slots=5) | {"state_indices": slots},
    }


def _mamba2_calls(make: Callable[..., _testing.Arguments]) -> Callable[..., Any]:
    return lambda dtype, device: {
        "plain": make(2, 4, 64, 128, groups=2, dtype=dtype, device=device),
        "slots": make(3, 2, 20, 9, slots=5, state_dtype=dtype, dtype=dtype, device=device)
        | {"state_indices": torch.tensor([3, -1, 0], device=device)},
    }


def _mamba3_scan_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.mamba3_scan_arguments, dtype=dtype, device=device)
    offsets = torch.tensor([0, 5, 5, 70, 81], device=device)
    return {
        "SISO": make(1, 270, 2),
        "MIMO": make(1, 90, 2, ranks=4),
        "packed": make(1, 81, 6, 20, 9, 2, own_rates=True, state_rows=4) | {"cu_seqlens": offsets},
    }


def _mamba3_update_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.mamba3_update_arguments, dtype=dtype, device=device)
    slots = {"state_indices": torch.tensor([3, -1, 0], device=device)}
    return {
        "SISO step": make(2, 4),
        "MIMO step": make(2, 4, ranks=4),
        "MIMO step, slots": make(3, 4, 20, 10, 2, ranks=4, slots=5, state_dtype=dtype) | slots,
        "prefill, slots": make(3, 2, 16, 32, tokens=70, slots=5) | slots,
    }


def _linear_calls(dtype: torch.dtype, device: torch.device) -> dict[str, _testing.Arguments]:
    make = functools.partial(_testing.linear_scan_arguments, dtype=dtype, device=device)
    turning = make(2, 150, 20, fixed=True, dtype=torch.complex64)["a"]
    return {
        "plain": make(2, 300, 40),
        "complex, reversed": make(2, 150, 20) | {"a": turning, "reverse": True},
    }


def _s5_calls(*leading: int) -> Callable[..., Any]:
    return lambda dtype, device: {
        kind: _testing.s5_arguments(
            *leading,
            24,
            modes=40,
            discretization=kind,
            fixed=kind == "bilinear",
            dtype=dtype,
            device=device,
        )
        for kind in ("bilinear", "zoh", "dirac")
    }


def _gamma_calls(*leading: int) -> Callable[..., Any]:
    return lambda dtype, device: {
        kind: _testing.gamma_arguments(
            *leading, 9, hidden=hidden, discretization=kind, dtype=dtype, device=device
        )
        for kind, hidden in (("euler", 40), ("bilinear", 7), ("zoh", 16))
    }


def _in_place(calls: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dtype, device: {
        label: _testing.for_pool(arguments) for label, arguments in calls(dtype, device).items()
    }


def _in_a_pool(calls: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dtype, device: {
        label: _testing.for_pool(calls(dtype, device)[label]) for label in ("plain", "packed")
    }


# Each operator, its reference, and the calls to compare.
_OPERATORS: list[tuple[Callable[..., Any], ...]] = [
    (selective_scan, reference.selective_scan, _selective_scan_calls),
    (chunk_scan, reference.chunk_scan, _chunk_scan_calls),
    (chunk_states, reference.chunk_states, _stage_calls(_testing.chunk_states_arguments)),
    (chunk_readout, reference.chunk_readout, _stage_calls(_testing.chunk_readout_arguments)),
    (causal_conv1d, reference.causal_conv1d, _conv_calls),
    (rms_norm, reference.rms_norm, _norm_calls),
    (state_update, reference.state_update, _step_calls),
    (deferred_update, reference.deferred_update, _mamba2_calls(_testing.deferred_update_arguments)),
    (fold_ring, reference.fold_ring, _mamba2_calls(_testing.fold_ring_arguments)),
    (mamba2_step, reference.mamba2_step, _mamba2_calls(_testing.mamba2_step_arguments)),
    (selective_scan_update, reference.selective_scan_update, _in_a_pool(_selective_scan_calls)),
    (chunk_scan_update, reference.chunk_scan_update, _in_a_pool(_chunk_scan_calls)),
    (causal_conv1d_update, reference.causal_conv1d_update, _in_a_pool(_conv_calls)),
    (mamba3_scan, reference.mamba3_scan, _mamba3_scan_calls),
    (mamba3_update, reference.mamba3_update, _mamba3_update_calls),
    (linear_scan, reference.linear_scan, _linear_calls),
    (s5_scan, reference.s5_scan, _s5_calls(2, 150)),
    (s5_update, reference.s5_update, _in_place(_s5_calls(3))),
    (gamma_scan, reference.gamma_scan, _gamma_calls(2, 75)),
    (gamma_update, reference.gamma_update, _in_place(_gamma_calls(3))),
]


def _comparisons(device: torch.device) -> Iterator[tuple[str, torch.dtype, str, Callable[[], Any]]]:
    for operator, exact, calls in _OPERATORS:
        for dtype in _testing.BOUNDS:
            for label, arguments in calls(dtype, device).items():
                in_place = "state" in arguments
                compare = _testing.update_errors if in_place else _testing.errors_against_float64
                yield (
                    operator.__name__,
                    dtype,
                    label,
                    functools.partial(compare, operator, exact, arguments),
                )
    yield from hybrid_comparisons(device)


def run(device: torch.device) -> Iterator[Outcome]:
    """Compares outputs and gradients, and names the one that is closest to its bound."""
    for operator, dtype, label, compare in _comparisons(device):
        title = f"{operator:<23}{str(dtype).removeprefix('torch.'):<9}{label:<19}"
        try:
            with use_backend("native"):
                errors = compare()
        except RuntimeError as failure:
            yield Outcome(False, f"{title}{failure}")
            continue
        name, (error, bound) = max(errors.items(), key=lambda e: e[1][0] / e[1][1])
        yield Outcome(error <= bound, f"{title}{name} off by {error:.1e}, bound {bound:g}")
