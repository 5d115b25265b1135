"""Tiny transformers models of each patched family, with config values that are not the defaults."""

import copy
import functools
import importlib.util
import inspect

import pytest
import torch

transformers = pytest.importorskip("transformers")
needs_plain_stock = pytest.mark.skipif(
    any(
        getattr(importlib.util.find_spec(name), "origin", None)
        for name in ("mamba_ssm", "causal_conv1d", "fla")
    ),
    reason="the stock code would not be plain PyTorch",
)

COMMON = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0,
          "bos_token_id": 1, "eos_token_id": 2}  # fmt: skip
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 48}
LIMIT = {"time_step_limit": (0.4, 0.9)}
ALONE = {"state_size": 5, "conv_kernel": 3, "use_bias": True}
INSIDE = {"mamba_d_state": 8, "mamba_d_conv": 5, "mamba_proj_bias": True}
HEADS = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
HYBRID = ATTENTION | INSIDE | HEADS | LIMIT
FALCON_H1 = HYBRID | {"mamba_d_ssm": 64, "head_dim": 8, "ssm_in_multiplier": 0.8,
                      "ssm_multipliers": [0.9, 1.1, 1.2, 0.8, 0.7]}  # fmt: skip
ZAMBA = ATTENTION | {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "num_experts": 2,
           "num_experts_per_tok": 2}  # fmt: skip
LFM = ATTENTION | {"layer_types": ["conv", "full_attention"], "conv_bias": True, "conv_L_cache": 4}
DELTA = ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 8,
    "linear_conv_kernel_dim": 3, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0,
                             "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}}  # fmt: skip
QWEN4 = DELTA | MROPE | {
    "hc_count": 2, "hc_lowrank": 4, "indexer_n_heads": 24, "indexer_kv_heads": 1,
    "indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2,
}  # fmt: skip
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "ple_conv_kernel_size": 3,
          "heads_per_ngram": 2, "ngram_vocab_size_base": 40, "split_ngram_parts": 2,
          "make_ngram_vocab_size_divisible_by": 8}  # fmt: skip
LATENT = ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense", "dense"],
    "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}  # fmt: skip
KIMI = {"linear_head_dim": 8, "linear_num_heads": 2, "linear_conv_kernel_dim": 3}
INKLING = ATTENTION | {
    "layer_types": ["hybrid_sliding", "hybrid"], "head_dim": 8, "swa_head_dim": 8,
    "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "sliding_window_size": 6,
    "d_rel": 4, "rel_extent": 32, "conv_kernel_size": 3, "moe_intermediate_size": 16,
    "n_routed_experts": 2, "num_experts_per_tok": 2, "unpadded_vocab_size": 50,
    "log_scaling_n_floor": 20,
}  # fmt: skip

# fmt: off
MAMBA1 = {
    "mamba": ALONE,
    "mamba-gelu": {"hidden_act": "gelu", "use_conv_bias": False, "expand": 1},
    "falcon_mamba": ALONE | {"mixer_rms_eps": 0.01},
    "jamba": ATTENTION | INSIDE | EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba": ZAMBA | INSIDE | {"n_mamba_heads": 4, "hidden_mamba_act": "gelu"},
}
MAMBA2 = {
    "mamba2": ALONE | LIMIT | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 8},
    "bamba": HYBRID | {"attn_layer_indices": [1], "hidden_act": "gelu"},
    "granitemoehybrid": HYBRID | {"layer_types": ["mamba", "attention"], "num_local_experts": 0,
                                  "shared_intermediate_size": 48, "attention_multiplier": 0.3,
                                  "position_embedding_type": "rope"},
    "falcon_h1": FALCON_H1,
    "falcon_h1-norm": FALCON_H1 | {"mamba_rms_norm": True},
    "falcon_h1-gate": FALCON_H1 | {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "nemotron_h": ATTENTION | {"layers_block_type": ["mamba", "attention"], "head_dim": 8,
                               "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2,
                               "ssm_state_size": 8, "chunk_size": 8, "conv_kernel": 2,
                               "use_bias": True, "time_step_min": 0.5, "time_step_max": 0.9},
    "zamba2": ZAMBA | {"n_mamba_heads": 8, "mamba_ngroups": 2, "mamba_d_state": 8, "chunk_size": 8,
                       "add_bias_linear": True, "use_mem_rope": True, "time_step_min": 0.5,
                       "time_step_max": 0.9},
}
CONVOLUTION_ONLY = {
    "lfm2": LFM,
    "lfm2_moe": LFM | EXPERTS | {"num_dense_layers": 1},
    "lfm3": LFM | {"layer_types": ["conv", "sliding_attention"], "sliding_window": 6,
                   "head_dim": 8},
    "olmo_hybrid": DELTA,
    "qwen3_next": DELTA | EXPERTS,
    "qwen3_5": DELTA | MROPE,
    "qwen3_5_moe": DELTA | MROPE | EXPERTS,
    "lara_mini": DELTA | EXPERTS,
    "kimi_linear": LATENT | KIMI,
    "bailing_hybrid": LATENT | {"head_dim": 8, "short_conv_kernel_size": 3},
    "glm5_next": LATENT | KIMI | {"qk_rope_head_dim": 0, "hc_mult": 2, "index_head_dim": 8,
                                  "index_n_heads": 24, "index_kpool": 2, "index_topk": 4},
    "qwen4": QWEN4,
    "qwen4_exp": QWEN4 | EXPERTS | NGRAMS,
    "qwen4_moe": QWEN4 | EXPERTS | NGRAMS,
    "inkling": INKLING | {"mlp_layer_types": ["dense", "dense"]},
    "inkling2": INKLING,
    "inkling2_loop": INKLING | {"num_hidden_layers": 3, "loop_layer_index_start": 1,
                                "layer_types": ["hybrid_sliding", "hybrid", "hybrid"],
                                "loop_layer_index_end": 2, "loop_num_passes": 2,
                                "loop_gate_rank": 4, "n_layers_per_attn_res_block": 1},
}
# fmt: on
CONFIGS = MAMBA1 | MAMBA2 | CONVOLUTION_ONLY
# A fused operator serves the mixers of these. Bamba's configuration here has no SiLU.
FUSED = {"mamba": "_mamba_mixer"} | {name: "_mamba2_mixer" for name in MAMBA2 if name != "bamba"}


