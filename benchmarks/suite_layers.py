"""The cases of the convolution and the norm, and their peers' ways of running them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import peers
import timing
import torch
from harness import BOTH, FORWARD, OURS, Case, Trial, outputs_and_gradients
from torch import Tensor

import ssm_cuda
from ssm_cuda import _testing
from ssm_cuda._testing import Arguments, Results

Layer = Callable[..., Tensor]


@dataclass
class Problem:
    operator: str
    make: Callable[..., Arguments]  # From a seed.
    peers: Callable[[], Iterator[tuple[str, Layer]]]


def _differentiated(layer: Layer, args: Arguments, incoming: Tensor) -> Callable[[], Results]:
    leaves = {k: v.detach().requires_grad_() for k, v in args.items() if torch.is_tensor(v)}
    return lambda: outputs_and_gradients(layer(**args | leaves), leaves, incoming)


def _trials(problem: Problem) -> Iterator[Trial]:
    args, incoming = problem.make(seed=0), problem.make(seed=1)["x"]
    reference = getattr(ssm_cuda.reference, problem.operator)
    exact = _differentiated(reference, _testing.in_float64(args), incoming.double())()

    def errors(results: Results) -> dict[str, tuple[float, float]]:
        return {
            k: (_testing.relative_error(v, exact[k]), _testing.bound(k, v))
            for k, v in results.items()
        }

    def trials_of(name: str, layer: Layer) -> Iterator[Trial]:
        forward, both = functools.partial(layer, **args), _differentiated(layer, args, incoming)
        yield Trial(name, FORWARD, forward, lambda: errors({"y": forward()}))
        yield Trial(name, BOTH, both, lambda: errors(both()))

    for name, layer in [(OURS, getattr(ssm_cuda, problem.operator)), *problem.peers()]:
        yield from trials_of(name, layer)


def _case(
    name: str,
    device: str,
    words: str,
    problem: Problem,
    passes: tuple[int, int],
    tensor_bytes: int,
    **goals: Any,
) -> Case:
    """`passes` counts the large tensors that each direction reads or writes."""

    def floor_us(direction: str) -> float:
        return timing.floor_time(device, passes[direction == BOTH] * tensor_bytes)

    return Case(
        name,
        device,
        words,
        floor_us,
        functools.partial(_trials, problem),
        **goals,
    )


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

    def others() -> Iterator[tuple[str, Layer]]:
        if device == "cpu":
            yield "torch", _torch_conv
        elif module := peers.causal_conv1d():
            yield "causal_conv1d", module.causal_conv1d_fn

    words = f"{shape}, width 4, silu, {'channel-last' if channel_last else 'time-contiguous'}"
    size = shape[0] * shape[1] * shape[2] * _dtype(device).itemsize
    return _case(name, device, words, Problem("causal_conv1d", make, others), (2, 5), size, **goals)


def _torch_norm(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x * torch.nn.functional.silu(z), weight.shape, weight, 1e-6)


def _norm_case(name: str, shape: tuple[int, int], device: str = "cuda", **goals: Any) -> Case:
    def make(seed: int) -> Arguments:
        args = _testing.rms_norm_arguments(*shape, dtype=_dtype(device), device=device, seed=seed)
        return {k: args[k] for k in ("x", "z", "weight")}

    def others() -> Iterator[tuple[str, Layer]]:
        if device == "cpu":
            yield "torch", _torch_norm
        elif module := peers.mamba_ssm("ops.triton.layernorm_gated"):
            yield (
                "mamba_ssm",
                functools.partial(module.rmsnorm_fn, bias=None, norm_before_gate=False),
            )

    size = shape[0] * shape[1] * _dtype(device).itemsize
    return _case(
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
