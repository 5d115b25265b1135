"""Settles the packing and the padding of a call of a backbone, or refuses the call.

A backbone is a model that holds the layers.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.torch_internals import is_under_torch_func
from . import packing
from .context import Layout, cache_of
from .wrapping import Arguments

RECURRENT_LAYERS = ("linear_attention", "conv")  # These are keys in a dict of masks.


@dataclass(frozen=True)
class Traits:
    """What the code of a backbone's class says about it."""

    takes_layout: bool  # Only mixers that can restart and plain attention mix its tokens.
    has_attention: bool
    builds_mask: bool  # It makes the mixers' mask, and does not hand on the one that it is given.
    lacks_rollback: bool  # One of its mixers keeps no states for a rollback.
    restarts_positions: bool  # Its default positions start at 0 even after a cache.


def _is_2d(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2


def _any_layer_has(cache: Any, setting: str) -> bool:
    return any(getattr(layer, setting, None) for layer in getattr(cache, "layers", ()))


def _is_filled(cache: Any) -> bool:
    layers = getattr(cache, "layers", ())
    return any(any(getattr(layer, "has_previous_state", {}).values()) for layer in layers)


def _is_static(cache: Any) -> bool:
    return bool(getattr(cache, "is_compileable", False))


def refuse_counted_padding(takes_layout: bool, config: Any, mask: Any) -> None:
    """Some parts of a model go by a token's column, which padding moves."""
    if not _is_2d(mask):
        return
    if not takes_layout or "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        packing.require(
            ~packing.resumes(mask.bool()),
            "this model's windows would count padding between the tokens of a sequence",
        )
    # Beyond this length Inkling scales its attention by the column of each token.
    longest = getattr(config, "log_scaling_n_floor", None)
    if longest is not None and mask.shape[1] > longest:
        packing.require(
            mask[:, 0] != 0, f"this model would count left padding beyond {longest} tokens"
        )


