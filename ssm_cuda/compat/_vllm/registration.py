"""Registers each of our layers whose original still has the interface that it was written for."""

import dataclasses
import inspect
from collections.abc import Callable

from vllm.model_executor.custom_op import PluggableLayer, maybe_get_oot_by_class
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadata

from .fallback import report
from .mamba2 import SsmCudaMambaMixer2
from .short_conv import SsmCudaShortConv

# The layers read some of these fields, and the rest serve only the engine's kernels. An unknown
# field might ask for something that the layers would not do.
_COMMON_FIELDS = """
    num_reqs seq_lens num_prefills num_prefill_tokens num_decodes num_decode_tokens
    has_initial_states_p query_start_loc_p state_indices_tensor_p
    state_indices_tensor_d query_start_loc_d num_accepted_tokens
    cu_chunk_seqlen_p last_chunk_indices_p nums_dict batch_ptr token_chunk_offset_ptr
    write_pos_d is_flush_d bc_pre_scratch replayssm_seq_lens_d replayssm_align_block_size
    replayssm_scratch replayssm_state_indices_d
"""
_LAYERS = {
    SsmCudaMambaMixer2: (
        Mamba2AttentionMetadata,
        "prep_initial_states chunk_size seq_idx_p checkpoint_chunk_idx checkpoint_meta",
    ),
    SsmCudaShortConv: (ShortConvAttentionMetadata, "checkpoint"),
}


def _obstacle(layer: type, original: type, metadata: type, own_fields: str) -> str | None:
    if maybe_get_oot_by_class(original) is not original:
        return "another plug-in has replaced it"
    fields = {field.name for field in dataclasses.fields(metadata)}
    if changed := fields ^ {*_COMMON_FIELDS.split(), *own_fields.split()}:
        return f"its metadata differs from vLLM 0.36.0's in {', '.join(sorted(changed))}"
    for name, ours in vars(layer).items():
        if not getattr(ours, "__override__", False):
            continue
        theirs = getattr(original, name, None)
        if not callable(theirs) or _parameters(theirs) != _parameters(ours):
            return f"its {name} differs from vLLM 0.36.0's"
    return None


def _parameters(method: Callable[..., object]) -> list[str]:
    return list(inspect.signature(method).parameters)


def replace_layers() -> None:
    for layer, (metadata, own_fields) in _LAYERS.items():
        (original,) = layer.__bases__
        if maybe_get_oot_by_class(original) is layer:
            continue
        if obstacle := _obstacle(layer, original, metadata, own_fields):
            report(original.__name__, obstacle)
        else:
            PluggableLayer.register_oot(name=original.__name__)(layer)
