"""The cases of the convolution and the norm, and their peers' ways of running them."""

import functools
from collections.abc import Iterator
from typing import Any

import peers
import torch
from differentiable import Peer, Problem, case
from harness import BOTH, FORWARD, Case
from torch import Tensor

from ssm_cuda import _testing
from ssm_cuda._testing import Arguments


def _dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _torch_conv(x: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    y = torch.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return torch.nn.functional.silu(y[..., : x.shape[2]])


def _conv_case(
    name: str, shape: tuple[int, int, int], channel_last: bool, device: str = "cuda", **goals: Any
) -> Case:
    def make(seed: int) -> Arguments:
        args = _testing.causal_conv1d_arguments(
            *shape, channel_last=channel_last, dtype=_dtype(device), device=device, seed=seed
        )
        return {k: v for k, v in args.items() if k != "initial_state"}

    def others() -> Iterator[Peer]:
        if device == "cpu":
            yield Peer("torch", _torch_conv)
        elif module := peers.causal_conv1d():
            yield Peer("causal_conv1d", module.causal_conv1d_fn)

    words = f"{shape}, width 4, silu, {'channel-last' if channel_last else 'time-contiguous'}"
    size = shape[0] * shape[1] * shape[2] * _dtype(device).itemsize
    return case(name, device, words, Problem("causal_conv1d", make, others), (2, 5), size, **goals)


def _torch_norm(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x * torch.nn.functional.silu(z), weight.shape, weight, 1e-6)


def _norm_case(name: str, shape: tuple[int, int], device: str = "cuda", **goals: Any) -> Case:
    def make(seed: int) -> Arguments:
        args = _testing.rms_norm_arguments(*shape, dtype=_dtype(device), device=device, seed=seed)
        return {k: args[k] for k in ("x", "z", "weight")}

    def others() -> Iterator[Peer]:
        if device == "cpu":
            yield Peer("torch", _torch_norm)
        elif module := peers.mamba_ssm("ops.triton.layernorm_gated"):
            yield Peer(
                "mamba_ssm",
                functools.partial(module.rmsnorm_fn, bias=None, norm_before_gate=False),
            )

    size = shape[0] * shape[1] * _dtype(device).itemsize
    return case(
        name, device, f"{shape}, gated", Problem("rms_norm", make, others), (3, 8), size, **goals
    )


SHARES = {FORWARD: 0.9, BOTH: 0.8}


def conv_cases() -> Iterator[Case]:
    yield _conv_case("conv-channel-last", (4, 5376, 4096), True, shares=SHARES)
    yield _conv_case("conv-time-contiguous", (4, 5376, 4096), False, targets={FORWARD: 1, BOTH: 1})
    yield _conv_case("conv-cpu-channel-last", (1, 1792, 2048), True, "cpu")
    yield _conv_case("conv-cpu-time-contiguous", (1, 1792, 2048), False, "cpu")


def norm_cases() -> Iterator[Case]:
    yield _norm_case("norm-gated", (16384, 5120), shares=SHARES)
    yield _norm_case("norm-cpu", (2048, 1536), "cpu")
