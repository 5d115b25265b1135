"""The scan of Mamba-2 and its fused layer. `chunk_size` does not affect their results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.checks import Checker
from ..._ops import mixer
from ..._ops.chunk_scan import chunk_scan
from ..._ops.rms_norm import rms_norm
from ..._ops.selective_scan import selective_scan
from ...nn._mamba2 import clamp_of, mix_in_parts
from .._common import activation_of, function_class, on_reference
from ..causal_conv1d import causal_conv1d_fn

__all__ = [
    "MambaChunkScanCombinedFn",
    "MambaSplitConv1dScanCombinedFn",
    "ensure_stride",
    "mamba_chunk_scan",
    "mamba_chunk_scan_combined",
    "mamba_conv1d_scan_ref",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_ref",
    "ssd_chunk_scan_combined_ref",
    "ssd_selective_scan",
]

_NO_LIMIT = (0.0, math.inf)


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = _NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`ssm_cuda.chunk_scan`: a contiguous `y`, then the final states and each sequence's, if asked.

    `cu_seqlens` separates the sequences, unless there is a `seq_idx` and no `return_varlen_states`.
    Unless `state_dtype` is given, the final states are float32 and each sequence's have C's type.
    """
    offsets = cu_seqlens if return_varlen_states or seq_idx is None else None
    if return_varlen_states and offsets is None:
        raise ValueError("mamba_chunk_scan_combined: return_varlen_states needs cu_seqlens")
    if offsets is not None and seq_idx is not None:
        check = Checker("mamba_chunk_scan_combined")
        offsets = check.agreeing_offsets(x, seq_idx, offsets)
    dt_softplus, dt_limit = bool(dt_softplus), tuple(dt_limit)
    if offsets is not None and initial_states is not None and len(initial_states) == 1:
        is_first = (offsets[:-1] == 0) & (offsets[1:] > 0)
        initial_states = torch.where(is_first[:, None, None, None], initial_states, 0)
    y, states = chunk_scan(
        x if x.stride(-1) == 1 else x.contiguous(), dt, A, B, C, D, z, dt_bias, dt_softplus,
        dt_limit=clamp_of(dt_limit) if dt_softplus else dt_limit, initial_state=initial_states,
        seq_idx=seq_idx if offsets is None else None, cu_seqlens=offsets, return_final_state=True,
    )  # fmt: skip
    results = [y.contiguous()]
    if return_final_states:
        # The last sequence that has a step.
        last = states if offsets is None else states[(offsets[1:] < offsets[-1]).sum(0, True)]
        results.append(last.to(state_dtype or last.dtype))
    if return_varlen_states:
        results.append(states.to(state_dtype or C.dtype))
    return results[0] if len(results) == 1 else tuple(results)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: Sequence[float] = _NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """A Mamba-2 layer after `in_proj`. The norm and the output projection are optional.

    `zxbcdt` holds the two inputs of a gated MLP, if there is one, and then z, x, B, C and dt.
    `headdim` is needed if `D` is `(H,)`. Where `seq_idx` is negative, the scan's output is zero.
    """
    name, heads = "mamba_split_conv1d_scan_combined", len(D)
    headdim = D.shape[1] if D.dim() == 2 else headdim
    if headdim is None:
        raise ValueError(f"{name}: headdim is needed unless D has shape (H, P)")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError(f"{name}: outproj_bias needs outproj_weight")
    headdim, ngroups, norm_before_gate = int(headdim), int(ngroups), bool(norm_before_gate)
    dim, activation, dt_limit = heads * headdim, activation_of(activation), tuple(dt_limit)
    sizes = [dim, len(conv1d_weight), heads]
    mlp_size = zxbcdt.shape[-1] - sum(sizes)
    if zxbcdt.dim() != 3 or mlp_size < 0 or mlp_size % 2 != 0:
        raise ValueError(
            f"{name}: zxbcdt must have shape (batch, length, {sum(sizes)} plus an even number), "
            f"got {tuple(zxbcdt.shape)}"
        )
    has_states = initial_states is not None or return_final_states
    if activation == "silu" and not (mlp_size or has_states):
        eps = 0.0 if rmsnorm_weight is None else float(rmsnorm_eps)
        parameters = (
            conv1d_weight, conv1d_bias, A, None, D, dt_bias,
            clamp_of(dt_limit), ngroups, rmsnorm_weight, eps, norm_before_gate,
        )  # fmt: skip
        out = mixer.MAMBA2.train(zxbcdt, parameters, outproj_weight, outproj_bias, seq_idx, None)
        if out is not None and seq_idx is not None:
            of_zero = 0 if outproj_bias is None else outproj_bias.to(out.dtype)
            return torch.where(seq_idx[..., None] < 0, of_zero, out)
        if out is not None:
            return out

    final_states = []

    def convolve(xBC: Tensor) -> Tensor:
        return causal_conv1d_fn(
            xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation
        ).mT

    def scan(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor | None) -> Tensor:
        y, states = mamba_chunk_scan_combined(
            x, dt, A, B, C, chunk_size, D, z, dt_bias, initial_states, seq_idx, None, True,
            dt_limit, return_final_states=True, state_dtype=state_dtype,
        )  # fmt: skip
        final_states.append(states)
        return y

    def norm(y: Tensor, z: Tensor) -> Tensor:
        return rms_norm(
            y, rmsnorm_weight, None, rmsnorm_eps, z=z, norm_before_gate=norm_before_gate,
            group_size=dim // ngroups,
        )  # fmt: skip

    used_norm = None if rmsnorm_weight is None else norm
    y = mix_in_parts(zxbcdt, [mlp_size, *sizes], ngroups, convolve, scan, used_norm)
    y = y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)
    return (y, final_states[0]) if return_final_states else y


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """`ssm_cuda.chunk_scan`. Unlike `mamba_chunk_scan_combined`, it lets `dt` be negative."""
    return chunk_scan(x, dt, A, B, C, D, z, dt_bias, bool(dt_softplus)).contiguous()


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = _NO_LIMIT,
) -> Tensor:
    """Mamba-2's scan on the kernel of Mamba-1.

    So `dt` and its bias may also have an axis of P after the heads, and `A` may be `(H * P, N)`.
    """
    heads, head_dim = x.shape[2:]

    def channels(values: Tensor, axis: int) -> Tensor:
        """Merges the heads at `axis` with the axis of P, or else repeats each head."""
        if values.dim() == axis + 1:
            return values.repeat_interleave(head_dim, axis)
        return values.flatten(axis)

    y = selective_scan(
        channels(x, 2).mT,
        channels(dt, 2).mT,
        channels(A, 0)[:, None].expand(-1, B.shape[3]) if A.dim() == 1 else A,
        B.movedim(1, 3),
        C.movedim(1, 3),
        None if D is None else channels(D, 0),
        None if z is None else channels(z, 2).mT,
        None if dt_bias is None else channels(dt_bias, 0),
        bool(dt_softplus),
        dt_limit=None if tuple(dt_limit) == _NO_LIMIT else tuple(dt_limit),
    )
    return y.mT.unflatten(2, (heads, head_dim))


