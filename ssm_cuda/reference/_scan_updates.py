from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._core.dtypes import compute_dtype
from ._chunk_scan import chunk_scan
from ._pool import SlotMapping, deliver
from ._recurrence import count_rows
from ._selective_scan import selective_scan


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
    y = deliver(mapping.mask(y, time_axis), inputs[0], out)
    mapping.write([final])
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
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.selective_scan_update`."""
    mapping = SlotMapping(state, count_rows(x, cu_seqlens), state_indices, dst_indices, pad_index)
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
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.chunk_scan_update`."""
    mapping = SlotMapping(state, count_rows(x, cu_seqlens), state_indices, dst_indices, pad_index)
    inputs = x, dt, A, B, C, D, z, dt_bias, dt_softplus
    return _update(chunk_scan, mapping, inputs, dt_limit, cu_seqlens, has_initial_state, out)
