"""A step's batch as vLLM describes it, and the convolution that both layers run over it.

The decoding rows' tokens come first, then the prefills', and then perhaps padding.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from ..._ops.causal_conv1d import causal_conv1d_update


def metadata_of(layer: Any) -> Any:
    """It is None in the run that measures memory, before the pools exist."""
    by_layer = get_forward_context().attn_metadata
    return None if by_layer is None else by_layer.get(layer.prefix)


def real_tokens(metadata: Any) -> int:
    count: int = metadata.num_decode_tokens + metadata.num_prefill_tokens
    return count


def decode_slots(metadata: Any) -> Tensor:
    """Each decoding row's first slot. Without offsets, the rows that have no token are left out."""
    is_packed = metadata.query_start_loc_d is not None
    rows = None if is_packed else metadata.num_decode_tokens
    slots: Tensor = metadata.state_indices_tensor_d[:rows, 0]
    return slots


def prefill_rows(metadata: Any, checkpoints: Any) -> dict[str, Any]:
    """The keywords that describe the prefills, to the convolution and to the scan."""
    return {
        "state_indices": metadata.state_indices_tensor_p,
        "pad_index": NULL_BLOCK_ID,
        "cu_seqlens": metadata.query_start_loc_p,
        "has_initial_state": metadata.has_initial_states_p,
        "checkpoint_offsets": None if checkpoints is None else checkpoints.checkpoint_offsets,
        "checkpoint_indices": None if checkpoints is None else checkpoints.state_indices,
    }


def convolve(
    pool: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    metadata: Any,
    checkpoints: Any,
) -> Tensor:
    """`x` and the result are `(real tokens, dim)`."""
    window = pool if is_conv_state_dim_first() else pool.mT
    # The window is longer if there are drafts. All other calls use its first entries.
    history = window[..., : weight.shape[1] - 1]
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    split = metadata.num_decode_tokens

    def run(state: Tensor, inputs: Tensor, out: Tensor, **rows: Any) -> None:
        if "cu_seqlens" in rows:
            inputs, out = inputs.T[None], out.T[None]
        causal_conv1d_update(state, inputs, weight, bias, activation, out=out, **rows)

    if metadata.num_prefills:
        run(history, x[split:], y[split:], **prefill_rows(metadata, checkpoints))
    if split:
        rows = {"state_indices": decode_slots(metadata), "pad_index": NULL_BLOCK_ID}
        if (accepted := metadata.num_accepted_tokens) is None:
            run(history, x[:split], y[:split], **rows)
        else:
            drafts = {"cu_seqlens": metadata.query_start_loc_d, "num_accepted": accepted}
            run(window, x[:split], y[:split], **rows, **drafts)
    return y
