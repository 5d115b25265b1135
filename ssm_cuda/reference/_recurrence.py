"""What the recurrences share: sequence boundaries and the loop over time."""

import torch
from torch import Tensor

from .._core.formulas import are_good_offsets, nan_unless, sequence_numbers
from .._core.torch_internals import is_forward_mode, is_under_torch_func


def laid_out_like(x: Tensor, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of the values with the memory order of `x`, and by default with its type."""
    if is_under_torch_func() or is_forward_mode():  # The values may be mapped where `x` is not.
        return values.to(dtype or x.dtype, copy=True)
    return torch.empty_like(x, dtype=dtype).copy_(values)


def complex_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype == torch.float64 else torch.complex64


def count_rows(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def gated(y: Tensor, z: Tensor | None) -> Tensor:
    return y if z is None else y * torch.nn.functional.silu(z.to(y.dtype))


def flag_bad_offsets(cu_seqlens: Tensor | None, length: int, *results: Tensor) -> list[Tensor]:
    if cu_seqlens is None:
        return list(results)
    are_good = are_good_offsets(cu_seqlens, length)
    return [nan_unless(are_good, result) for result in results]


def recurrence(
    decay: Tensor,
    update: Tensor,
    initial: Tensor,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    period: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Every h_t = decay_t * h_(t-1) + update_t, and the final states.

    `decay` and `update` are `(batch, length, ...)`, and `initial` is `(state rows, ...)`. With a
    `period`, each h_t is taken modulo it.
    """
    length = update.shape[1]
    if length == 0:
        return decay * update, initial.clone()
    if reverse:
        seq_idx = None if seq_idx is None else seq_idx.flip(1)
        offsets = None if cu_seqlens is None else length - cu_seqlens.flip(0)
        initial = initial if offsets is None else initial.flip(0)
        h, final = recurrence(
            decay.flip(1), update.flip(1), initial, seq_idx, offsets, False, period
        )
        return h.flip(1), final if offsets is None else final.flip(0)

    state = initial
    if cu_seqlens is not None:
        seq_idx, starts = _number_steps(initial, cu_seqlens, length)

    states = []
    for t, (decay_t, update_t) in enumerate(zip(decay.unbind(1), update.unbind(1), strict=True)):
        if seq_idx is not None:
            start = 0.0 if cu_seqlens is None else starts[seq_idx[:, t]]
            if t > 0:
                state = where(seq_idx[:, t] == seq_idx[:, t - 1], state, start)
            elif isinstance(start, Tensor):
                state = start
        state = decay_t * state + update_t
        state = state if period is None else state.remainder(period)
        states.append(state)
    h = torch.stack(states, 1)
    return h, state if cu_seqlens is None else _last_of_each(h, initial, cu_seqlens)


def where(mask: Tensor, values: Tensor, others: Tensor | float) -> Tensor:
    """The mask has the leading axes of the values."""
    return torch.where(mask[(..., *[None] * (values.dim() - mask.dim()))], values, others)


def _last_of_each(values: Tensor, initial: Tensor, cu_seqlens: Tensor) -> Tensor:
    last = values[0, (cu_seqlens[1:] - 1).clamp(0, values.shape[1] - 1)]
    return where(cu_seqlens[1:] > cu_seqlens[:-1], last, initial)


def _number_steps(initial: Tensor, cu_seqlens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """A `seq_idx`, and the state for each of its numbers. Steps outside the offsets get zeros."""
    zeros = initial.new_zeros(1, *initial.shape[1:])
    return sequence_numbers(cu_seqlens, length)[None], torch.cat([zeros, initial, zeros])


def previous(
    values: Tensor, initial: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For each step the values of the step before in its sequence, and each sequence's last."""
    if values.shape[1] == 0:
        return values, initial.clone()
    first: Tensor = initial[:, None]
    starts: Tensor | float = 0.0
    if cu_seqlens is None:
        final = values[:, -1].clone(memory_format=torch.contiguous_format)
    else:
        seq_idx, by_number = _number_steps(initial, cu_seqlens, values.shape[1])
        first, starts = by_number[seq_idx[:, :1]], by_number[seq_idx[:, 1:]]
        final = _last_of_each(values, initial, cu_seqlens)
    rest = values[:, :-1]
    if seq_idx is not None:
        rest = where(seq_idx[:, 1:] == seq_idx[:, :-1], rest, starts)
    return torch.cat([first, rest], 1), final
