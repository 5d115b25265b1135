from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from ._recurrence import count_rows, flag_bad_offsets, gated, laid_out_like, recurrence


def per_head(projection: Tensor, heads: int) -> Tensor:
    """B or C as (batch, length, H, 1, N)."""
    return projection.repeat_interleave(heads // projection.shape[2], dim=2)[:, :, :, None]


def times_D(D: Tensor, x: Tensor) -> Tensor:
    return (D if D.dim() == 2 else D[:, None]) * x


def chunk_scan(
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
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `ssm_cuda.chunk_scan`. It holds the state of every step in memory."""
    dtype = compute_dtype(x, dt, A, B, C, D, z, dt_bias, initial_state)
    if initial_state is None:
        initial_state = x.new_zeros(count_rows(x, cu_seqlens), *x.shape[2:], B.shape[3])
    u = x.to(dtype)
    step = transform_dt(dt.to(dtype), dt_bias, dt_softplus, dt_limit)
    decay = torch.exp(step * A)[..., None, None]
    update = (step[..., None] * u)[..., None] * per_head(B.to(dtype), x.shape[2])
    h, final_state = recurrence(decay, update, initial_state.to(dtype), seq_idx, cu_seqlens, False)
    out = (h * per_head(C.to(dtype), x.shape[2])).sum(-1)
    if D is not None:
        out = out + times_D(D, u)
    out, final_state = flag_bad_offsets(cu_seqlens, x.shape[1], gated(out, z), final_state)
    y = laid_out_like(x, out)
    return (y, final_state) if return_final_state else y