@on_reference
def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = _NO_LIMIT,
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    """The convolution and `ssd_selective_scan`. `z` and the result are `(batch, length, dim)`."""
    heads = dt.shape[2]
    if z is not None:
        headdim = z.shape[2] // heads
    elif D is not None and D.dim() == 2:
        headdim = D.shape[1]
    if headdim is None:
        raise ValueError("mamba_conv1d_scan_ref: headdim is needed unless z or D shows it")
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, activation=activation).mT
    x, BC = xBC.tensor_split([heads * headdim], 2)
    B, C = BC.unflatten(2, (2, ngroups, -1)).unbind(2)
    x = x.unflatten(2, (heads, headdim))
    z = None if z is None else z.reshape(x.shape)
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit).flatten(2)


def ensure_stride(inp: Tensor) -> Tensor:
    """Returns its argument, since the kernels take any strides."""
    return inp


@on_reference
def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: Sequence[float] = _NO_LIMIT,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    return mamba_split_conv1d_scan_combined(
        zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, None, None, dt_limit, False,
        activation, rmsnorm_weight, rmsnorm_eps, outproj_weight, outproj_bias, headdim, ngroups,
        norm_before_gate,
    )  # fmt: skip


ssd_chunk_scan_combined_ref = on_reference(mamba_chunk_scan)
MambaChunkScanCombinedFn = function_class("MambaChunkScanCombinedFn", mamba_chunk_scan_combined)
MambaSplitConv1dScanCombinedFn = function_class(
    "MambaSplitConv1dScanCombinedFn", mamba_split_conv1d_scan_combined
)
