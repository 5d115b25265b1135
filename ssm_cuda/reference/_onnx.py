"""The operators that have a loop over time, as they are exported to ONNX.

Each loop becomes one Scan, whose body is a step. The references would be unrolled for one length,
and most of them hold the state of every step. These functions are only ever traced.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from .._core.torch_internals import traced_loop
from . import _mamba3
from . import _onnx_discretization as discretizations
from ._chunk_scan import times_D
from ._chunk_stages import at_chunks
from ._onnx_discretization import as_pairs, times
from ._recurrence import count_rows, flag_bad_offsets, gated, laid_out_like, where

__all__ = [
    "causal_conv1d",
    "chunk_scan",
    "chunk_states",
    "gamma_scan",
    "linear_scan",
    "mamba3_scan",
    "s5_scan",
    "selective_scan",
]

# It takes the state, one step's inputs and the constants, and gives the next state and an output.
Step = Callable[..., tuple[Tensor, Tensor]]


def _with_restarts(step: Step) -> Step:
    def restarting(state: Tensor, continues: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        return step(where(continues, state, 0.0), *others)

    return restarting


def _on_one_row(step: Step) -> Step:
    def on_row(states: Tensor, row: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        state, y = step(states.index_select(0, row), *others)
        return states.index_put((row,), state), y

    return on_row


def _scan(
    step: Step,
    state: Tensor,
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor] = (),
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the final states. Inputs and outputs are `(batch, length, ...)`."""
    length = inputs[0].shape[1]

    def in_order(tensor: Tensor) -> Tensor:
        return tensor.flip(1) if reverse else tensor

    inputs = [in_order(each) for each in inputs]
    if cu_seqlens is not None:
        # Each sequence has a row of the state, and the steps after the last have one more.
        steps = torch.arange(length, device=state.device)
        rows = (steps[:, None] >= cu_seqlens[1:]).sum(1)[None]
        state = torch.cat([state, state.new_zeros(1, *state.shape[1:])])
        step, inputs = _on_one_row(step), [in_order(rows), *inputs]
    elif seq_idx is not None:
        labels = in_order(seq_idx)
        earlier = torch.cat([labels[:, :1], labels], 1).narrow(1, 0, length)
        step, inputs = _with_restarts(step), [labels == earlier, *inputs]

    def body(*args: Tensor) -> list[Tensor]:
        # The loop's results must be contiguous, and must not be views of each other.
        return [each.clone(memory_format=torch.contiguous_format) for each in step(*args)]

    by_step = [each.transpose(0, 1) for each in inputs]
    state, y = traced_loop(body, [state], by_step, constants)
    state = state if cu_seqlens is None else state[:-1]
    y, state = flag_bad_offsets(cu_seqlens, length, in_order(y.transpose(0, 1)), state)
    return y, state


def _initial(
    given: Tensor | None, x: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype, *sizes: int
) -> Tensor:
    if given is None:
        return x.new_zeros(count_rows(x, cu_seqlens), *sizes, dtype=dtype)
    return given.to(dtype)


