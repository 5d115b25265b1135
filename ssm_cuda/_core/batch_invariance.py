"""The switch that keeps a GPU's plans from depending on the batch."""

import torch

from . import library

_enabled = False


def set_batch_invariant(enabled: bool) -> None:
    """Makes a sequence's results on a GPU independent of the rest of its batch, in every bit.

    A sequence then has the same outputs and final state alone, in a batch, and packed at any
    offset. That holds for the forward passes of `selective_scan`, `chunk_scan`, `mamba3_scan`,
    `causal_conv1d` and `rms_norm`, for their updates, and for `state_update` and `mamba2_step`.
    It always holds on the CPU, and for `deferred_update`, whose bits differ from a plain step's.

    The scans no longer split time to fill the GPU, so a few long sequences take longer. In a long
    `selective_scan`, a state that barely decays also gathers more rounding error. `mamba2_step`
    no longer fuses a small batch into one launch, and `generate` no longer defers its writes.

    The setting holds for all threads. A CUDA graph keeps the one that it was captured with.
    """
    global _enabled
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be a bool, got {type(enabled).__name__}")
    if library.CUDA_LOADED:
        torch.ops.ssm_cuda._set_batch_invariant(enabled)
    _enabled = enabled


def get_batch_invariant() -> bool:
    """Returns what `set_batch_invariant` has set. The default is False."""
    return _enabled
