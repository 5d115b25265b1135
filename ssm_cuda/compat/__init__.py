"""Other libraries' interfaces on ssm_cuda's operators."""

from . import causal_conv1d, gamma_space_model, lrnnx, mamba_ssm
from ._install import install
from ._transformers import Patch, patch_transformers

__all__ = [
    "Patch",
    "causal_conv1d",
    "gamma_space_model",
    "install",
    "lrnnx",
    "mamba_ssm",
    "patch_transformers",
]
