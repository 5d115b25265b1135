"""What takes the place of each kernel that transformers' modeling files look up.

They compute what its own PyTorch code does, and drop the keywords that are meant for other layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _causal_conv1d, reference
from .._rms_norm import rms_norm
from .._selective_scan import selective_scan
from .._state_update import state_update
from .mamba_ssm import mamba_chunk_scan_combined

_FUSED_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


def _activated(y: Tensor, activation: str | None) -> Tensor:
    if activation in _FUSED_ACTIVATIONS:
        return y
    from transformers.activations import ACT2FN

    result: Tensor = ACT2FN[activation](y)
    return result


def _has_gradient(*tensors: Tensor | None) -> bool:
    """The kernels of a step have none, so the reference takes such a call."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    seq_idx: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if dilation != 1:
        spread = F.pad(weight[..., None], (dilation - 1, 0))
        weight = spread.flatten(1)[:, dilation - 1 :]
    if seq_idx is not None and seq_idx.shape[1] < hidden_states.shape[2]:
        # A cache has put earlier inputs in front, which belong to the first sequence.
        earlier = seq_idx[:, :1].expand(-1, hidden_states.shape[2] - seq_idx.shape[1])
        seq_idx = torch.cat([earlier, seq_idx], 1)
    fused = _FUSED_ACTIVATIONS.get(activation)
    y = _causal_conv1d.causal_conv1d(hidden_states, weight, bias, fused, seq_idx=seq_idx)
    return _activated(y, activation)


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    tensors = conv_state, hidden_states, weight, bias
    module = reference if _has_gradient(*tensors) else _causal_conv1d
    y = module.causal_conv1d_update(*tensors, _FUSED_ACTIVATIONS.get(activation))
    return _activated(y, activation)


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
    seq_idx: Tensor | None = None,
    **others: Any,
) -> Any:
    return selective_scan(
        hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, seq_idx=seq_idx,
        return_final_state=return_last_state,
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
    tensors = state, hidden_states, dt, A, B, C, D, z, dt_bias
    update = reference.state_update if _has_gradient(*tensors) else state_update
    return update(*tensors, dt_softplus)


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
    dt_limit: Sequence[float] = (0.0, float("inf")),
    return_final_states: bool = False,
    z: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **others: Any,
) -> Any:
    if initial_states is not None and torch.is_grad_enabled():
        initial_states = (
            initial_states.clone()
        )  # The cache is overwritten before the backward pass.
    if seq_idx is not None:
        seq_idx = seq_idx[:, : hidden_states.shape[1]]  # The last tokens may be left to steps.
    return mamba_chunk_scan_combined(
        hidden_states, dt, A, B, C, chunk_size, D, z, dt_bias, initial_states, seq_idx, None,
        dt_softplus, dt_limit, return_final_states,
    )  # fmt: skip


def unfused(*args: Any, **kwargs: Any) -> None:
    """Declines a fused layer, which would miss the padding mask, adapters and the model's norm."""


def gated_norm(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    """The forward method of the gated norms that cover the whole row, or have a `group_size`."""
    group_size = getattr(self, "group_size", None)
    eps = self.variance_epsilon
    return rms_norm(hidden_states, self.weight, None, eps, z=gate, group_size=group_size)


def falcon_h1_norm(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    return rms_norm(
        hidden_states, self.weight, None, self.variance_epsilon, z=gate,
        norm_before_gate=self.norm_before_gate, group_size=len(self.weight) // self.n_groups,
    )  # fmt: skip


def norm(self: Any, hidden_states: Tensor) -> Tensor:
    """That of the norms between layers."""
    y = rms_norm(hidden_states, self.weight, None, self.variance_epsilon)
    return y.to(torch.promote_types(y.dtype, self.weight.dtype))
