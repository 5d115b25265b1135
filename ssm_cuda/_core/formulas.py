"""Rules of the kernels that the reference, the layers and the scans over ranks need in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def are_good_offsets(cu_seqlens: Tensor, length: int | Tensor) -> Tensor:
    """Whether they start at zero, never fall and stay within the length."""
    return (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= length)


def sequence_numbers(cu_seqlens: Tensor, length: int) -> Tensor:
    """For each step, how many offsets it has reached. The first sequence thus has the number 1."""
    steps = torch.arange(length, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens.contiguous(), steps, right=True)


def nan_unless(condition: Tensor, values: Tensor) -> Tensor:
    """It is a product, so that the gradient becomes NaN too."""
    return values * torch.where(condition, 1.0, torch.nan)


def transform_dt(
    dt: Tensor, bias: Tensor | None, softplus: bool, limit: Sequence[float] | None
) -> Tensor:
    if bias is not None:
        dt = dt + bias
    if softplus:
        dt = torch.nn.functional.softplus(dt, threshold=40)
    return dt if limit is None else dt.clamp(limit[0], limit[1])
