"""The configuration of a language model, with the fields of mamba_ssm's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

_MIN_SIZES = {
    "d_model": 1,
    "d_intermediate": 0,
    "n_layer": 1,
    "vocab_size": 1,
    "pad_vocab_size_multiple": 1,
}
_FLAGS = ("rms_norm", "residual_in_fp32", "fused_add_norm", "tie_embeddings")


@dataclass
class MambaConfig:
    """Describes a `MambaLMHeadModel`. Its fields are the keys of a checkpoint's config.json.

    Args:
        d_model: The width of the embeddings and of every layer.
        d_intermediate: The width of the `GatedMLP` in each block, or 0 for none.
        n_layer: The number of blocks.
        vocab_size: The number of tokens.
        ssm_cfg: Arguments for the Mamba layers. Its key "layer" is "Mamba1", the default,
            "Mamba2" or "Mamba3".
        attn_layer_idx: The blocks that have an `MHA` in place of a Mamba layer.
        attn_cfg: Arguments for `MHA`, usually with `"causal": True`.
        rms_norm: Whether the norms are `ResidualRMSNorm`, and not `torch.nn.LayerNorm`.
        residual_in_fp32, fused_add_norm: As for `Block`.
        pad_vocab_size_multiple: The number of embeddings and logits is rounded up to a multiple
            of this.
        tie_embeddings: Whether the output layer's weight is the embedding's.
    """

    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


def check_config(config: MambaConfig) -> None:
    """A model calls this when it is built, since a program may set the fields one by one."""

    def problem(name: str, expected: str) -> str:
        return f"MambaConfig: {name} must be {expected}, got {getattr(config, name)!r}"

    for name, least in _MIN_SIZES.items():
        if not _is_integer(getattr(config, name)):
            raise TypeError(problem(name, "an int"))
        if getattr(config, name) < least:
            raise ValueError(problem(name, f"at least {least}"))
    for name in _FLAGS:
        if getattr(config, name) not in (True, False, None):
            raise TypeError(problem(name, "a bool"))
    for name in ("ssm_cfg", "attn_cfg"):
        if not isinstance(getattr(config, name), Mapping | None):
            raise TypeError(problem(name, "a dict"))
    layers = () if config.attn_layer_idx is None else config.attn_layer_idx
    if not isinstance(layers, Collection) or not all(map(_is_integer, layers)):
        raise TypeError(problem("attn_layer_idx", "a list of ints"))
    if any(index < 0 for index in layers):
        raise ValueError(problem("attn_layer_idx", "counted from 0"))


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
