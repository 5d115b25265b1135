"""A Mamba-2 layer's decoding step between its two projections."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.flops import MultiplyAdds
from .._core.operator import Operator
from .shapes import scan_multiply_adds


def _result(a: Any) -> Tensor:
    y: Tensor = a.x.new_empty(*a.x.shape[:-1], a.state.shape[1] * a.state.shape[2])
    return y


def _multiply_adds(a: Any) -> int:
    _, heads, head_dim, states = a.state.shape
    tokens: int = a.x.shape[:-1].numel()
    filters: int = a.conv_weight.numel()
    return tokens * (filters + scan_multiply_adds(heads * head_dim, states))


_STEP = Operator("mamba2_step", _result, MultiplyAdds(_multiply_adds))


def mamba2_step(
    conv_state: Tensor,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: Sequence[float] | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-5,
    norm_before_gate: bool = False,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
) -> Tensor:
    """`causal_conv1d_update` with silu, `state_update` and `rms_norm`. It has no derivative.

    On Hopper, one token of a small batch takes a single launch. For several tokens, give `x`, `dt`
    and `z` an axis of tokens after the batch.

    Args:
        conv_state: `(slots, channels, K)`, with K at least `width - 1`.
        state: `(slots, H, P, N)`.
        x: `(batch, channels)`, the convolution's input. Its `H * P + 2 * G * N` channels become the
            step's x, B and C, in that order.
        dt: `(batch, H)`.
        A: `(H,)`.
        conv_weight: `(channels, width)`.
        conv_bias: `(channels,)`.
        D: `(H,)` or `(H, P)`.
        z: `(batch, H * P)`, the gate.
        dt_bias: `(H,)`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        norm_weight: `(H * P,)`. With it, each of the G groups of the result is normalised.
        eps, norm_before_gate: As in `rms_norm`.
        state_indices, dst_indices, pad_index: As in `state_update`. They address both pools.

    Returns:
        `(batch, H * P)`, with the type of `x`.
    """
    return _STEP(
        conv_state, state, x, dt, A, conv_weight, conv_bias, D, z, dt_bias, dt_softplus, dt_limit,
        norm_weight, eps, norm_before_gate, state_indices, dst_indices, pad_index,
    )  # fmt: skip
