"""What runs around a mixer, which is any module that calls transformers' convolution functions."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_internals import own_children
from ...nn._mamba2 import clamp_of
from ...nn._plain import is_plain
from . import linear, packing, steps, training
from .context import Layout, MixerCall, cache_of, current, run_as
from .models import CHECKPOINTED_CACHE
from .plans import Planner
from .wrapping import Arguments, Forward


class _MixerView:
    """Shows a mixer's `forward` some stand-ins for its children. The mixer is never changed."""

    def __init__(self, mixer: nn.Module, stand_ins: dict[str, Any]) -> None:
        self._mixer, self._stand_ins = mixer, stand_ins

    def __getattr__(self, name: str) -> Any:
        return self._stand_ins[name] if name in self._stand_ins else getattr(self._mixer, name)


class _Identity:
    """Stands in for `dt_proj`, so that its input reaches our scan, which calls the real one."""

    def __init__(self, size: int, like: Tensor) -> None:
        self.weight = torch.eye(size, dtype=like.dtype, device=like.device)
        self.bias = like.new_zeros(size)

    def __call__(self, x: Tensor) -> Tensor:
        return x


def run_mixer(
    has_scan: bool,
    planner: Planner | None,
    mixer: Any,
    arguments: Arguments,
    forward: Forward,
) -> Any:
    hidden_states, cache = arguments["hidden_states"], cache_of(arguments)
    model = current().model
    if model is None:
        packing.refuse_kernel_keywords(arguments)
    elif model.has_cache and cache is None:
        raise ValueError(CHECKPOINTED_CACHE)
    call = MixerCall(length=hidden_states.shape[1])
    _read_layout(call, arguments, has_cache=cache is not None)
    if planner is not None and call.length == 1 and call.mask is None and call.seq_idx is None:
        output = steps.fused_step(planner, mixer, hidden_states, cache)
        if output is not None:
            return output
    if planner is not None and cache is None:
        call.fused_layer = functools.partial(
            training.fused_layer, planner, mixer, hidden_states.dtype
        )
    if cache is not None and torch.is_grad_enabled() and torch.compiler.is_compiling():
        _copy_states(cache.layers[mixer.layer_idx])
    if cache is not None and (call.length > 1 or call.mask is not None):
        call.cache_layer = cache.layers[mixer.layer_idx]
        if has_scan and call.cache_layer.has_previous_state[0]:
            call.initial_state = call.cache_layer.recurrent_states[0]

    children = own_children(mixer)
    call.conv = _unless_plain(children.get("conv1d", children.get("conv")), nn.Conv1d)
    stand_ins = linear.stand_ins(children, hidden_states) if has_scan else {}
    if has_scan and "dt_proj" in children:
        call.dt_proj = _unless_plain(children["dt_proj"], nn.Linear)
        if call.dt_proj is not None:
            stand_ins["dt_proj"] = _Identity(mixer.time_step_rank, hidden_states)
    elif has_scan and getattr(mixer, "time_step_limit", None) is not None:
        call.dt_limit = clamp_of(mixer.time_step_limit)
    seen = _MixerView(mixer, stand_ins) if stand_ins else mixer
    return run_as("mixer", call, lambda: forward(seen, arguments))


def _unless_plain(child: Any, kind: type[nn.Module]) -> Any:
    """The child if it does more than its parameters say, and otherwise None."""
    if child is None or is_plain(child, kind):
        return None
    # transformers itself runs the hook with which accelerate moves the parameters.
    is_placed = type(getattr(child, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    if not is_placed or getattr(child._old_forward, "__func__", None) is not kind.forward:
        return child
    unplaced = copy.copy(child)
    del unplaced.forward
    return None if is_plain(unplaced, kind) else child


def _copy_states(cache_layer: Any) -> None:
    """A compiler may save a state itself for the backward pass, so only copies are written."""
    for states in (cache_layer.conv_states, cache_layer.recurrent_states):
        for index, state in list(states.items()):
            states[index] = None if state is None else state.clone()


def _read_layout(call: MixerCall, arguments: Arguments, has_cache: bool) -> None:
    """Moves the packing from the arguments into the call, and leaves a plain mask in them."""
    mask = arguments.get("attention_mask")
    if isinstance(mask, Layout):
        call.seq_idx, call.mask = mask.seq_idx, mask.mask
        call.skips_padding = mask.has_gaps or (mask.has_right_padding and has_cache)
        arguments["attention_mask"] = call.mask
    elif isinstance(mask, Tensor):
        call.mask = mask.to(torch.bool)
        call.skips_padding = True
    if call.seq_idx is None and call.length > 1:
        call.seq_idx = packing.explicit_seq_idx(arguments, arguments["hidden_states"])
    for name in packing.select(arguments):
        arguments[name] = None
