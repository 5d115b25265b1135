"""The import paths that `install()` provides, and the names in each."""

import functools
from types import ModuleType
from typing import Any

import torch

from .. import nn
from ..nn._model_initialization import init_weights
from . import causal_conv1d, lrnnx, mamba_ssm
from ._compiled import causal_conv1d_cuda, selective_scan_cuda, selective_scan_cuda_oflex
from .mamba_ssm import (
    distributed_utils,
    generation,
    hf,
    layer_norm,
    layernorm,
    layernorm_gated,
    mamba3,
    modules,
    selective_scan_interface,
    ssd_combined,
    ssd_minimal,
    tensor_parallel,
)

Names = dict[str, Any]


def _exports(source: ModuleType, *names: str) -> Names:
    return {name: getattr(source, name) for name in names or source.__all__}


VERSIONS = {"mamba_ssm": "2.3.2", "causal_conv1d": "1.7.0"}

# Programs also import these from the modules that use them.
_NORMS = _exports(layer_norm, "RMSNorm", "layer_norm_fn", "rms_norm_fn")
_STEPS = _exports(causal_conv1d, "causal_conv1d_fn", "causal_conv1d_update") | _exports(
    mamba_ssm, "selective_state_update"
)
_PASSES = "fwd", "bwd", "update"

# These always stand in. A module of the same name on the path supplies only further names.
_KERNELS: dict[str, Names] = {
    "mamba_ssm.ops.selective_scan_interface": _exports(selective_scan_interface) | _STEPS,
    "mamba_ssm.ops.triton.selective_state_update": _exports(
        mamba_ssm, "selective_state_update", "selective_state_update_ref"
    ),
    "mamba_ssm.ops.triton.ssd_combined": _exports(ssd_combined),
    "mamba_ssm.ops.triton.layer_norm": _exports(layer_norm),
    "mamba_ssm.ops.triton.layernorm": _exports(layernorm),
    "mamba_ssm.ops.triton.layernorm_gated": _exports(layernorm_gated),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": _exports(mamba3, "mamba3_siso_combined"),
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_step": _exports(mamba3, "mamba3_siso_step"),
    "mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step": _exports(
        mamba3, "apply_rotary_qk_inference_fwd"
    ),
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": _exports(mamba3, "mamba3_mimo"),
    "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": _exports(mamba3, "mamba3_step_fn"),
    "causal_conv1d.causal_conv1d_interface": _exports(causal_conv1d),
    "causal_conv1d.causal_conv1d_varlen": _exports(causal_conv1d),
    "causal_conv1d.cpp_functions": _exports(
        causal_conv1d_cuda, *(f"causal_conv1d_{name}_function" for name in _PASSES)
    ),
    "causal_conv1d_cuda": _exports(
        causal_conv1d_cuda, *(f"causal_conv1d_{name}" for name in _PASSES)
    ),
    "selective_scan_cuda": _exports(selective_scan_cuda),
    "selective_scan_cuda_core": _exports(selective_scan_cuda_oflex),
    "selective_scan_cuda_oflex": _exports(selective_scan_cuda_oflex),
    "lrnnx.ops.simplified_scan": _exports(lrnnx),
    "lrnnx.ops.triton.simplified_state_update": _exports(lrnnx),
}

