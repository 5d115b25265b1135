"""What a model and a mixer know about the call in progress, and transformers does not pass down.

A thread holds each record only while that call runs. From a model to its mixers the knowledge goes
through the layers' own arguments, as a `Layout`, so a checkpointed layer sees it again when it is
recomputed.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import torch_internals
from . import packing
from .wrapping import Arguments

CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # They vary by version and by family.


class Layout(NamedTuple):
    """Where the sequences and the padding are. Layers hand it on as their padding mask."""

    seq_idx: Tensor | None = None
    mask: Tensor | None = None
    has_gaps: bool = False  # Padding may lie between the tokens of a sequence.
    has_right_padding: bool = False


@dataclass
class ModelCall:
    model: nn.Module
    packing_arguments: Arguments  # Some heads do not pass these on to their backbone.
    is_backbone: bool = False
    has_cache: bool = False
    recurrent_mask: Layout | Tensor | None = None
    packed_positions: Tensor | None = None


class Tokens(NamedTuple):
    """The tokens that one call of a scan or a step takes."""

    head: int
    seq_idx: Tensor | None
    is_padding: Tensor | None  # The state must pass these tokens unchanged.


@dataclass
class MixerCall:
    length: int = 0  # It is zero for a kernel that is called outside a mixer.
    seq_idx: Tensor | None = None
    mask: Tensor | None = None
    skips_padding: bool = False  # A state must be carried over the padding.
    dt_limit: Sequence[float] | None = None
    # transformers only reads these children's parameters. They are set if the child does more.
    conv: nn.Module | None = None
    dt_proj: nn.Module | None = None
    cache_layer: Any = None
    initial_state: Tensor | None = None
    scanned: int = 0
    # It is set if one operator may serve all that follows `in_proj`, and takes that projection.
    fused_layer: Callable[["MixerCall", Tensor], Tensor | None] | None = None

    def next_tokens(self, count: int) -> Tokens:
        """Counts off the tokens of one of the mixer's scans or steps.

        Zamba scans its heads one after the other. A cache that records states for a rollback has
        the last tokens scanned one at a time.
        """
        if self.length == 0:
            return Tokens(head=0, seq_idx=self.seq_idx, is_padding=None)
        head, first = self.scanned // self.length, self.scanned % self.length
        self.scanned += count
        columns = slice(first, first + count)
        mask = self.mask if self.skips_padding else None
        return Tokens(
            head=head,
            seq_idx=None if self.seq_idx is None else self.seq_idx[:, columns],
            is_padding=None if mask is None else ~mask[:, columns],
        )


@dataclass
class _Calls:
    model: ModelCall | None = None
    mixer: MixerCall | None = None


class _Thread(threading.local):
    """Compiled code loses a write to this object itself, so it holds one that is written."""

    def __init__(self) -> None:
        self.calls = _Calls()


_thread = _Thread()


def current() -> _Calls:
    return _thread.calls


def run_as(name: str, call: ModelCall | MixerCall, function: Callable[[], Any]) -> Any:
    """Calls `function` with `call` as the attribute `name` of `current()`."""
    calls = _thread.calls
    assign = torch_internals.setattr_in_graph if torch.compiler.is_compiling() else setattr
    outer = getattr(calls, name)
    assign(calls, name, call)
    try:
        return function()
    finally:
        assign(calls, name, outer)


def mixer_call(keywords: Arguments, tokens: Tensor) -> MixerCall:
    """The call that a kernel belongs to. Outside a mixer it has only its keywords to go by."""
    call = current().mixer
    if call is not None:
        return call
    packing.refuse_kernel_keywords(keywords)
    return MixerCall(seq_idx=packing.explicit_seq_idx(keywords, tokens))


def cache_of(arguments: Arguments) -> Any:
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def needs_reference(*step_inputs: Tensor | None) -> bool:
    """No kernel has a derivative under `torch.func` or in forward mode. A step's never has."""
    if torch_internals.is_under_torch_func() or torch_internals.is_forward_mode():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in step_inputs)
