"""The operators in plain PyTorch, a step at a time, on any device and in float64 too.

Each has the parameters of the function of the same name in `ssm_cuda`, and does not check them.
"""

from ._causal_conv1d import causal_conv1d, causal_conv1d_update
from ._chunk_scan import chunk_scan
from ._chunk_stages import chunk_readout, chunk_states
from ._deferred_update import deferred_update, fold_ring
from ._gamma import gamma_scan, gamma_update
from ._linear_scan import linear_scan
from ._mamba2_step import mamba2_step
from ._mamba3 import mamba3_scan, mamba3_update
from ._rms_norm import rms_norm
from ._s5 import s5_scan, s5_update
from ._scan_updates import chunk_scan_update, selective_scan_update
from ._selective_scan import selective_scan
from ._state_update import state_update

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_readout",
    "chunk_scan",
    "chunk_scan_update",
    "chunk_states",
    "deferred_update",
    "fold_ring",
    "gamma_scan",
    "gamma_update",
    "linear_scan",
    "mamba2_step",
    "mamba3_scan",
    "mamba3_update",
    "rms_norm",
    "s5_scan",
    "s5_update",
    "selective_scan",
    "selective_scan_update",
    "state_update",
]
