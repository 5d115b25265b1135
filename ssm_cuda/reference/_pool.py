"""Reading and writing a pool of states by index, without a synchronisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.formulas import are_good_offsets, sequence_numbers
from ._recurrence import flag_bad_offsets, where


def deliver(y: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
    return (torch.empty_like(x) if out is None else out).copy_(y)


def _along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    return values.view([1] * axis + [values.shape[0]] + [1] * (like.dim() - axis - 1))


class PackedRows:
    """Moves packed tokens into rows of `most` tokens each, and back. Bad offsets stay in bounds."""

    def __init__(self, cu_seqlens: Tensor, length: int, most: int) -> None:
        steps = torch.arange(most, device=cu_seqlens.device)
        self.has_token, places = steps < cu_seqlens.diff()[:, None], cu_seqlens[:-1, None] + steps
        exists = self.has_token & (places >= 0) & (places < length)
        self.length, self.places = length, torch.where(exists, places, length)

    def unpack(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])[self.places]

    def pack(self, rows: Tensor) -> Tensor:
        """The tokens that belong to no row are zero."""
        return rows.new_zeros(self.length + 1, *rows.shape[2:]).index_put((self.places,), rows)[:-1]


class SlotMapping:
    """A row is live unless it is padding, has a bad index or count, or collides.

    `checkpoints` are the offsets and the indices. A row's checkpoint is its last target.
    """

    def __init__(
        self,
        state: Tensor,
        rows: int,
        state_indices: Tensor | None,
        dst_indices: Tensor | None,
        pad_index: int,
        checkpoints: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> None:
        def exists(slots: Tensor) -> Tensor:
            return (slots >= 0) & (slots < state.shape[0])

        self.state = state
        self.per_token = dst_indices is not None and dst_indices.dim() == 2
        own = torch.arange(rows, device=state.device)
        self.sources = own if state_indices is None else state_indices.long()
        self.padded = own < 0 if state_indices is None else self.sources == pad_index
        targets = self.sources if dst_indices is None else dst_indices.long()
        self.targets = targets if self.per_token else targets[:, None]
        self.dropped = self.padded[:, None] if dst_indices is None else self.targets == pad_index
        self.live = exists(self.sources) & ~self.padded
        self.checkpoint_offsets, checkpoint_indices = checkpoints
        if self.checkpoint_offsets is not None and checkpoint_indices is not None:
            slots = checkpoint_indices.long()[:, None]
            has_none = (self.checkpoint_offsets[:, None] == 0) | (slots == pad_index)
            used = torch.cat([self.sources[:, None], self.targets], 1)
            self.refuse(((slots == used) & ~has_none).any(1))
            self.targets = torch.cat([self.targets, slots], 1)
            self.dropped = torch.cat([self.dropped, has_none], 1)
        self.refuse(~(exists(self.targets) | self.dropped).all(1))
        if state_indices is not None or dst_indices is not None or checkpoint_indices is not None:
            self.refuse(self._colliding(own))
        self.cu_seqlens: Tensor | None = None

    def refuse(self, rows: Tensor) -> None:
        self.live = self.live & ~rows

    def _colliding(self, own: Tensor) -> Tensor:
        """The rows that share a slot which one of them writes."""
        unused = self.state.shape[0]
        slots = torch.cat([self.sources[:, None], self.targets.masked_fill(self.dropped, -1)], 1)
        slots = slots.masked_fill((slots < 0) | (slots > unused) | self.padded[:, None], unused)
        users, zeros = own[:, None].expand_as(slots).flatten(), own.new_zeros(unused + 1)
        first, last = (
            zeros.scatter_reduce(0, slots.flatten(), users, extreme, include_self=False)
            for extreme in ("amin", "amax")
        )
        is_written = zeros.index_fill(0, slots[:, 1:].flatten(), 1).bool()
        return ((is_written & (first != last))[slots] & (slots != unused)).any(1)

    def pack(self, cu_seqlens: Tensor | None, length: int) -> None:
        """Makes the rows these sequences, if there are any. With bad offsets no row is live."""
        self.cu_seqlens = cu_seqlens
        if cu_seqlens is not None:
            self.refuse(~are_good_offsets(cu_seqlens, length))
        if (offsets := self.checkpoint_offsets) is not None:
            lengths = length if cu_seqlens is None else cu_seqlens.diff()
            self.refuse((offsets < 0) | (offsets > lengths))

    def read(self, dtype: torch.dtype, has_initial_state: Tensor | None = None) -> Tensor:
        if self.state.shape[0] == 0:
            return self.state.new_zeros(self.live.shape[0], *self.state.shape[1:], dtype=dtype)
        resumes = self.live if has_initial_state is None else self.live & has_initial_state
        states = self.state[torch.where(resumes, self.sources, 0)].to(dtype)
        return where(resumes, states, 0)

    def write(self, kept: Sequence[Tensor]) -> None:
        """`kept` has the rows' states for each of their targets."""
        if self.state.shape[0] == 0 or self.live.shape[0] == 0:
            return
        for token, states in enumerate(kept):
            # A row that writes nothing repeats another's write. If none writes, slot 0 is restored.
            writes = self.live & ~self.dropped[:, token]
            own = torch.arange(writes.shape[0], device=writes.device)
            rows = torch.where(writes, own, writes.int().argmax())
            slots = torch.where(writes.any(), self.targets[rows, token], 0)
            values = states[rows].to(self.state.dtype)
            values = torch.where(writes.any(), values, self.state[:1])
            # Each of the repeated writes would get the slot's whole gradient.
            self.state[slots] = where(rows == own, values, values.detach())

    def mask(self, y: Tensor, time_axis: int = 0) -> Tensor:
        """Zeros in the padded rows, and NaN in the others that are not live."""
        live, padded, axis, cu_seqlens = self.live, self.padded, 0, self.cu_seqlens
        if cu_seqlens is not None:
            rows, axis = sequence_numbers(cu_seqlens, y.shape[time_axis]), time_axis
            outside = live.new_ones(1)
            live, padded = (torch.cat([outside, mask, outside])[rows] for mask in (live, padded))
        filler = torch.where(padded, 0.0, torch.nan).to(y.dtype)
        y = torch.where(_along(live, axis, y), y, _along(filler, axis, y))
        return flag_bad_offsets(cu_seqlens, y.shape[time_axis], y)[0]
