"""Defines the parts of Vim and VMamba that the training suite times."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ssm_cuda.nn
from ssm_cuda.compat._compiled import selective_scan_cuda_oflex

DIRECTIONS = 4  # VMamba scans the rows and the columns, each both ways.


class VimStack(nn.Module):
    """Vim's blocks and its last norm, without the patches' embedding and the head."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()

        def block() -> nn.Module:
            return ssm_cuda.nn.Block(
                width,
                lambda dim: ssm_cuda.nn.BiMamba(dim, if_divide_out=True),
                nn.Identity,
                ssm_cuda.nn.ResidualRMSNorm,
                fused_add_norm=True,
                residual_in_fp32=True,
            )

        self.blocks = nn.ModuleList(block() for _ in range(layers))
        self.norm = ssm_cuda.nn.ResidualRMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = None
        for block in self.blocks:
            x, residual = block(x, residual)
        return self.norm(x, residual)


class _CompiledScan(torch.autograd.Function):
    """VMamba calls the two passes of its compiled module itself, and takes y in float32."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y, states = selective_scan_cuda_oflex.fwd(*inputs, True, 1, True)  # type: ignore[call-arg]
        ctx.save_for_backward(*inputs, states)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        return tuple(selective_scan_cuda_oflex.bwd(*inputs, grad_y, states, True, 1))  # type: ignore[call-arg]


class VMambaBlock(nn.Module):
    """A block with the sizes of VMamba-T, on `(batch, height, width, dim)`. Its N is 1."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.rank, channels = math.ceil(dim / 16), DIRECTIONS * dim
        self.in_proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.conv = nn.Conv2d(dim, dim, 3, padding=1, groups=dim, bias=False)
        grouped: dict[str, Any] = {"kernel_size": 1, "groups": DIRECTIONS, "bias": False}
        self.x_proj = nn.Conv1d(channels, DIRECTIONS * (self.rank + 2), **grouped)
        self.dt_proj = nn.Conv1d(DIRECTIONS * self.rank, channels, **grouped)
        self.dt_bias = nn.Parameter(0.5 * torch.randn(channels) - 4)
        self.A_log = nn.Parameter(torch.zeros(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        self.out_proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim)
        )

    def forward(self, x: Tensor) -> Tensor:
        image = F.silu(self.conv(self.in_proj(x).permute(0, 3, 1, 2).contiguous()))
        x = x + self.out_proj(self._scan(image).permute(0, 2, 3, 1).to(image.dtype))
        return x + self.mlp(x)

    def _scan(self, image: Tensor) -> Tensor:
        """The sum of the four scans of `(batch, dim, height, width)`."""
        ahead = torch.cat([image.flatten(2), image.mT.flatten(2)], 1)
        x = torch.cat([ahead, ahead.flip(2)], 1)
        selected = self.x_proj(x).unflatten(1, (DIRECTIONS, -1))
        low, B, C = (each.contiguous() for each in selected.split([self.rank, 1, 1], 2))
        dt = self.dt_proj(low.flatten(1, 2))
        y = _CompiledScan.apply(x, dt, -self.A_log.exp(), B, C, self.D, self.dt_bias)
        ahead, back = y.chunk(2, 1)
        by_rows, by_columns = (ahead + back.flip(2)).chunk(2, 1)
        return by_rows.reshape(image.shape) + by_columns.reshape(image.mT.shape).mT
