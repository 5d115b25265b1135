from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from ._chunk_scan import chunk_scan
from ._pool import SlotMapping, deliver
from ._recurrence import count_rows
from ._selective_scan import selective_scan


def _checkpoints(
    scan: Callable[..., Any],
    mapping: SlotMapping,
    inputs: Sequence[Any],
    dt_limit: Sequence[float] | None,
    initial: Tensor,
    offsets: Tensor,
) -> Tensor:
    """Packs the rows, cuts each into two sequences, and takes the final state of the first."""
    x, dt, A, B, C, _, _, dt_bias, dt_softplus = inputs
    if scan is selective_scan:
        length = x.shape[2]
        x, dt, B, C = (steps.movedim(0, -2).flatten(-2)[None] for steps in (x, dt, B, C))
    else:
        length = x.shape[1]
        x, dt, B, C = (steps.flatten(0, 1)[None] for steps in (x, dt, B, C))
    edges = mapping.cu_seqlens
    if edges is None:
        edges = torch.arange(initial.shape[0] + 1, device=x.device) * length
    halves = torch.stack([edges[:-1], edges[:-1] + torch.where(mapping.live, offsets, 0)], 1)
    states: Tensor = scan(
        x, dt, A, B, C, None, None, dt_bias, dt_softplus,
        dt_limit=dt_limit,
        initial_state=initial.repeat_interleave(2, 0),
        cu_seqlens=torch.cat([halves.flatten(), edges[-1:]]),
        return_final_state=True,
    )[1]  # fmt: skip
    return states[::2]


def _update(
    scan: Callable[..., Any],
    mapping: SlotMapping,
    inputs: Sequence[Any],
    dt_limit: Sequence[float] | None,
    cu_seqlens: Tensor | None,
    has_initial_state: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    time_axis = 2 if scan is selective_scan else 1
    mapping.pack(cu_seqlens, inputs[0].shape[time_axis])
    initial = mapping.read(compute_dtype(mapping.state), has_initial_state)
    y, final = scan(
        *inputs,
        dt_limit=dt_limit,
        initial_state=initial,
        cu_seqlens=cu_seqlens,
        return_final_state=True,
    )  # fmt: skip
    kept = [final]
    if (offsets := mapping.checkpoint_offsets) is not None:
        kept.append(_checkpoints(scan, mapping, inputs, dt_limit, initial, offsets))
    y = deliver(mapping.mask(y, time_axis), inputs[0], out)
    mapping.write(kept)
    return y


def selective_scan_update(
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
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.selective_scan_update`."""
    rows, checkpoints = count_rows(x, cu_seqlens), (checkpoint_offsets, checkpoint_indices)
    mapping = SlotMapping(state, rows, state_indices, dst_indices, pad_index, checkpoints)
    inputs = x, dt, A, B, C, D, z, dt_bias, dt_softplus
    return _update(selective_scan, mapping, inputs, dt_limit, cu_seqlens, has_initial_state, out)


def chunk_scan_update(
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
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.chunk_scan_update`."""
    rows, checkpoints = count_rows(x, cu_seqlens), (checkpoint_offsets, checkpoint_indices)
    mapping = SlotMapping(state, rows, state_indices, dst_indices, pad_index, checkpoints)
    inputs = x, dt, A, B, C, D, z, dt_bias, dt_softplus
    return _update(chunk_scan, mapping, inputs, dt_limit, cu_seqlens, has_initial_state, out)
