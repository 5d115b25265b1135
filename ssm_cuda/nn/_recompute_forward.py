"""The arguments and forward passes of the recomputing operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._rms_norm import rms_norm
from ._history import Fresh


class Arguments1(NamedTuple):
    """The arguments for Mamba-1. `projected` holds x and z."""

    projected: Tensor
    out_weight: Tensor
    out_bias: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    x_weight: Tensor
    dt_weight: Tensor
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None

    def selections(self, selected: Tensor) -> Sequence[Tensor]:
        """The input of dt's projection, B and C."""
        states = self.A.shape[1]
        return selected.split_with_sizes([self.dt_weight.shape[1], states, states], -1)

    def scan_inputs(self, x: Tensor, selected: Tensor) -> tuple[Any, ...]:
        low, B, C = self.selections(selected)
        dt, z = product(low, self.dt_weight.T, x), self.projected.chunk(2, -1)[1]
        return x, dt, self.A, B, C, self.D, z, self.dt_bias, True


class Arguments2(NamedTuple):
    """The arguments for Mamba-2. `projected` holds z, x, B, C and dt."""

    projected: Tensor
    out_weight: Tensor
    out_bias: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor | None
    A: Tensor
    D: Tensor | None
    dt_bias: Tensor | None
    norm_weight: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    dt_limit: Sequence[float] | None
    groups: int
    eps: float
    norm_before_gate: bool

    def parts(self, projected: Tensor) -> Sequence[Tensor]:
        """z, the convolution's input and dt."""
        sizes = [self.out_weight.shape[1], self.conv_weight.shape[0], self.A.shape[0]]
        return projected.split_with_sizes(sizes, -1)

    def scan_inputs(self, xBC: Tensor, z: Tensor, dt: Tensor) -> tuple[Any, ...]:
        x, B, C = split_heads(xBC, z.shape[2], dt.shape[2], self.groups)
        gate = z.unflatten(2, x.shape[2:]) if self.norm_weight is None else None
        return x, dt, self.A, B, C, self.D, gate, self.dt_bias, True

    def normed(self, y: Tensor, z: Tensor) -> Tensor:
        if self.norm_weight is None:
            return y
        return rms_norm(
            y, self.norm_weight, None, self.eps, z=z,
            norm_before_gate=self.norm_before_gate, group_size=y.shape[2] // self.groups,
        )  # fmt: skip


def split_heads(xBC: Tensor, dim: int, heads: int, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """The chunk scan's x, B and C, as views."""
    states = (xBC.shape[2] - dim) // (2 * groups)
    x, B, C = xBC.split_with_sizes([dim, groups * states, groups * states], -1)
    B, C = B.unflatten(2, (groups, states)), C.unflatten(2, (groups, states))
    return x.unflatten(2, (heads, dim // heads)), B, C


def product(x: Tensor, matrix: Tensor, like: Tensor) -> Tensor:
    """x @ matrix, with the contiguous axis of `like`."""
    rows = x.flatten(0, 1)
    result = rows @ matrix if like.stride(2) == 1 else (matrix.T @ rows.T).T
    return result.unflatten(0, x.shape[:2])


def _history(a: Arguments1 | Arguments2) -> Fresh:
    return Fresh({"seq_idx": a.seq_idx, "cu_seqlens": a.cu_seqlens})


def forward1(a: Arguments1) -> tuple[Tensor, Tensor]:
    """The output projection's input, and what is saved beside the arguments."""
    x = _history(a).convolve(a.projected.chunk(2, -1)[0], a.conv_weight, a.conv_bias)
    selected = F.linear(x.flatten(0, 1), a.x_weight).unflatten(0, x.shape[:2])
    return _history(a).scan(*a.scan_inputs(x, selected)), selected


def forward2(a: Arguments2) -> tuple[Tensor, Tensor]:
    z, raw, dt = a.parts(a.projected)
    inputs = a.scan_inputs(_history(a).convolve(raw, a.conv_weight, a.conv_bias), z, dt)
    y = _history(a).scan(*inputs, dt_limit=a.dt_limit).flatten(2)
    return a.normed(y, z), y
