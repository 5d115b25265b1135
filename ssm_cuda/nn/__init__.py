"""Layers made of ssm_cuda's operators."""

from ._cache import InferenceParams
from ._linear_models import S5, Gamma
from ._mamba import Mamba
from ._mamba2 import Mamba2
from ._norm import RMSNorm

__all__ = ["S5", "Gamma", "InferenceParams", "Mamba", "Mamba2", "RMSNorm"]
