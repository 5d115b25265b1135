"""What takes the place of transformers' two convolution functions.

They have the parameters of transformers' own. What those leave out comes from the mixer's call. A
mixer also hands them the keywords that are meant for other layers, which they drop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import reference
from ..._ops.causal_conv1d import causal_conv1d
from ..._ops.causal_conv1d import causal_conv1d_update as native_update
from . import packing
from .context import MixerCall, current, mixer_call, needs_reference
from .unpacking import Unpacker

NAMES_OF_SILU = ("silu", "swish")


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    call = mixer_call(others, hidden_states.mT)
    if dilation != 1:  # Zeros go between the weights.
        weight = F.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    x, seq_idx, order = hidden_states, call.seq_idx, None
    # A cache puts earlier inputs in front, which belong to the first sequence.
    if seq_idx is not None and seq_idx.shape[1] < x.shape[2]:
        seq_idx = F.pad(seq_idx, (x.shape[2] - seq_idx.shape[1], 0))
    if call.mask is not None:
        # The bias of `in_proj` has made the padding's inputs other than zero.
        mask = F.pad(call.mask, (x.shape[2] - call.length, 0), value=True)
        x = torch.where(mask[:, None], x, 0)
        if call.skips_padding:
            # With all padding in front, the tokens on its two sides are neighbours.
            order = mask.to(torch.uint8).argsort(dim=1, stable=True)
            x = _reordered(x, order)
            seq_idx = None if seq_idx is None else seq_idx.gather(1, order)
    y = _convolve(call, x, weight, bias, activation, seq_idx)
    if call.cache_layer is not None and (seq_idx is not None or call.mask is not None):
        _correct_state(call.cache_layer.conv_states[0], x, seq_idx)
    return y if order is None else _reordered(y, order.argsort(dim=1))


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    call = current().mixer
    if call is None or (call.conv is None and call.mask is None):
        tensors = conv_state, hidden_states, weight, bias
        update = reference.causal_conv1d_update if needs_reference(*tensors) else native_update
        return _with_activation(update, tensors, activation)
    width = conv_state.shape[2]
    x = torch.cat([conv_state, hidden_states], 2)
    y = _convolve(call, x, weight, bias, activation, None)
    state = x[..., -width:]
    if call.mask is not None:  # A row of padding keeps its state.
        state = torch.where(call.mask[:, None], state, x[..., :width])
    conv_state.copy_(state)
    return y[..., width:].to(hidden_states.dtype)


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    rows = torch.arange(len(x), device=x.device)
    return x.mT[rows[:, None], order].mT


def _correct_state(state: Tensor, x: Tensor, seq_idx: Tensor | None) -> None:
    """transformers has stored the last inputs as they came, with padding and earlier sequences."""
    last_inputs = x[..., -state.shape[2] :]
    if seq_idx is not None:
        is_last_sequence = seq_idx[:, -state.shape[2] :] == seq_idx[:, -1:]
        last_inputs = torch.where(is_last_sequence[:, None], last_inputs, 0)
    state.copy_(last_inputs)


def _activate(y: Tensor, activation: str | None) -> Tensor:
    if activation is None:
        return y
    from transformers.activations import ACT2FN

    result: Tensor = ACT2FN[activation](y)
    return result


def _with_activation(operator: Any, tensors: Any, activation: str | None, **options: Any) -> Tensor:
    """Calls one of our convolutions, which fuses the activation if it can."""
    fused = "silu" if activation in NAMES_OF_SILU else None
    return _activate(operator(*tensors, fused, **options), None if fused else activation)


def _convolve(
    call: MixerCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    seq_idx: Tensor | None,
) -> Tensor:
    if call.conv is not None:
        return _activate(_call_module(call, x, seq_idx, weight.shape[1] - 1), activation)
    operator = reference.causal_conv1d if needs_reference() else causal_conv1d
    return _with_activation(operator, (x, weight, bias), activation, seq_idx=seq_idx)


def _call_module(call: MixerCall, x: Tensor, seq_idx: Tensor | None, reach: int) -> Tensor:
    """Gives the convolution's module each sequence as it would get it alone."""
    conv: Any = call.conv
    is_unpadded = any(m.padding == (0,) for m in conv.modules() if isinstance(m, nn.Conv1d))

    def convolve(inputs: Tensor) -> Tensor:
        padded = F.pad(inputs, (reach, 0)) if is_unpadded else inputs
        y: Tensor = conv(padded.to(conv.weight.dtype))
        return y[..., : inputs.shape[2]].to(x.dtype)

    if seq_idx is None and call.mask is None and x.shape[2] == call.length:
        return convolve(x)
    # Padding and a new cache put zeros first, which a hook on the input need not leave zero.
    has_begun = x.ne(0).any(1).cumsum(1) > 0
    starts = packing.changes(has_begun)
    unpacker = Unpacker(starts if seq_idx is None else starts | packing.changes(seq_idx))
    return unpacker.pack(convolve(unpacker.unpack(x.mT).mT).mT).mT
