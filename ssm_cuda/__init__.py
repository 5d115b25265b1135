"""Handwritten CUDA and OpenMP kernels for state-space models."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import compat, distributed, nn, reference
from ._core import backends as _backends
from ._core import compile_cache as _compile_cache
from ._core import lazy as _lazy
from ._core.backends import get_backend, register_backend, set_backend, use_backend
from ._core.batch_invariance import get_batch_invariant, set_batch_invariant
from ._ops import hybrid as _hybrid_operators  # noqa: F401  # Importing it registers them.
from ._ops.causal_conv1d import causal_conv1d, causal_conv1d_update
from ._ops.chunk_scan import chunk_scan
from ._ops.chunk_stages import chunk_readout, chunk_states
from ._ops.deferred_update import deferred_update, fold_ring
from ._ops.gamma import gamma_matrix, gamma_scan, gamma_update
from ._ops.linear_scan import linear_scan
from ._ops.mamba2_step import mamba2_step
from ._ops.mamba3 import mamba3_scan, mamba3_update
from ._ops.rms_norm import rms_norm
from ._ops.s5 import s5_scan, s5_update
from ._ops.scan_updates import chunk_scan_update, selective_scan_update
from ._ops.selective_scan import selective_scan
from ._ops.state_update import state_update
from ._version import __version__
from .reference import _onnx

if TYPE_CHECKING:
    from . import hybrid

_backends.add_references(reference)
_backends.add_onnx_forms(_onnx)
_lazy.register()
_compile_cache.register()


def __getattr__(name: str) -> ModuleType:
    """`hybrid` is imported when it is first used, since nothing else depends on it."""
    if name == "hybrid":
        return importlib.import_module(f"{__name__}.hybrid")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "__version__",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_readout",
    "chunk_scan",
    "chunk_scan_update",
    "chunk_states",
    "compat",
    "deferred_update",
    "distributed",
    "fold_ring",
    "gamma_matrix",
    "gamma_scan",
    "gamma_update",
    "get_backend",
    "get_batch_invariant",
    "hybrid",
    "linear_scan",
    "mamba2_step",
    "mamba3_scan",
    "mamba3_update",
    "nn",
    "reference",
    "register_backend",
    "rms_norm",
    "s5_scan",
    "s5_update",
    "selective_scan",
    "selective_scan_update",
    "set_backend",
    "set_batch_invariant",
    "state_update",
    "use_backend",
]
