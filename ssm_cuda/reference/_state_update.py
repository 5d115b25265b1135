from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from ._chunk_scan import per_head
from ._pool import PackedRows, SlotMapping, deliver
from ._recurrence import count_rows, gated, where


def _mapping(
    state: Tensor,
    rows: int,
    state_indices: Tensor | None,
    dst_indices: Tensor | None,
    pad_index: int,
    num_accepted: Tensor | None,
) -> SlotMapping:
    if num_accepted is None or state_indices is None:
        return SlotMapping(state, rows, state_indices, dst_indices, pad_index)
    fits = (num_accepted >= 0) & (num_accepted <= state_indices.shape[1])
    columns = torch.where(fits, num_accepted.long() - 1, 0).clamp(min=0)
    sources = state_indices.gather(1, columns[:, None])[:, 0]
    mapping = SlotMapping(state, rows, sources, state_indices, pad_index)
    mapping.refuse(~fits)
    return mapping


def state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: Sequence[float] | None = None,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.state_update`."""
    dtype = compute_dtype(state, x, dt, A, B, C, D, z, dt_bias)
    mamba2, has_tokens = state.dim() == 4, x.dim() == state.dim()

    missing_axis = 1 if cu_seqlens is None else 0
    length = x.shape[1] if has_tokens else 1 if cu_seqlens is None else x.shape[0]
    rows = count_rows(x, cu_seqlens)
    mapping = _mapping(state, rows, state_indices, dst_indices, pad_index, num_accepted)
    mapping.pack(cu_seqlens, length)
    packed = None
    if cu_seqlens is not None:
        most = mapping.targets.shape[1] if mapping.per_token else length
        packed = PackedRows(cu_seqlens, length, min(most, length))
        mapping.refuse(cu_seqlens.diff() > most)
        if mapping.per_token:
            mapping.dropped = mapping.dropped[:, : min(most, length)] | ~packed.has_token

    def with_tokens(tensor: Tensor) -> Tensor:
        tensor = (tensor if has_tokens else tensor.unsqueeze(missing_axis)).to(dtype)
        return tensor if packed is None else packed.unpack(tensor[0])

    def per_channel(parameter: Tensor) -> Tensor:
        return parameter[:, None] if mamba2 and parameter.dim() == 1 else parameter

    def spread(projection: Tensor) -> Tensor:
        grouped = projection if projection.dim() == 4 else projection[:, :, None]
        by_head = per_head(grouped, state.shape[1])
        return by_head if mamba2 else by_head[:, :, :, 0]

    u, step = with_tokens(x), with_tokens(dt)
    step = step if step.dim() == u.dim() else step[..., None]
    bias = None if dt_bias is None else per_channel(dt_bias)
    step = transform_dt(step, bias, dt_softplus, dt_limit)[..., None]
    rate = A[:, None, None] if A.dim() == 1 else A
    inflow, outflow = spread(with_tokens(B)), spread(with_tokens(C))

    h, kept, y = mapping.read(dtype), [], torch.empty_like(u)
    for t in range(u.shape[1]):
        after = torch.exp(step[:, t] * rate) * h + step[:, t] * u[:, t, ..., None] * inflow[:, t]
        h = after if packed is None else where(packed.has_token[:, t], after, h)
        y[:, t] = (h * outflow[:, t]).sum(-1)
        kept.append(h)
    if D is not None:
        y = y + per_channel(D) * u
    y = gated(y, None if z is None else with_tokens(z))
    y = mapping.mask(y if packed is None else packed.pack(y)[None], 1)
    y = deliver(y if has_tokens else y.squeeze(missing_axis), x, out)
    mapping.write(kept if mapping.per_token else [h])
    return y
