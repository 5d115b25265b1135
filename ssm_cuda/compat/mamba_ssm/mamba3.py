"""The functions of Mamba-3. Q is C, K is B and V is x, and the options for tiles have no effect."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import Checker
from ..._core.dtypes import compute_dtype
from ..._core.no_derivative import raising_backward
from ..._ops.mamba3 import mamba3_scan, mamba3_update
from ..._ops.rms_norm import rms_norm
from ...nn._mamba3 import sum_of_normed_ranks
from ...reference._mamba3 import turn

__all__ = [
    "apply_rotary_qk_inference_fwd",
    "mamba3_mimo",
    "mamba3_siso_combined",
    "mamba3_siso_step",
    "mamba3_step_fn",
]

_INITIAL_STATES = "initial_phase", "initial_state", "initial_B", "initial_x"
_LARGEST_LOGIT = 40.0  # Its sigmoid is 1, even in float64.


def _scan(
    check: Checker, Q: Tensor, K: Tensor, V: Tensor, ADT: Tensor, DT: Tensor, Trap: Tensor,
    Q_bias: Tensor, K_bias: Tensor, Angles: Tensor, D: Tensor | None, Z: Tensor | None,
    **options: Any,
) -> list[Tensor]:  # fmt: skip
    """y, and the final states if they are asked for."""
    check.required(V=V, ADT=ADT, DT=DT, Trap=Trap)
    check.rank("V", V, "(batch, length, H, P)", 4)
    for name, tensor in {"ADT": ADT, "DT": DT, "Trap": Trap}.items():
        check.shape(name, tensor, "(batch, H, length)", V.shape[0], V.shape[2], V.shape[1])
    results = mamba3_scan(
        V, DT.mT, ADT.mT, K, Q, Trap.mT, Angles, D, Z, A_form="log_decay", B_bias=K_bias,
        C_bias=Q_bias, **options,
    )  # fmt: skip
    return [results] if isinstance(results, Tensor) else list(results)


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`ssm_cuda.mamba3_scan` for SISO: a contiguous `y`, or `y` and the four final states.

    The original rounds its inputs, `y` and the phase to bfloat16. Here `y` and the last state have
    the type of `V`, and the other states are float32.
    """
    check = Checker("mamba3_siso_combined")
    if Input_States is not None and len(Input_States) != len(_INITIAL_STATES):
        raise check.invalid(f"Input_States must have four states, got {len(Input_States)}")
    y, *states = _scan(
        check, Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z,
        **dict(zip(_INITIAL_STATES, Input_States or (), strict=False)), cu_seqlens=cu_seqlens,
        return_final_state=bool(return_final_states),
    )  # fmt: skip
    return (y.contiguous(), *states[:3], states[3].to(V.dtype)) if states else y.contiguous()


