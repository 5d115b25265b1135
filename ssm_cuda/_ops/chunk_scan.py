"""The chunk scan of Mamba-2."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.batching import Axes
from .._core.flops import MultiplyAdds
from .._core.operator import Operator, scan_function
from . import shapes


def _shapes(a: Any) -> tuple[Tensor, Tensor]:
    if not a.return_final_state:
        return shapes.like_x(a), a.x.new_empty(0, dtype=torch.float32)
    return shapes.like_x(a), shapes.final_state(a, *a.x.shape[2:], a.B.shape[3])


# Heads and groups are the channels here. The stages of the scan share this table.
AXES = Axes(
    {
        "x z y": "batch length channel width",
        "dt": "batch length channel",
        "A dt_bias": "channel",
        "B C": "batch length channel state",
        "D": "channel | channel width",
        "initial_state final_state": "batch channel width state",
        "seq_idx": "batch length",
        "states": "batch chunk channel width state",
        "dA_cumsum": "batch channel chunk length",
    }
)
_COST = MultiplyAdds(lambda a: shapes.scan_multiply_adds(a.x.numel(), a.B.shape[3]))
SCAN = Operator("chunk_scan", _shapes, _COST, AXES)


@scan_function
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
    """The scan of Mamba-2 (SSD). For each of H heads, with a state of P by N values::

        dt_t = clamp(softplus(dt_t + dt_bias), *dt_limit)      (bias, softplus, clamp: optional)
        h_t  = exp(dt_t * A) * h_(t-1) + dt_t * outer(x_t, B_t)
        y_t  = (h_t @ C_t + D * x_t) * silu(z_t)

    It runs as matrix products over chunks of time, whose length it chooses. Each floating tensor
    may have its own type and any strides, and gets a gradient.

    Args:
        x: `(batch, length, H, P)`.
        dt: `(batch, length, H)`.
        A: `(H,)`. It may be zero or positive.
        B: `(batch, length, G, N)`. Head `i` reads group `i // (H / G)`.
        C: Like `B`.
        D: `(H,)` or `(H, P)`.
        z: `(batch, length, H, P)`.
        dt_bias: `(H,)`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        initial_state: `(batch, H, P, N)`, or `(sequences, H, P, N)` with `cu_seqlens`. Default
            zero.
        seq_idx: `(batch, length)` integers, as for `selective_scan`.
        cu_seqlens: `(sequences + 1,)` offsets, as for `selective_scan`.
        return_final_state: Also return the state after the last step.

    Returns:
        `y`, with the shape, type and memory order of `x`; or `(y, final_state)`. The state is
        shaped like `initial_state`, and is float32 unless a float64 argument is given.
    """
    return SCAN(
        x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit, initial_state, seq_idx, cu_seqlens,
        return_final_state, return_final_state=return_final_state,
    )  # fmt: skip
