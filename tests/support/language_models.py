"""Tiny language models of each kind of layer."""

import pytest
import torch

from ssm_cuda.nn import MambaConfig, MambaLMHeadModel

MAMBA2 = {"layer": "Mamba2", "d_state": 8, "headdim": 8}
MAMBA3 = MAMBA2 | {"layer": "Mamba3"}
MIMO = MAMBA3 | {"is_mimo": True, "mimo_rank": 2, "A_activation": "softplus"}
ATTENTION = {"num_heads": 4, "num_heads_kv": 2, "head_dim": 8, "causal": True, "rotary_emb_dim": 4}
KINDS = {
    "mamba1": {},
    "mamba2": {"ssm_cfg": MAMBA2},
    "mamba3": {"ssm_cfg": MAMBA3},
    "mimo": {"ssm_cfg": MIMO, "d_intermediate": 8},
    "hybrid": {
        "ssm_cfg": MAMBA2,
        "d_intermediate": 24,
        "attn_layer_idx": [1],
        "attn_cfg": ATTENTION | {"d_conv": 3},
    },
    "layer_norm": {"rms_norm": False, "tie_embeddings": False, "d_intermediate": 8},
    "unfused": {"fused_add_norm": False, "attn_layer_idx": [0], "attn_cfg": ATTENTION},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def tiny_config(kind="mamba1", **fields):
    return MambaConfig(**{"d_model": 16, "n_layer": 2, "vocab_size": 30} | KINDS[kind] | fields)


def tiny_model(kind="mamba1", device="cpu", dtype=None, seed=0, **fields):
    torch.manual_seed(seed)
    return MambaLMHeadModel(tiny_config(kind, **fields)).to(device, dtype)


def tokens(batch, length, device="cpu"):
    return torch.randint(30, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
