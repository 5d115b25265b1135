"""A small language model whose tokens are bytes."""

import math
from typing import Any

from ssm_cuda.nn import MambaConfig, MambaLMHeadModel

BYTE_VALUES = 256
HEAD_DIM = 32
LAYER_OPTIONS: dict[str, Any] = {
    "d_state": 16,
    "dt_min": 0.003,  # With this range, a state remembers from about two to several hundred bytes.
    "dt_max": 0.3,
}
D_CONV = 2  # The usual 4 would give so small a model most of the context that it can use.
FORGETFUL_A_LOG = 20.0  # With this A_log, the state decays to exactly zero in one step.


def byte_mamba(
    width: int,
    layers: int,
    carry_state: bool = True,
    mamba2: bool = False,
    mamba3: str | None = None,
) -> MambaLMHeadModel:
    """Without `carry_state`, the scans forget at every step. `mamba3` is "siso" or "mimo"."""
    options = LAYER_OPTIONS | {"d_conv": D_CONV}
    heads = {"headdim": math.gcd(2 * width, HEAD_DIM)}
    if mamba2:
        options |= heads | {"layer": "Mamba2"}
    if mamba3:  # It has no convolution, and its A comes from the input.
        options = LAYER_OPTIONS | heads | {"layer": "Mamba3", "is_mimo": mamba3 == "mimo"}
        if not carry_state:
            options["A_floor"] = math.exp(FORGETFUL_A_LOG)
    config = MambaConfig(d_model=width, n_layer=layers, vocab_size=BYTE_VALUES, ssm_cfg=options)
    model = MambaLMHeadModel(config)
    if not carry_state and not mamba3:
        for block in model.backbone.layers:
            block.mixer.A_log.requires_grad_(False).fill_(FORGETFUL_A_LOG)
    return model
