"""Layers made of ssm_cuda's operators."""

from ._attention import MHA
from ._bimamba import BiMamba
from ._block import Block
from ._cache import InferenceParams
from ._config import MambaConfig
from ._language_model import MambaLMHeadModel, MixerModel, create_block
from ._linear_models import S5, Gamma
from ._mamba import Mamba
from ._mamba2 import Mamba2
from ._mamba3 import Mamba3
from ._mlp import GatedMLP
from ._norm import RMSNorm
from ._residual_norm import ResidualRMSNorm

__all__ = [
    "MHA",
    "S5",
    "BiMamba",
    "Block",
    "Gamma",
    "GatedMLP",
    "InferenceParams",
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MambaConfig",
    "MambaLMHeadModel",
    "MixerModel",
    "RMSNorm",
    "ResidualRMSNorm",
    "create_block",
]
