import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from ._chunk_scan import times_D
from ._pool import PackedRows, SlotMapping, deliver
from ._recurrence import gated, where


def _in_pool(mapping: SlotMapping, pool: Tensor) -> SlotMapping:
    """The same rows in another pool."""
    other = copy.copy(mapping)
    other.state = pool
    return other


def _by_head(projection: Tensor, heads: int) -> Tensor:
    """From `(rows, G, N)` to `(rows, H, 1, N)`."""
    return projection.repeat_interleave(heads // projection.shape[1], 1)[:, :, None]


def _advance(h: Tensor, A: Tensor, x: Tensor, B: Tensor, dt: Tensor) -> Tensor:
    inflow = (dt[..., None] * x)[..., None] * _by_head(B, h.shape[1])
    return torch.exp(dt * A)[..., None, None] * h + inflow


class _Rings:
    """Copies of the rows' rings. It refuses the rows whose counters leave no room for `tokens`."""

    def __init__(
        self, mapping: SlotMapping, pools: Sequence[Tensor], start: Tensor, count: Tensor,
        tokens: Tensor | int, dtype: torch.dtype,
    ) -> None:  # fmt: skip
        self.size = size = pools[0].shape[2]
        mapping.refuse((start < 0) | (start >= size) | (count < 0) | (count > size - tokens))
        self.start, self.count = start.long(), count.long()
        self.rows = torch.arange(count.shape[0], device=count.device)
        self.mappings = [_in_pool(mapping, pool) for pool in pools]
        self.parts = [each.read(dtype) for each in self.mappings]

    def replayed(self, h: Tensor, A: Tensor) -> Tensor:
        for entry in range(self.size):
            place = (self.start + entry) % self.size
            inputs = [part[self.rows, :, place] for part in self.parts]
            h = where(entry < self.count, _advance(h, A, *inputs), h)
        return h

    def append(self, token: int, has_token: Tensor, inputs: Sequence[Tensor]) -> None:
        place = (self.start + self.count + token) % self.size
        for part, value in zip(self.parts, inputs, strict=True):
            part[self.rows, :, place] = where(has_token, value, part[self.rows, :, place])

    def write(self) -> None:
        for mapping, part in zip(self.mappings, self.parts, strict=True):
            mapping.write([part])


class _Tokens:
    """Moves activations between the caller's shape and `(rows, most tokens, ...)`."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None, max_tokens: int | None) -> None:
        self.has_axis, self.packed = x.dim() == 4, None
        if cu_seqlens is None:
            self.width = x.shape[1] if self.has_axis else 1
            self.lengths = torch.full((x.shape[0],), self.width, device=x.device)
        else:
            self.width, self.lengths = max_tokens or 0, cu_seqlens.diff()
            self.packed = PackedRows(cu_seqlens, x.shape[0], self.width)
        self.most = self.width if max_tokens is None else max_tokens

    def by_row(self, tensor: Tensor) -> Tensor:
        if self.packed is None:
            return tensor if self.has_axis else tensor[:, None]
        return self.packed.unpack(tensor)

    def as_given(self, y: Tensor) -> Tensor:
        if self.packed is None:
            return y if self.has_axis else y[:, 0]
        return self.packed.pack(y)


def _of_slots(counters: Tensor, mapping: SlotMapping) -> Tensor:
    """Each row's value. A row without a slot gets zero."""
    padded = torch.cat([counters, counters.new_zeros(1)])
    return padded[torch.where(mapping.live, mapping.sources, counters.shape[0])]


def deferred_update(
    state: Tensor,
    ring_x: Tensor,
    ring_B: Tensor,
    ring_dt: Tensor,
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
    positions: Tensor | None = None,
    flush: Tensor | None = None,
    ring_start: Tensor | None = None,
    ring_count: Tensor | None = None,
    state_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    max_tokens: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.deferred_update`. It replays each ring, an entry at a time."""
    dtype = compute_dtype(state, ring_dt, x, dt, A, B, C, D, z, dt_bias)
    tokens = _Tokens(x, cu_seqlens, max_tokens)
    mapping = SlotMapping(state, tokens.lengths.shape[0], state_indices, None, pad_index)
    mapping.pack(cu_seqlens, x.shape[0])
    mapping.refuse(tokens.lengths > tokens.most)
    if positions is not None:
        start, count = torch.zeros_like(positions), positions
    else:
        assert ring_start is not None and ring_count is not None
        start, count = _of_slots(ring_start, mapping), _of_slots(ring_count, mapping)
    rings = _Rings(mapping, (ring_x, ring_B, ring_dt), start, count, tokens.lengths, dtype)

    step = transform_dt(dt.to(dtype), dt_bias, dt_softplus, dt_limit)
    *inputs, outflow = (tokens.by_row(each.to(dtype)) for each in (x, B, step, C))
    before = mapping.read(dtype)
    h = replayed = rings.replayed(before, A)
    y = torch.empty_like(inputs[0])
    for t in range(tokens.width):
        token, has_token = [each[:, t] for each in inputs], t < tokens.lengths
        h = where(has_token, _advance(h, A, *token), h)
        y[:, t] = (h * _by_head(outflow[:, t], h.shape[1])).sum(-1)
        rings.append(t, has_token, token)
    if D is not None:
        y = y + times_D(D, inputs[0])
    y = gated(y, z if z is None else tokens.by_row(z))
    y = deliver(mapping.mask(tokens.as_given(y)), x, out)

    total = count + tokens.lengths
    if positions is not None:
        after = where(total == rings.size if flush is None else flush, h, before)
    else:
        after = where(total > rings.size - tokens.most, replayed, before)
    mapping.write([after])
    rings.write()
    return y


def fold_ring(
    state: Tensor,
    ring_x: Tensor,
    ring_B: Tensor,
    ring_dt: Tensor,
    A: Tensor,
    count: Tensor,
    start: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
) -> None:
    """See `ssm_cuda.fold_ring`."""
    dtype = compute_dtype(state, ring_x, ring_B, ring_dt, A)
    mapping = SlotMapping(state, count.shape[0], state_indices, dst_indices, pad_index)
    start = torch.zeros_like(count) if start is None else start
    rings = _Rings(mapping, (ring_x, ring_B, ring_dt), start, count, 0, dtype)
    mapping.write([rings.replayed(mapping.read(dtype), A)])
