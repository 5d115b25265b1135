"""The selective scan of Mamba-1."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.batching import Axes
from .._core.flops import MultiplyAdds
from .._core.operator import Operator, scan_function
from . import shapes

TILE_STEPS = 32  # It is kTileSteps of csrc/params/selective_scan.h.


def checkpoint_floats(batch: int, dim: int, length: int, states: int) -> int:
    """They are flat: an axis of tiles would be compiled apart for the lengths where it is 1."""
    return batch * ((length + TILE_STEPS - 1) // TILE_STEPS) * dim * states


def _shapes(a: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, dim, length = a.x.shape
    final_state = shapes.final_state(a, *a.A.shape)
    checkpoints = final_state.new_empty(checkpoint_floats(batch, dim, length, a.A.shape[1]))
    return torch.empty_like(a.x, dtype=a.out_dtype), final_state, checkpoints


_COST = MultiplyAdds(lambda a: shapes.scan_multiply_adds(a.x.numel(), a.A.shape[1]))
_AXES = Axes(
    {
        "x dt z y": "batch channel length",
        "A": "channel state",
        "B C": "batch [channel] state length | batch channel state length",
        "D dt_bias": "channel",
        "initial_state final_state": "batch channel state",
        "seq_idx": "batch length",
    },
    recomputed=["checkpoints"],
)
SCAN = Operator("selective_scan", _shapes, _COST, _AXES)


@scan_function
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
    """The selective scan of Mamba-1. For each channel, with a state of N values::

        dt_t = clamp(softplus(dt_t + dt_bias), *dt_limit)      (bias, softplus, clamp: optional)
        h_t  = exp(dt_t * A) * h_(t-1) + dt_t * x_t * B_t
        y_t  = (C_t . h_t + D * x_t) * silu(z_t)

    Each floating tensor may have its own type and any strides, and gets a gradient.

    Args:
        x: `(batch, dim, length)`.
        dt: `(batch, dim, length)`.
        A: `(dim, N)`. It may be zero or positive.
        B: `(batch, N, length)`, or `(batch, G, N, length)`, where channel `i` reads group
            `i // (dim / G)`.
        C: Like `B`, with the same number of groups.
        D: `(dim,)`.
        z: `(batch, dim, length)`.
        dt_bias: `(dim,)`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        initial_state: `(batch, dim, N)`, or `(sequences, dim, N)` with `cu_seqlens`. Default zero.
        seq_idx: `(batch, length)` integers. The state restarts from zero wherever the value
            changes; the first sequence scanned takes the initial state.
        cu_seqlens: `(sequences + 1,)` offsets from 0 to at most `length`, with batch 1. Each
            sequence, an empty one too, has its own initial and final state.
        reverse: Scan from the last step to the first.
        out_dtype: The type of `y`. Default: that of `x`.
        return_final_state: Also return the state after the last step scanned.

    Returns:
        `y`, with the shape and memory order of `x`; or `(y, final_state)`. The state is shaped like
        `initial_state`, and is float32 unless a float64 argument is given.
    """
    return SCAN(
        x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit, initial_state, seq_idx, cu_seqlens,
        reverse, out_dtype, return_final_state=return_final_state,
    )  # fmt: skip
