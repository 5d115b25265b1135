"""The norm and the SwiGLU MLP as layers, with the parameters of transformers' Llama."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn._mixer import is_plain
from ._rows import rms_norm, silu_and_mul, swiglu


class RMSNorm(nn.Module):
    """The RMS norm of the last axis, with a weight."""

    def __init__(self, hidden_size: int, eps: float = 1e-6, **hints: Any) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.ones(hidden_size)), eps

    def forward(self, hidden_states: Tensor, **hints: Any) -> Tensor:
        return rms_norm(hidden_states, None, self.weight, self.variance_epsilon)


class SwiGLUMLP(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`.

    `config` has `hidden_size` and `intermediate_size`, and may have `mlp_bias` and `hidden_act`.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        if (activation := getattr(config, "hidden_act", "silu")) not in ("silu", "swish"):
            raise ValueError(
                f'{type(self).__name__}: hidden_act must be "silu", got {activation!r}'
            )
        self.config, bias = config, getattr(config, "mlp_bias", False)
        self.hidden_size, self.intermediate_size = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.up_proj = nn.Linear(self.hidden_size, self.intermediate_size, bias)
        self.down_proj = nn.Linear(self.intermediate_size, self.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return y


def _are_adjacent(first: Tensor, second: Tensor) -> bool:
    return (
        type(first) is type(second) is nn.Parameter
        and not first.is_meta
        and (first.shape, first.dtype) == (second.shape, second.dtype)
        and first.is_contiguous()
        and second.is_contiguous()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and second.storage_offset() == first.storage_offset() + first.numel()
    )


class _Joined(torch.autograd.Function):
    """The concatenation of two adjacent matrices, without a copy."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(first, second)
        return first.as_strided((2 * len(first), first.shape[1]), (first.shape[1], 1)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        # Reading them raises if either has been changed since.
        return tuple(grad.split([len(weight) for weight in ctx.saved_tensors]))


class FusedSwiGLUMLP(SwiGLUMLP):
    """The same layer, with one product for the gate and the up projection.

    It keeps their weights next to each other in memory. If they are not, as after `copy.deepcopy`
    or a load with `assign=True`, each call copies them until `join_weights` or `to` is called.
    """

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.join_weights()

    def join_weights(self) -> None:
        """Moves the two weights next to each other. They stay the same parameters."""
        if not (type(self.gate_proj) is type(self.up_proj) is nn.Linear):
            return
        gate, up = self.gate_proj.weight, self.up_proj.weight
        alike = (gate.dtype, gate.device, gate.shape) == (up.dtype, up.device, up.shape)
        if type(gate) is type(up) is nn.Parameter and alike and not _are_adjacent(gate, up):
            with torch.inference_mode(gate.is_inference()):
                joined = torch.stack([gate.data, up.data])
                if gate.is_cpu and gate.is_shared():
                    joined.share_memory_()
                gate.data, up.data = joined

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FusedSwiGLUMLP":
        super()._apply(fn, recurse)
        self.join_weights()
        return self

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        plain = is_plain(gate, nn.Linear) and is_plain(up, nn.Linear)
        if not plain or (gate.bias is None) != (up.bias is None):
            return super().forward(x)
        is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        if not is_traced and _are_adjacent(gate.weight, up.weight):
            weight = _Joined.apply(gate.weight, up.weight)
        else:
            weight = torch.cat([gate.weight, up.weight])
        bias = None if gate.bias is None else torch.cat([gate.bias, up.bias])
        y: Tensor = self.down_proj(silu_and_mul(F.linear(x, weight, bias)))
        return y


def get_rms_norm_module() -> type[RMSNorm]:
    """The class `(hidden_size, eps)` of the norm."""
    return RMSNorm


def get_swiglu_module() -> type[SwiGLUMLP]:
    """The class of the MLP, which is built from a transformers config."""
    return SwiGLUMLP


def get_fused_swiglu_module() -> type[FusedSwiGLUMLP]:
    """The same, with one product for the gate and the up projection."""
    return FusedSwiGLUMLP