def backward_operators_of(family, has_cache=False):
    """The operators that differentiate the family's mixers in training."""
    if family in FUSED and not has_cache:
        return {f"{FUSED[family]}_backward"}
    scans = ["selective_scan"] * (family in MAMBA1) + ["chunk_scan"] * (family in MAMBA2)
    return {f"_{name}_backward" for name in ("causal_conv1d", *scans)}


def folder_of(family):
    return family.partition("-")[0]


def installed(*families):
    return [f for f in families if importlib.util.find_spec(f"transformers.models.{folder_of(f)}")]


@functools.cache
def _built(family):
    """As they start, the recurrences hardly move the logits."""
    torch.manual_seed(0)
    name = folder_of(family)
    name = f"{name}_text" if f"{name}_text" in transformers.CONFIG_MAPPING else name
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(COMMON | CONFIGS[family]))
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    else:
        kind = getattr(transformers, type(config).__name__.replace("Config", "Model"))
    model = kind._from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-3, 0)
            elif parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(0 if "bias" in name else 1, 0.3)
    return model.eval()


def build(family, device="cpu"):
    return copy.deepcopy(_built(family)).to(device)


def text_of(batch, length, device="cpu"):
    return torch.randint(3, 50, (batch, length), generator=torch.manual_seed(1)).to(device)


def cache_name(model):
    return next(
        name
        for name in ("cache", "cache_params", "past_key_values")
        if name in inspect.signature(model.forward).parameters
    )


def logits_of(model, text, **keywords):
    """A family that has no head for text alone gives its last hidden states."""
    return model(text, **keywords)[0]


def continued(model, text, lengths, mask=None, cache=None):
    """The logits of one piece after the other, with the positions that `generate` would give."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    logits, end = [], 0
    for piece in text.split(lengths, 1):
        start, end = end, end + piece.shape[1]
        keywords = {cache_name(model): cache, "use_cache": True}
        if mask is not None:
            positions = positions_under(mask)[:, start:end]
            keywords |= {"attention_mask": mask[:, :end], "position_ids": positions}
        logits.append(logits_of(model, piece, **keywords))
    return torch.cat(logits, 1)


def positions_under(mask):
    return (mask.cumsum(1) - 1) * mask


def generated(model, text, **keywords):
    result = model.generate(
        text, min_new_tokens=5, max_new_tokens=5, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **keywords,
    )  # fmt: skip
    return result.sequences, torch.stack(result.logits, 1)


def with_gradients(model, logits):
    model.zero_grad()
    logits.square().mean().backward()
    return {0: logits} | {k: p.grad for k, p in model.named_parameters() if p.grad is not None}


def alone(model, sequences):
    return torch.cat([logits_of(model, each[None], use_cache=False)[0] for each in sequences])


def mask_of(*rows, device="cpu"):
    return torch.tensor([[int(digit) for digit in row] for row in rows], device=device)


def marks_of(lengths, device="cpu"):
    counts = torch.tensor(lengths, device=device)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    seq_idx = torch.repeat_interleave(counts)
    positions = torch.arange(len(seq_idx), device=device) - offsets[seq_idx]
    flash = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return {
        "seq_idx": {"seq_idx": seq_idx[None].int()},
        "position_ids": {"position_ids": positions[None]},
        "cu_seqlens": {"cu_seqlens": offsets},
        "cu_seq_lens_q": flash | {"max_length_q": max(lengths), "max_length_k": max(lengths)},
    }
