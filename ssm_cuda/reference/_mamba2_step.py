from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._causal_conv1d import causal_conv1d_update
from ._rms_norm import rms_norm
from ._state_update import state_update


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
    """See `ssm_cuda.mamba2_step`."""
    slots, (_, heads, head_dim, states) = min(conv_state.shape[0], state.shape[0]), state.shape
    dim = heads * head_dim
    groups = (x.shape[-1] - dim) // (2 * states)
    rows: dict[str, Any] = {"state_indices": state_indices, "dst_indices": dst_indices}
    convolved = causal_conv1d_update(
        conv_state[:slots], x.movedim(-1, 1), conv_weight, conv_bias, "silu", **rows,
        pad_index=pad_index,
    ).movedim(1, -1)  # fmt: skip
    u, B, C = convolved.split_with_sizes([dim, groups * states, groups * states], -1)
    u, B, C = u.unflatten(-1, (heads, -1)), *(each.unflatten(-1, (groups, -1)) for each in (B, C))
    gate = None if z is None or norm_weight is not None else z.unflatten(-1, (heads, -1))
    y = state_update(
        state[:slots], u, dt, A, B, C, D, gate, dt_bias, dt_softplus, dt_limit=dt_limit, **rows,
        pad_index=pad_index,
    ).flatten(-2)  # fmt: skip
    if norm_weight is None:
        return y.contiguous()
    normed: Any = rms_norm(
        y, norm_weight, None, eps, z=z, norm_before_gate=norm_before_gate, group_size=dim // groups
    )
    return normed.contiguous()