# A module of the same name on the path is used in their place, unless it is in RELEASED_LAYERS.
LAYERS: dict[str, Names] = {
    "mamba_ssm.modules.mamba_simple": {
        **_exports(mamba_ssm, "Mamba", "mamba_inner_fn", "selective_scan_fn"),
        **_exports(modules, "Block"),
        **_NORMS,
        **_STEPS,
    },
    "mamba_ssm.modules.mamba2": {
        **_exports(mamba_ssm, "Mamba2", "RMSNormGated"),
        **_exports(mamba_ssm, "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"),
        **_STEPS,
    },
    "mamba_ssm.modules.mamba2_simple": _exports(modules, "Mamba2Simple"),
    "mamba_ssm.modules.mamba3": {
        **_exports(mamba_ssm, "Mamba3", "RMSNormGated"),
        **_exports(
            mamba3, "apply_rotary_qk_inference_fwd", "mamba3_siso_combined", "mamba3_step_fn"
        ),
        "mamba3_mimo_combined": mamba3.mamba3_mimo,
    },
    "mamba_ssm.modules.block": _exports(nn, "Block") | _NORMS,
    "mamba_ssm.modules.mha": _exports(nn, "MHA"),
    "mamba_ssm.modules.mlp": _exports(nn, "GatedMLP"),
    "mamba_ssm.modules.ssd_minimal": _exports(ssd_minimal),
    "mamba_ssm.distributed.distributed_utils": _exports(distributed_utils),
    "mamba_ssm.distributed.tensor_parallel": _exports(tensor_parallel),
    "mamba_ssm.models.config_mamba": _exports(nn, "MambaConfig"),
    "mamba_ssm.models.mixer_seq_simple": {
        **_exports(nn, "Block", "GatedMLP", "MHA", "Mamba", "Mamba2", "Mamba3", "MambaConfig"),
        **_exports(nn, "MambaLMHeadModel", "MixerModel", "create_block"),
        **_exports(generation, "GenerationMixin"),
        **_exports(hf),
        **_NORMS,
        "_init_weights": init_weights,
    },
}

# Each is the start of the SHA-256 of a file in a release of mamba_ssm. Such a file holds no fork's
# work, and ssm_cuda's layer does all that it does. No mamba3.py is listed, since its versions
# differ in the function of A, and only the installed file knows which the user's weights need.
RELEASED_LAYERS = {
    "64845f215c3a2ad5": "mamba_simple.py of 1.0",
    "5cf02d9ffa584aaf": "mamba_simple.py of 1.1",
    "dc035a4dcfbc9f98": "mamba_simple.py of 1.2",
    "a17e4c51b582dc0d": "mamba_simple.py of 2.0 to 2.3.2",
    "eef58720d25b0147": "mamba2.py of 2.0",
    "d044ea0e2c21d652": "mamba2.py of 2.1",
    "766808c1849dbdd1": "mamba2.py of 2.2.0 and 2.2.1",
    "00047ab959febb75": "mamba2.py of 2.2.2",
    "605e4439ff0baec8": "mamba2.py of 2.2.3 to 2.3.2",
}

# A module of the same name on the path is used in their place, if it can be imported.
UTILITIES: dict[str, Names] = {
    "mamba_ssm.utils.generation": _exports(generation),
    "mamba_ssm.utils.hf": _exports(hf),
    "mamba_ssm.utils.torch": {
        "custom_fwd": functools.partial(torch.amp.custom_fwd, device_type="cuda"),
        "custom_bwd": functools.partial(torch.amp.custom_bwd, device_type="cuda"),
    },
}

# A package takes each of these names from the given module, unless its original has the name.
SHORTCUTS = {
    "mamba_ssm": {
        **dict.fromkeys(mamba_ssm.__all__, mamba_ssm.__name__),
        "Mamba": "mamba_ssm.modules.mamba_simple",
        "Mamba2": "mamba_ssm.modules.mamba2",
        "Mamba3": "mamba_ssm.modules.mamba3",
        "MambaLMHeadModel": "mamba_ssm.models.mixer_seq_simple",
    },
    "causal_conv1d": dict.fromkeys(causal_conv1d.__all__, causal_conv1d.__name__),
}

PACKAGES: dict[str, Names] = {
    **{name: {"__version__": version} for name, version in VERSIONS.items()},
    **{
        f"mamba_ssm.{name}": {}
        for name in ("distributed", "models", "modules", "ops", "ops.triton", "utils")
    },
    **{f"mamba_ssm.ops.{language}": {} for language in ("cute", "tilelang")},
    **{f"mamba_ssm.ops.{language}.mamba3": {} for language in ("cute", "tilelang", "triton")},
}

# ssm_cuda has only a small part of these, so they stand in only where they are missing.
OTHER_PACKAGES = {"lrnnx", "lrnnx.ops", "lrnnx.ops.triton"}

MODULES = _KERNELS | LAYERS | UTILITIES | PACKAGES
ALL = MODULES.keys() | OTHER_PACKAGES