class BackboneInputs:
    """The arguments of one call, which `prepare_packed` and `prepare_padded` change in place."""

    def __init__(self, traits: Traits, model: Any, arguments: Arguments, tokens: Tensor) -> None:
        self.traits, self.model, self.arguments, self.tokens = traits, model, arguments, tokens
        self.length = tokens.shape[1]
        self.cache = cache_of(arguments)
        self.attention_mask: Any = arguments.get("attention_mask")
        self.mask = self._padding_mask()

    def _padding_mask(self) -> Tensor | None:
        """The columns of this call's tokens, or None if they are known to hold no padding."""
        mask = self.attention_mask
        if isinstance(mask, dict):
            mask = next((mask[name] for name in RECURRENT_LAYERS if name in mask), None)
        if not _is_2d(mask):
            return None
        columns = self._own_columns(mask)
        if packing.can_read(columns) and columns.all():
            return None
        return columns.to(self.tokens.device, torch.bool).expand(self.tokens.shape[:2])

    def _own_columns(self, values: Tensor) -> Tensor:
        """A static cache's mask may go on past this call's tokens, to keep its shape in a graph."""
        last = values.shape[1] - self.length
        if last <= 0 or not (self.traits.has_attention and _is_static(self.cache)):
            return values[:, -self.length :]
        columns = torch.arange(self.length, device=values.device)
        cached = self.cache.get_seq_length()
        cached = cached.to(values.device) if isinstance(cached, Tensor) else cached
        return values[:, torch.minimum(columns + cached, columns + last)]

    def find_starts(self, packing_arguments: Arguments) -> Tensor | None:
        """The starts of the sequences, or None if the call is not packed."""
        is_explicit = len(packing.select(packing_arguments)) > 0
        position_ids = packing_arguments.get("position_ids") if self.length > 1 else None
        is_filled = _is_filled(self.cache)
        is_4d = isinstance(self.attention_mask, Tensor) and self.attention_mask.dim() == 4
        has_blocks = is_4d and not is_filled
        if not (is_explicit or has_blocks) and position_ids is None:
            return None
        starts = packing.explicit_starts(packing_arguments, self.tokens)
        if has_blocks:
            required = starts if is_explicit and self.traits.has_attention else None
            blocks = packing.block_starts(self.attention_mask, self.length, required)
            starts = starts | blocks.to(starts.device)
        if position_ids is not None:
            position_ids = position_ids[..., -self.length :].to(starts.device)
            starts = starts | packing.position_restarts(position_ids, self.mask)

        if is_filled:
            message = "packed sequences cannot continue from a cache"
            packing.require(~starts, message)
            if "seq_idx" in packing_arguments:
                packing.require(packing_arguments["seq_idx"] == 0, message)
            if position_ids is not None and self.attention_mask is None:
                message += ", and position_ids start at 0"
                packing.require(position_ids[..., 0] != 0, message)
            return None
        obstacle = self._obstacle_to_packing(is_known=is_explicit or packing.can_read(starts))
        if obstacle is not None:
            packing.require(~starts, obstacle)
            return None
        if packing.can_read(starts) and not starts.any():
            return None
        if self.mask is None:
            return starts
        packing.require(
            ~packing.resumes(self.mask, starts),
            "a packed sequence must have no padding between its tokens",
        )
        return starts | packing.changes(self.mask)  # Each run of padding becomes a sequence.

    def _obstacle_to_packing(self, is_known: bool) -> str | None:
        """Why this call must not be packed. A graph may not know whether it is."""
        traits, use_cache = self.traits, self.arguments.get("use_cache")
        is_padded = self.mask is not None
        if (self.cache is not None or use_cache) and (
            traits.has_attention or is_padded or _any_layer_has(self.cache, "record_past")
        ):
            return "this cache cannot keep packed sequences apart. Pass use_cache=False."
        if is_known:
            return None
        # A graph serves packed and plain positions alike only where packing changes nothing else.
        may_use_cache = use_cache is None and self.model.config.use_cache
        may_use_cache = may_use_cache and not (self.model.training or is_under_torch_func())
        if is_padded or not traits.takes_layout or (traits.has_attention and may_use_cache):
            return "this graph cannot find packed sequences without seq_idx"
        return None

    def prepare_packed(self, starts: Tensor) -> Layout:
        """Changes the arguments so that attention keeps the sequences apart too."""
        arguments = self.arguments
        if self.traits.has_attention or self.mask is not None:
            arguments["use_cache"] = False  # Nobody asked for it, and it could not be continued.
        if _is_2d(self.attention_mask):
            arguments["attention_mask"] = None
        if self.traits.has_attention:
            arguments["position_ids"] = packing.positions_of(starts, arguments.get("position_ids"))
            is_flash = "flash" in self.model.config._attn_implementation
            if is_flash and arguments.get("cu_seq_lens_q") is None:
                arguments |= _flash_offsets(starts)  # Some families give attention no positions.
        return Layout(seq_idx=packing.seq_idx_of(starts))

    def prepare_padded(self) -> Layout | None:
        """Does the same for a call with one sequence in each row."""
        traits, mask = self.traits, self.mask
        if traits.lacks_rollback and _any_layer_has(self.cache, "recurrent_states_to_keep"):
            raise ValueError(
                f"patch_transformers: {type(self.model).__name__} cannot roll its cache back, as "
                "assisted decoding needs"
            )
        refuse_counted_padding(traits.takes_layout, self.model.config, self.attention_mask)
        if traits.has_attention and self.arguments.get("position_ids") is None:
            self.arguments["position_ids"] = self._default_positions()
        if mask is None:
            return None
        if not packing.can_read(mask) or _is_filled(self.cache):
            return Layout(mask=mask, has_gaps=True)
        has_gaps = bool(packing.resumes(mask).any())
        return Layout(mask=mask, has_gaps=has_gaps, has_right_padding=not mask[:, -1].all())

    def _default_positions(self) -> Tensor | None:
        """The tokens' positions, or None where the model's own default is right."""
        device = self.tokens.device
        if _is_2d(self.attention_mask):
            positions = packing.positions_without_gaps(self.attention_mask.bool())
            if positions is not None:
                return self._own_columns(positions).to(device)
        if self.traits.restarts_positions and self.cache is not None:
            cached: Tensor = self.cache.get_seq_length()
            return torch.arange(self.length, device=device)[None] + cached
        return None


def _flash_offsets(starts: Tensor) -> Arguments:
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    offsets, longest = prepare_fa_kwargs_from_position_ids(packing.positions_of(starts, None))
    return dict(zip(packing.FLASH_ARGUMENTS, (*offsets, *longest), strict=True))
