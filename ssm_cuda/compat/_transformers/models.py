"""What runs around a whole model, and around the functions that make its masks.

A backbone is a model that holds the layers. A head is one that calls a backbone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import packing
from .context import Layout, ModelCall, cache_of, current, run_as
from .layout import RECURRENT_LAYERS, BackboneInputs, Traits, refuse_counted_padding
from .unpacking import run_unpacked
from .wrapping import Arguments, Forward

CHECKPOINTED_CACHE = (
    "patch_transformers: a checkpointed layer would skip the cache, or advance it twice. Call "
    "eval() or gradient_checkpointing_disable() to use a cache."
)


def _packing_arguments(arguments: Arguments) -> Arguments:
    """Those of this call that can mark packing, with those that the head around it was given."""
    packing.refuse_kernel_keywords(arguments)
    outer = current().model
    inherited = {} if outer is None else outer.packing_arguments
    return inherited | packing.select(arguments, (*packing.EXPLICIT, "position_ids"))


def run_head(model: nn.Module, arguments: Arguments, forward: Forward) -> Any:
    call = ModelCall(model, _packing_arguments(arguments))
    return run_as("model", call, lambda: forward(model, arguments))


def run_backbone(traits: Traits, model: nn.Module, arguments: Arguments, forward: Forward) -> Any:
    outer, embeddings = current().model, arguments.get("inputs_embeds")
    tokens = arguments.get("input_ids") if embeddings is None else embeddings
    # Both `__call__` and `forward` are wrapped, because a caller may go past either one.
    if tokens is None or (outer is not None and outer.model is model):
        return forward(model, arguments)
    packing_arguments = _packing_arguments(arguments)
    arguments.pop("seq_idx", None)
    arguments.pop("cu_seqlens", None)
    inputs = BackboneInputs(traits, model, arguments, tokens)
    call = ModelCall(model, {}, is_backbone=True, has_cache=inputs.cache is not None)
    is_training = model.training and torch.is_grad_enabled()
    if call.has_cache and is_training and getattr(model, "gradient_checkpointing", False):
        raise ValueError(CHECKPOINTED_CACHE)

    def run(final_arguments: Arguments) -> Any:
        return run_as("model", call, lambda: forward(model, final_arguments))

    starts = inputs.find_starts(packing_arguments)
    layout: Layout | None
    if starts is None:
        layout = inputs.prepare_padded()
    else:
        layout = inputs.prepare_packed(starts)
        if not traits.takes_layout:
            return run_unpacked(model, arguments, starts, run)
        call.packed_positions = packing.positions_of(starts, None)
    call.recurrent_mask = layout if layout is None or traits.takes_layout else layout.mask
    masks = arguments.get("attention_mask")
    if not traits.builds_mask:
        arguments["attention_mask"] = call.recurrent_mask
    elif isinstance(masks, dict) and starts is not None:
        arguments["attention_mask"] = masks | dict.fromkeys(RECURRENT_LAYERS, layout)
    return run(arguments)


def run_prefill(takes_layout: bool, model: Any, arguments: Arguments, forward: Forward) -> Any:
    """With a static cache `generate` makes the masks itself, so a backbone sees too little."""
    keywords = arguments["model_kwargs"]
    mask, cache = keywords.get("attention_mask"), cache_of(keywords)
    if isinstance(mask, Tensor) and cache is not None and cache.is_compileable:
        refuse_counted_padding(takes_layout, model.config.get_text_config(), mask)
        # In transformers 5.17, `is_linear` also holds for a static layer that has attention too.
        has_attention = any(hasattr(layer, "keys") for layer in cache.layers)
        if arguments["generation_config"].prefill_chunk_size == 1 and has_attention:
            message = "with a static cache and padding, prefill_chunk_size must be at least 2"
            packing.require(mask != 0, message)
    return forward(model, arguments)


def run_without_packing(model: nn.Module, arguments: Arguments, forward: Forward) -> Any:
    """Runs a model whose input is not tokens, such as a codec. Its other parts mix neighbours."""
    message = f"{type(model).__name__} cannot keep packed sequences apart"
    if packing.select(arguments):
        raise ValueError(f"patch_transformers: {message}")
    if arguments.get("position_ids") is not None:
        packing.require(~packing.position_restarts(arguments["position_ids"], None), message)
    return forward(model, arguments)


def with_layout(create_mask: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `create_recurrent_attention_mask`, which knows no packing and skips single tokens."""

    @functools.wraps(create_mask)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = current().model
        if call is None or not call.is_backbone:
            return create_mask(*args, **kwargs)
        return call.recurrent_mask

    return wrapped


def with_positions(create_mask: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a maker of attention masks, which keeps sequences apart only if it gets positions."""

    @functools.wraps(create_mask)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call = current().model
        if call is not None and call.packed_positions is not None:
            kwargs["position_ids"] = call.packed_positions
        return create_mask(*args, **kwargs)

    return wrapped


def with_copied_offset(get_offset: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a cache's `get_query_offset`.

    Some caches return their counter itself, and Inkling reads that after it has advanced.
    """

    @functools.wraps(get_offset)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        offset = get_offset(*args, **kwargs)
        is_counter = isinstance(offset, Tensor) and current().model is not None
        return offset.clone() if is_counter else offset

    return wrapped