def mamba3_siso_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`mamba3_siso_combined` for one token, without an axis of time: `y` and four new states."""
    Checker("mamba3_siso_step").required(Q=Q, K=K, V=V, ADT=ADT, DT=DT, Trap=Trap, Angles=Angles)
    y, *states = mamba3_siso_combined(
        Q[:, None], K[:, None], V[:, None], ADT[..., None], DT[..., None], Trap[..., None],
        Q_bias, K_bias, Angles[:, None], D, Z if Z is None else Z[:, None], Input_States,
        return_final_states=True,
    )  # fmt: skip
    return y.squeeze(1), states


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    fuse_pregate_headwise_rms_norm: bool = False,
    outproj_norm_weight: Tensor | None = None,
    outproj_norm_eps: float = 1e-5,
) -> Any:
    """`ssm_cuda.mamba3_scan` for MIMO: a contiguous `y` of `dtype`, or `y` and the final states.

    Unlike the original's, the states have gradients, and each packed sequence has all four.
    """
    check = Checker("mamba3_mimo")
    check.required(Q=Q, Angles=Angles)
    if rotary_dim_divisor not in (2, 4) or Angles.shape[-1] != Q.shape[-1] // rotary_dim_divisor:
        raise check.invalid(
            "rotary_dim_divisor must be 2 or 4, and Angles must have N / rotary_dim_divisor values "
            f"for a head, got {rotary_dim_divisor} and {Angles.shape[-1]} with N = {Q.shape[-1]}"
        )
    inputs = check, Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D
    options: dict[str, Any] = {
        "x_weight": MIMO_V,
        "cu_seqlens": cu_seqlens,
        "return_final_state": bool(return_state),
    }
    if not fuse_pregate_headwise_rms_norm:
        z_weight = None if Z is None else MIMO_Z
        y, *states = _scan(*inputs, Z, z_weight=z_weight, y_weight=MIMO_Out, **options)
    elif Z is None or MIMO_Z is None or MIMO_Out is None:
        raise check.invalid("fuse_pregate_headwise_rms_norm needs Z, MIMO_Z and MIMO_Out")
    else:
        terms, *states = _scan(*inputs, None, **options)
        check.shape("Z", Z, "(batch, length, H, P)", *V.shape)
        for name, tensor in {"MIMO_Z": MIMO_Z, "MIMO_Out": MIMO_Out}.items():
            check.shape(name, tensor, "(H, R, P)", *MIMO_V.shape)
        weight = None if outproj_norm_weight is None else outproj_norm_weight.flatten()

        def norm(y: Tensor, z: Tensor) -> Tensor:
            size, eps = V.shape[3], outproj_norm_eps
            return rms_norm(y, weight, None, eps, z=z, norm_before_gate=True, group_size=size)

        y = sum_of_normed_ranks(terms, Z.flatten(2), MIMO_Z, MIMO_Out, norm).view(V.shape)
    y = y.to(dtype).contiguous()
    return (y, *states[:2], states[2].to(dtype), states[3].to(V.dtype)) if states else y


def apply_rotary_qk_inference_fwd(
    q: Tensor,
    k: Tensor,
    angle_state: Tensor,
    angle_proj: Tensor,
    dt: Tensor,
    bias_q: Tensor | None = None,
    bias_k: Tensor | None = None,
    inplace: bool = False,
    conjugate: bool = False,
    rotate_pairwise: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """Advances the phase without wrapping it, and turns `q` and `k`: `(q, k, phase)`.

    It is plain PyTorch. `ssm_cuda.mamba3_update` does this and `mamba3_step_fn` in one kernel.
    """
    check = Checker("apply_rotary_qk_inference_fwd", "q")
    given = {"k": k, "angle_state": angle_state, "angle_proj": angle_proj, "dt": dt}
    check.required(q=q, **given)
    check.floating(q, **given, bias_q=bias_q, bias_k=bias_k)
    check.rank("q", q, "(batch, R, H, N)", 4)
    check.rank("angle_state", angle_state, "(batch, H, K)", 3)
    (batch, _, heads, states), pairs = q.shape, angle_state.shape[2]
    if states % 2 != 0 or 2 * pairs > states:
        raise check.invalid(f"N must be even and at least 2 K = {2 * pairs}, got {states}")
    check.shape("k", k, "(batch, R, H, N)", *q.shape)
    check.shape("dt", dt, "(batch, H)", batch, heads)
    for name in ("angle_state", "angle_proj"):
        check.shape(name, given[name], "(batch, H, K)", batch, heads, pairs)
    for name, bias in {"bias_q": bias_q, "bias_k": bias_k}.items():
        check.shape(name, bias, "(R, H, N)", *q.shape[1:])

    dtype = compute_dtype(q, k, angle_state, angle_proj, dt)
    phase = angle_state + math.pi * angle_proj.to(dtype).tanh() * dt[..., None]
    angle = (-phase if conjugate else phase)[:, None]

    def turned(values: Tensor, bias: Tensor | None) -> Tensor:
        values = values.to(dtype) if bias is None else values.to(dtype) + bias
        return turn(values, angle, "adjacent" if rotate_pairwise else "halves")

    new_q, new_k = turned(q, bias_q), turned(k, bias_k)
    if not inplace:
        return new_q.to(q.dtype), new_k.to(k.dtype), phase.to(angle_state.dtype)
    for name, tensor in {"q": q, "k": k, "angle_state": angle_state}.items():
        check.writable(name, tensor)
    return q.copy_(new_q), k.copy_(new_k), angle_state.copy_(phase)


def mamba3_step_fn(
    state: Tensor,
    Bstate: Tensor,
    Xstate: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    x: Tensor,
    dt: Tensor,
    trap: Tensor,
    xproj: Tensor,
    outproj: Tensor | None = None,
    state_out: Tensor | None = None,
    out: Tensor | None = None,
    z: Tensor | None = None,
    zproj: Tensor | None = None,
    tile_D: int = 64,
    num_warps: int = 2,
) -> None:
    """`ssm_cuda.mamba3_update` for a `B` and a `C` that are turned, and a `trap` after its sigmoid.

    It writes `out`, and `state_out` or else `state`. A backward pass that reaches `out` raises.
    """
    check = Checker("mamba3_step_fn")
    check.required(state=state, Bstate=Bstate, Xstate=Xstate, x=x, trap=trap, xproj=xproj, out=out)
    assert out is not None
    check.floating(x, trap=trap, state_out=state_out)
    check.rank("x", x, "(batch, H, P)", 3)
    if state_out is not None:
        check.shape("state_out", state_out, "(batch, H, P, N)", *state.shape)
        check.writable("state_out", state_out)

    def by_head(weight: Tensor | None) -> Tensor | None:
        return None if weight is None else weight.transpose(0, 1)

    with torch.no_grad():
        # The update has no pairs to turn, and overwrites only copies of the other states.
        no_phases = x.new_empty(*x.shape[:2], 0, dtype=torch.float32)
        after = state if state_out is None else state.clone()
        logit = trap.to(compute_dtype(trap)).logit().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        mamba3_update(
            no_phases, after, Bstate.clone(), Xstate.clone(),
            x, dt, A, B, C, logit, x.new_empty(x.shape[0], 0), D, z, x_weight=by_head(xproj),
            z_weight=None if z is None else by_head(zproj), y_weight=by_head(outproj), out=out,
        )  # fmt: skip
        if state_out is not None:
            state_out.copy_(after)
    if torch.is_grad_enabled():
        inputs = state, Bstate, Xstate, A, B, C, D, x, dt, trap, xproj, outproj, z, zproj
        advice = "Use ssm_cuda.mamba3_scan, which has one, or detach its result."
        out.copy_(raising_backward("mamba3_step_fn", advice, out.detach().clone(), inputs))
