from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from ._recurrence import count_rows, flag_bad_offsets, gated, laid_out_like, recurrence


def selective_scan(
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
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    out_dtype: torch.dtype | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `ssm_cuda.selective_scan`. It holds the state of every step in memory."""
    dtype = compute_dtype(x, dt, A, B, C, D, z, dt_bias, initial_state, out_dtype=out_dtype)

    def per_channel(projection: Tensor) -> Tensor:
        """As (batch, length, dim, N)."""
        grouped = (projection[:, None] if projection.dim() == 3 else projection).to(dtype)
        channels = x.shape[1] // grouped.shape[1]
        return (
            grouped.permute(0, 3, 1, 2)[:, :, :, None]
            .expand(-1, -1, -1, channels, -1)
            .flatten(2, 3)
        )

    if initial_state is None:
        initial_state = x.new_zeros(count_rows(x, cu_seqlens), *A.shape)
    u = x.mT.to(dtype)
    step = transform_dt(dt.mT.to(dtype), dt_bias, dt_softplus, dt_limit)
    decay = torch.exp(step[..., None] * A)
    update = (step * u)[..., None] * per_channel(B)
    h, final_state = recurrence(
        decay, update, initial_state.to(dtype), seq_idx, cu_seqlens, reverse
    )
    out = (h * per_channel(C)).sum(-1)
    if D is not None:
        out = out + D * u
    out, final_state = flag_bad_offsets(cu_seqlens, x.shape[2], gated(out.mT, z), final_state)
    y = laid_out_like(x, out, out_dtype)
    return (y, final_state) if return_final_state else y
