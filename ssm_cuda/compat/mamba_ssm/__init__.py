"""The functions and layers of mamba_ssm 2.3, from modules that have the names of its own.

It has two classes named RMSNorm. Here the gated one is RMSNormGated.
"""

from ...nn import InferenceParams, Mamba, Mamba2, Mamba3
from .layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from .layernorm_gated import LayerNorm, layernorm_fn, rmsnorm_fn
from .layernorm_gated import RMSNorm as RMSNormGated
from .mamba3 import (
    apply_rotary_qk_inference_fwd,
    mamba3_mimo,
    mamba3_siso_combined,
    mamba3_siso_step,
    mamba3_step_fn,
)
from .selective_scan_interface import (
    mamba_inner_fn,
    mamba_inner_ref,
    selective_scan_fn,
    selective_scan_ref,
    selective_state_update,
    selective_state_update_ref,
)
from .ssd_combined import (
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
)

__all__ = [
    "InferenceParams",
    "LayerNorm",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "RMSNorm",
    "RMSNormGated",
    "apply_rotary_qk_inference_fwd",
    "layer_norm_fn",
    "layernorm_fn",
    "mamba3_mimo",
    "mamba3_siso_combined",
    "mamba3_siso_step",
    "mamba3_step_fn",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_inner_ref",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_ref",
    "rms_norm_fn",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_scan_ref",
    "selective_state_update",
    "selective_state_update_ref",
    "ssd_chunk_scan_combined_ref",
]