def _convolution_step(recent: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    window = torch.cat([recent, x[..., None]], 2)
    return window[..., 1:], (window * weight).sum(2)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, *,
    initial_state: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None, reverse: bool,
    return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(x, weight, bias, initial_state)
    (dim, width), u, weight = weight.shape, x.to(dtype), weight.to(dtype)
    state = _initial(initial_state, x, cu_seqlens, dtype, dim, width - 1)
    if width == 1:
        (y,) = flag_bad_offsets(cu_seqlens, x.shape[2], u * weight)
        state = state.clone()
    elif seq_idx is None and cu_seqlens is None and dtype == torch.float32:
        # ONNX Runtime has no Conv in float64.
        padded = torch.cat([state, u.flip(2) if reverse else u], 2)
        y, state = F.conv1d(padded, weight[:, None], groups=dim), padded[..., 1 - width :]
        y = y.flip(2) if reverse else y
    else:
        y, state = _scan(_convolution_step, state, [u.mT], [weight], seq_idx, cu_seqlens, reverse)
        y = y.mT
    y = y if bias is None else y + bias[:, None]
    y = laid_out_like(x, y if activation is None else F.silu(y))
    return (y, state) if return_final_state else y


def _advance(h: Tensor, log_decay: Tensor, u: Tensor, B: Tensor) -> Tensor:
    """`h` is `(batch, G, channels, N)`, `u` `(batch, G, channels)` and `B` `(batch, G, N)`."""
    return log_decay.exp() * h + u[..., None] * B[:, :, None]


def _selective_step(
    h: Tensor, dt: Tensor, u: Tensor, B: Tensor, C: Tensor, A: Tensor
) -> tuple[Tensor, Tensor]:
    h = _advance(h, dt[..., None] * A, dt * u, B)
    return h, (h @ C[..., None])[..., 0]


def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    dt_bias: Tensor | None, dt_softplus: bool, *, dt_limit: Sequence[float] | None,
    initial_state: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None, reverse: bool,
    out_dtype: torch.dtype | None, return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(x, dt, A, B, C, D, z, dt_bias, initial_state, out_dtype=out_dtype)
    B, C = ((t[:, None] if t.dim() == 3 else t).to(dtype).permute(0, 3, 1, 2) for t in (B, C))
    by_group = B.shape[2], x.shape[1] // B.shape[2]
    u = x.mT.to(dtype)
    dt = transform_dt(dt.mT.to(dtype), dt_bias, dt_softplus, dt_limit)
    state = _initial(initial_state, x, cu_seqlens, dtype, *A.shape).unflatten(1, by_group)
    inputs = dt.unflatten(2, by_group), u.unflatten(2, by_group), B, C
    constants = [A.to(dtype).unflatten(0, by_group)]
    y, state = _scan(_selective_step, state, inputs, constants, seq_idx, cu_seqlens, reverse)
    y = y.flatten(2) if D is None else y.flatten(2) + D * u
    y = laid_out_like(x, gated(y.mT, z), out_dtype)
    return (y, state.flatten(1, 2)) if return_final_state else y


def _chunk_step(
    h: Tensor, log_decay: Tensor, u: Tensor, B: Tensor, C: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Without `C`, the output is the state before the step."""
    after = _advance(h, log_decay[..., None], u, B)
    return after, h if C is None else (after @ C[..., None])[..., 0]


def _chunk_inputs(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, state: Tensor) -> list[Tensor]:
    """The state and the inputs of `_chunk_step`. The channels of a group's heads share an axis."""
    by_group = B.shape[2], x.shape[2] * x.shape[3] // B.shape[2]
    log_decay, u = (dt * A)[..., None].expand(x.shape), dt[..., None] * x
    inputs = [each.flatten(2).unflatten(2, by_group) for each in (log_decay, u)]
    return [state.flatten(1, 2).unflatten(1, by_group), *inputs, B.to(state.dtype)]


def chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    dt_bias: Tensor | None, dt_softplus: bool, *, dt_limit: Sequence[float] | None,
    initial_state: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None,
    return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(x, dt, A, B, C, D, z, dt_bias, initial_state)
    dt = transform_dt(dt.to(dtype), dt_bias, dt_softplus, dt_limit)
    initial = _initial(initial_state, x, cu_seqlens, dtype, *x.shape[2:], B.shape[3])
    state, *inputs = _chunk_inputs(x, dt, A, B, initial)
    y, state = _scan(_chunk_step, state, [*inputs, C.to(dtype)], (), seq_idx, cu_seqlens)
    y = y.reshape(x.shape)
    y = laid_out_like(x, gated(y if D is None else y + times_D(D, x.to(dtype)), z))
    return (y, state.reshape(initial.shape)) if return_final_state else y


def chunk_states(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, chunk_size: int, dt_bias: Tensor | None,
    dt_softplus: bool, *, dt_limit: Sequence[float] | None, initial_state: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(x, dt, A, B, dt_bias, initial_state)
    dt = transform_dt(dt.to(dtype), dt_bias, dt_softplus, dt_limit)
    initial = _initial(initial_state, x, None, dtype, *x.shape[2:], B.shape[3])
    state, *inputs = _chunk_inputs(x, dt, A, B, initial)
    before, state = _scan(_chunk_step, state, inputs)
    states, dA_cumsum = at_chunks(before.reshape(*x.shape, B.shape[3]), dt * A, chunk_size)
    return states, dA_cumsum, state.reshape(initial.shape)


def _phase_step(phase: Tensor, advance: Tensor) -> tuple[Tensor, Tensor]:
    phase = (phase + advance).remainder(2 * math.pi)
    return phase, phase


def _delay_step(earlier: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return values, earlier


def _trapezoid_step(h: Tensor, q: Tensor, decay: Tensor, *terms: Tensor) -> tuple[Tensor, Tensor]:
    h = decay * h + _mamba3.state_input(decay, *terms)
    return h, _mamba3.read_out(h, q)


class _Mamba3Loops(_mamba3.Loops):
    def phases(self, advance: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return _scan(_phase_step, first, [advance], (), *self.packing)

    def previous(self, values: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return _scan(_delay_step, first, [values], (), *self.packing)

    def outputs(self, q: Tensor, terms: Sequence[Tensor], first: Tensor) -> tuple[Tensor, Tensor]:
        return _scan(_trapezoid_step, first, [q, *terms], (), *self.packing)


def mamba3_scan(*args: Any, **options: Any) -> Any:
    return _mamba3.scan_with(_Mamba3Loops, *args, **options)


def _real_step(h: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    h = a * h + b
    return h, h


def _complex_step(h: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    h = times(a, h) + b
    return h, h


def _diagonal_scan(
    step: Step, state: Tensor, a: Tensor, b: Tensor, seq_idx: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """`a` is an input if it has the axes of `b`, and otherwise a constant."""
    inputs, constants = ([b, a], []) if a.dim() == b.dim() else ([b], [a])
    return _scan(step, state, inputs, constants, seq_idx, None, reverse)


def linear_scan(
    a: Tensor, b: Tensor, *, initial_state: Tensor | None, seq_idx: Tensor | None, reverse: bool
) -> Tensor:
    dtype = compute_dtype(a, b, initial_state)
    state = (
        b.new_zeros(b.shape[0], b.shape[2], dtype=dtype) if initial_state is None else initial_state
    )
    if any(each.is_complex() for each in (state, a, b)):
        state, a, b = (as_pairs(each, dtype) for each in (state, a, b))
        h, _ = _diagonal_scan(_complex_step, state, a, b, seq_idx, reverse)
        return torch.view_as_complex(h.contiguous())
    h, _ = _diagonal_scan(_real_step, state.to(dtype), a.to(dtype), b.to(dtype), seq_idx, reverse)
    return laid_out_like(b, h)


def s5_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None,
    deltaA: Tensor | None, discretization: str, conj_sym: bool, *, initial_state: Tensor | None,
    seq_idx: Tensor | None, reverse: bool, return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(x, dt, A, B, C, D, deltaA, initial_state)
    u, A, B, C = x.to(dtype), as_pairs(A, dtype), as_pairs(B, dtype), as_pairs(C, dtype)
    given = None if initial_state is None else as_pairs(initial_state, dtype)
    state = _initial(given, x, None, dtype, *A.shape)
    steps = dt.to(dtype), (dt if deltaA is None else deltaA).to(dtype)
    decay, gain = discretizations.of_s5(*steps, A, discretization)
    Bx = (u @ B.transpose(0, 1).flatten(1)).unflatten(2, A.shape)
    h, state = _diagonal_scan(_complex_step, state, decay, times(gain, Bx), seq_idx, reverse)
    y = (1 + conj_sym) * (h.flatten(2) @ discretizations.conjugate(C).flatten(1).T)
    if D is not None:
        y = y + (u * D if D.dim() == 1 else u @ D.to(dtype).T)
    y = laid_out_like(x, y)
    return (y, torch.view_as_complex(state)) if return_final_state else y


def _gamma_step(h: Tensor, u: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    h = h + (h @ change + u)
    return h, h


def gamma_scan(
    u: Tensor, A: Tensor, B: Tensor, C: Tensor, dt: float | Tensor, D: Tensor | None, *,
    discretization: str, initial_state: Tensor | None, return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    dtype = compute_dtype(u, A, B, C, D, initial_state)
    change, G = discretizations.of_gamma(A, B, dt, discretization, dtype)
    state = _initial(initial_state, u, None, dtype, A.shape[0])
    h, state = _scan(_gamma_step, state, [u.to(dtype) @ G.T], [change.T])
    y = h @ C.to(dtype).T
    y = laid_out_like(u, y if D is None else y + D * u.to(dtype))
    return (y, state) if return_final_state else y
