"""What takes the place of transformers' scans and steps.

They have the parameters of transformers' own. What those leave out comes from the mixer's call.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ..._core.formulas import transform_dt
from ..._ops.chunk_scan import chunk_scan
from ..._ops.selective_scan import selective_scan
from ..._ops.state_update import state_update
from ...nn._mamba2 import clamp_of
from .context import mixer_call, needs_reference
from .packing import zero_padding


def _dt_keywords(
    dt: Tensor,
    bias: Tensor | None,
    softplus: bool,
    limit: Sequence[float] | None,
    is_padding: Tensor | None,
) -> dict[str, Any]:
    """An operator's keywords for dt, which is zero for padding so that the state stays as it is.

    `bias` has the last axes of `dt`.
    """
    if is_padding is None:
        return {"dt": dt, "dt_bias": bias, "dt_softplus": softplus, "dt_limit": limit}
    dt = transform_dt(dt.to(torch.promote_types(dt.dtype, torch.float32)), bias, softplus, limit)
    return {"dt": zero_padding(dt, is_padding)}


def _saved(state: Tensor | None) -> Tensor | None:
    """The cache is overwritten before the backward pass."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def mamba_selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **others: Any,
) -> Any:
    """The last two flags choose among transformers' ways to compute the same result."""
    call = mixer_call(others, hidden_states.mT)
    tokens = call.next_tokens(hidden_states.shape[2])
    dt = dt.mT
    if call.dt_proj is not None:
        dt, delta_bias = call.dt_proj(dt), None
    dt_keywords = _dt_keywords(dt, delta_bias, delta_softplus, None, tokens.is_padding)
    dt_keywords["dt"] = dt_keywords["dt"].mT
    state = call.initial_state
    if state is not None and state.dim() == 4:
        state = state[:, tokens.head]
    scan: Any = reference.selective_scan if needs_reference() else selective_scan
    return scan(
        hidden_states, A=A, B=B, C=C, D=D, z=z, **dt_keywords, initial_state=_saved(state),
        seq_idx=tokens.seq_idx, return_final_state=return_last_state,
    )  # fmt: skip


def selective_state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **others: Any,
) -> Tensor:
    call = mixer_call(others, hidden_states[:, None])
    if call.dt_proj is not None:
        dt, dt_bias = call.dt_proj(dt[:, None])[:, 0], None
    dt_keywords = _dt_keywords(
        dt, dt_bias, dt_softplus, call.dt_limit, call.next_tokens(1).is_padding
    )
    is_differentiated = needs_reference(state, hidden_states, dt, A, B, C, D, z, dt_bias)
    update = reference.state_update if is_differentiated else state_update
    return update(state, hidden_states, A=A, B=B, C=C, D=D, z=z, **dt_keywords)


def mamba2_chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **others: Any,
) -> Any:
    tokens = mixer_call(others, hidden_states).next_tokens(hidden_states.shape[1])
    limit = clamp_of(dt_limit) if dt_softplus else dt_limit
    dt_keywords = _dt_keywords(dt, dt_bias, dt_softplus, limit, tokens.is_padding)
    x = hidden_states if hidden_states.stride(-1) == 1 else hidden_states.contiguous()
    scan: Any = reference.chunk_scan if needs_reference() else chunk_scan
    y, final_state = scan(
        x, A=A, B=B, C=C, D=D, z=z, **dt_keywords, initial_state=_saved(initial_states),
        seq_idx=tokens.seq_idx, return_final_state=True,
    )  # fmt: skip
    return (y.contiguous(), final_state) if return_final_states else y.contiguous()
