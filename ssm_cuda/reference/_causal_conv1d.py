import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import sequence_numbers
from ._pool import SlotMapping, deliver
from ._recurrence import count_rows, flag_bad_offsets, laid_out_like


def _windows(
    u: Tensor, initial: Tensor, seq_idx: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each step's input behind the K that it finds in the state, and the final states.

    `u` is `(batch, dim, length)`, `initial` `(state rows, dim, K)`, and the first result
    `(batch, dim, length, K + 1)`.
    """
    (batch, dim, length), kept = u.shape, initial.shape[2]
    if length == 0:
        return u[..., None].expand(-1, -1, -1, kept + 1), initial.clone()
    # Each step's sequence, and the state that it starts from, as a row of `starts`.
    steps = torch.arange(length, device=u.device)
    starts = torch.cat([initial.new_zeros(1, dim, kept), initial, initial.new_zeros(1, dim, kept)])
    if cu_seqlens is not None:
        seq_idx = sequence_numbers(cu_seqlens, length)[None]
    labels = steps.new_zeros(batch, length) if seq_idx is None else seq_idx
    begins = torch.where(labels != labels.roll(1, 1), steps, 0).cummax(1).values
    rows = torch.arange(batch, device=u.device)[:, None]
    start = torch.where(begins == 0, rows + 1, 0) if cu_seqlens is None else labels

    by_step, columns = u.mT, []
    for back in range(kept, 0, -1):
        early = steps - begins - back
        of_state = starts[start, :, (kept + early).clamp(max=kept - 1)]
        of_x = by_step[:, (steps - back).clamp(min=0)]
        columns.append(torch.where(early[..., None] < 0, of_state, of_x))
    windows = torch.stack([*columns, by_step], -1).transpose(1, 2)
    if cu_seqlens is None:
        return windows, windows[:, :, -1, 1:].contiguous()
    last = windows[0].transpose(0, 1)[(cu_seqlens[1:] - 1).clamp(0, length - 1), :, 1:]
    return windows, torch.where((cu_seqlens[1:] > cu_seqlens[:-1])[:, None, None], last, initial)


def _filter(windows: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = (windows[..., -weight.shape[1] :] * weight[:, None]).sum(-1)
    y = y if bias is None else y + bias[:, None]
    return y if activation is None else torch.nn.functional.silu(y)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `ssm_cuda.causal_conv1d`. It holds every step's window in memory."""
    dtype = compute_dtype(x, weight, bias, initial_state)
    if initial_state is None:
        initial_state = x.new_zeros(count_rows(x, cu_seqlens), x.shape[1], weight.shape[1] - 1)
    u, initial, given_offsets = x.to(dtype), initial_state.to(dtype), cu_seqlens
    if reverse:
        u, seq_idx = u.flip(2), None if seq_idx is None else seq_idx.flip(1)
        if cu_seqlens is not None:
            initial, cu_seqlens = initial.flip(0), x.shape[2] - cu_seqlens.flip(0)
    windows, final_state = _windows(u, initial, seq_idx, cu_seqlens)
    y = _filter(windows, weight, bias, activation)
    if reverse:
        y, final_state = y.flip(2), final_state if cu_seqlens is None else final_state.flip(0)
    y, final_state = flag_bad_offsets(given_offsets, x.shape[2], y, final_state)
    y = laid_out_like(x, y)
    return (y, final_state) if return_final_state else y


def _inputs_from(
    first: Tensor | int, count: int, u: Tensor, initial: Tensor, cu_seqlens: Tensor | None
) -> Tensor:
    """Each row's `count` inputs from its step `first` on, as `(rows, dim, count)`.

    Negative steps are in `initial`. Those beyond a row's end give values without meaning.
    """
    (rows, dim, kept), (batch, _, length) = initial.shape, u.shape
    own = torch.arange(rows, device=u.device)[:, None]
    steps = first + torch.arange(count, device=u.device)
    begins = own * length if cu_seqlens is None else cu_seqlens[:-1, None]
    places = torch.where(steps < 0, (own + 1) * kept, rows * kept + begins) + steps
    parts = initial.mT.reshape(rows * kept, dim), u.mT.reshape(batch * length, dim)
    inputs = torch.cat([*parts, u.new_zeros(1, dim)])
    return inputs[places.clamp(0, inputs.shape[0] - 1)].mT


def causal_conv1d_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.causal_conv1d_update`."""
    dtype, rows = compute_dtype(state, x, weight, bias), count_rows(x, cu_seqlens)
    checkpoints = checkpoint_offsets, checkpoint_indices
    mapping = SlotMapping(state, rows, state_indices, dst_indices, pad_index, checkpoints)
    u = (x if x.dim() == 3 else x[..., None]).to(dtype)
    length = u.shape[2]
    mapping.pack(cu_seqlens, length)
    lengths = mapping.sources.new_full((rows,), length) if cu_seqlens is None else cu_seqlens.diff()
    initial = mapping.read(dtype, has_initial_state)
    if num_accepted is not None:
        most = state.shape[2] - weight.shape[1] + 2
        mapping.refuse((num_accepted < 0) | (num_accepted > most) | (lengths > most))
        first = (num_accepted.long() - 1).clamp(0, most - 1)[:, None, None]
        entries = first + torch.arange(weight.shape[1] - 1, device=x.device)
        initial = initial.gather(2, entries.expand(-1, u.shape[1], -1))

    windows, final_state = _windows(u, initial, None, cu_seqlens)
    kept = list(windows[..., 1:].unbind(2)) if mapping.per_token else [final_state]
    y = _filter(windows, weight, bias, activation)
    if num_accepted is not None:
        stored = mapping.read(dtype)
        slid = _inputs_from(1 - initial.shape[2], stored.shape[2], u, initial, cu_seqlens)
        count = torch.where(lengths > 0, initial.shape[2] - 1 + lengths, 0)[:, None, None]
        kept = [torch.where(torch.arange(stored.shape[2], device=x.device) < count, slid, stored)]
        if cu_seqlens is not None:
            y = torch.where(torch.arange(length, device=x.device) < cu_seqlens[-1], y, 0)
    if checkpoint_offsets is not None:
        first = checkpoint_offsets[:, None] - state.shape[2]
        kept.append(_inputs_from(first, state.shape[2], u, initial, cu_seqlens))
    y = mapping.mask(y, 2)
    y = deliver(y if x.dim() == 3 else y[..., 0], x, out)
    mapping.write(kept)
    return y
