import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.dtypes import compute_dtype
from .._core.formulas import transform_dt
from ._pool import SlotMapping
from ._recurrence import count_rows, flag_bad_offsets, laid_out_like, previous, recurrence


def log_decay(A: Tensor, dt: Tensor, form: str, floor: float) -> Tensor:
    if form == "log_decay":
        return A
    if form == "direct":
        return dt * A
    if form == "softplus":
        speed = F.softplus(A, threshold=40)
    else:
        speed = torch.where(A >= 0, 1 + A, 1 / (1 - A.clamp(max=0)))
    return -dt * speed.clamp(min=floor)


def turn(values: Tensor, phase: Tensor, pairing: str) -> Tensor:
    """Turns the first pairs of the last axis, one for each phase."""
    pairs, half = phase.shape[-1], values.shape[-1] // 2
    if pairing == "halves":
        a, b = values[..., :pairs], values[..., half : half + pairs]
    else:
        a, b = values[..., 0 : 2 * pairs : 2], values[..., 1 : 2 * pairs : 2]
    a, b = a * phase.cos() - b * phase.sin(), a * phase.sin() + b * phase.cos()
    if pairing == "halves":
        return torch.cat([a, values[..., pairs:half], b, values[..., half + pairs :]], -1)
    return torch.cat([torch.stack([a, b], -1).flatten(-2), values[..., 2 * pairs :]], -1)


def _by_rank(parameter: Tensor) -> Tensor:
    """A bias or a weight as (R, H, width)."""
    return parameter[None] if parameter.dim() == 2 else parameter.transpose(0, 1)


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    """Takes (..., H, P) to (..., R, H, P)."""
    return values.unsqueeze(-3) if weight is None else values.unsqueeze(-3) * _by_rank(weight)


def state_input(
    decay: Tensor, late: Tensor, earlier_v: Tensor, earlier_k: Tensor, now: Tensor, v: Tensor,
    k: Tensor,
) -> Tensor:  # fmt: skip
    """What a step adds to the decayed state. `late` and `now` are the weights of the two tokens."""

    def outer(values: Tensor, keys: Tensor) -> Tensor:
        return (values[..., None] * keys[..., None, :]).sum(-4)

    return decay * (late * outer(earlier_v, earlier_k)) + now * outer(v, k)


def read_out(h: Tensor, q: Tensor) -> Tensor:
    return (h.unsqueeze(-4) * q[..., None, :]).sum(-1)


class Loops:
    """The scan's loops over time. Each returns its values at every step, and the final states."""

    def __init__(self, seq_idx: Tensor | None, cu_seqlens: Tensor | None) -> None:
        self.packing = seq_idx, cu_seqlens

    def phases(self, advance: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(advance)
        return recurrence(ones, advance, first, *self.packing, False, 2 * math.pi)

    def previous(self, values: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        return previous(values, first, *self.packing)

    def outputs(self, q: Tensor, terms: Sequence[Tensor], first: Tensor) -> tuple[Tensor, Tensor]:
        """`terms` are the arguments of `state_input`."""
        h, final = recurrence(terms[0], state_input(*terms), first, *self.packing, False)
        return read_out(h, q), final


def mamba3_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trap: Tensor,
    rate: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    A_form: str = "direct",
    A_floor: float = 0.0,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    x_weight: Tensor | None = None,
    z_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    pairing: str | None = None,
    initial_phase: Tensor | None = None,
    initial_state: Tensor | None = None,
    initial_B: Tensor | None = None,
    initial_x: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """See `ssm_cuda.mamba3_scan`. It holds the state of every step in memory."""
    return scan_with(
        Loops, x, dt, A, B, C, trap, rate, D, z, dt_bias, dt_softplus,
        A_form=A_form, A_floor=A_floor, B_bias=B_bias, C_bias=C_bias,
        x_weight=x_weight, z_weight=z_weight, y_weight=y_weight, pairing=pairing,
        initial_phase=initial_phase, initial_state=initial_state, initial_B=initial_B,
        initial_x=initial_x, seq_idx=seq_idx, cu_seqlens=cu_seqlens,
        return_final_state=return_final_state,
    )  # fmt: skip


def scan_with(
    kind: type[Loops], x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, trap: Tensor,
    rate: Tensor, D: Tensor | None, z: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool, *,
    A_form: str, A_floor: float, B_bias: Tensor | None, C_bias: Tensor | None,
    x_weight: Tensor | None, z_weight: Tensor | None, y_weight: Tensor | None,
    pairing: str | None, initial_phase: Tensor | None, initial_state: Tensor | None,
    initial_B: Tensor | None, initial_x: Tensor | None, seq_idx: Tensor | None,
    cu_seqlens: Tensor | None, return_final_state: bool,
) -> Tensor | tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The scan with loops of this kind. An export to ONNX has its own."""
    loops = kind(seq_idx, cu_seqlens)
    given = initial_phase, initial_state, initial_B, initial_x
    parameters = D, dt_bias, B_bias, C_bias, x_weight, z_weight, y_weight
    dtype = compute_dtype(x, dt, A, B, C, trap, rate, z, *parameters, *given)
    is_mimo = x_weight is not None
    pairs = pairing or ("halves" if is_mimo else "adjacent")
    if not is_mimo:
        B, C = B[:, :, None], C[:, :, None]
        given = given[0], given[1], None if initial_B is None else initial_B[:, None], given[3]
    (H, P), (R, G, N), rows = x.shape[2:], B.shape[2:], count_rows(x, cu_seqlens)
    sizes = (H, rate.shape[-1]), (H, P, N), (R, H, N), (H, P)
    first_phase, first_h, first_k, first_x = (
        x.new_zeros(rows, *size, dtype=dtype) if state is None else state.to(dtype)
        for state, size in zip(given, sizes, strict=True)
    )

    step = transform_dt(dt.to(dtype), dt_bias, dt_softplus, None)
    speed = math.pi * torch.tanh((rate if rate.dim() == 4 else rate[:, :, None]).to(dtype))
    phase, final_phase = loops.phases(speed * step[..., None], first_phase)

    def turned(projection: Tensor, bias: Tensor | None) -> Tensor:
        values = projection.to(dtype).repeat_interleave(H // G, dim=3)
        return turn(values if bias is None else values + _by_rank(bias), phase[:, :, None], pairs)

    k, q, u = turned(B, B_bias), turned(C, C_bias), x.to(dtype)
    earlier_k, final_k = loops.previous(k, first_k)
    earlier_x, final_x = loops.previous(u, first_x)
    decay = log_decay(A.to(dtype), step, A_form, A_floor).exp()[..., None, None]
    late, now = ((step * torch.sigmoid(t.to(dtype)))[..., None, None] for t in (-trap, trap))
    v, earlier_v = _weighted(u, x_weight), _weighted(earlier_x, x_weight)
    out, final_h = loops.outputs(q, [decay, late, earlier_v, earlier_k, now, v, k], first_h)

    if D is not None:
        out = out + D[:, None] * v
    if z is not None:
        out = out * F.silu(_weighted(z.to(dtype), z_weight))
    if y_weight is not None:
        out = (out * _by_rank(y_weight)).sum(2)
    elif not is_mimo:
        out, final_k = out[:, :, 0], final_k[:, 0]
    out, final_phase, final_h, final_k, final_x = flag_bad_offsets(
        cu_seqlens, x.shape[1], out, final_phase, final_h, final_k, final_x
    )
    y = laid_out_like(x, out) if out.dim() == x.dim() else out.to(x.dtype).contiguous()
    return (y, final_phase, final_h, final_k, final_x) if return_final_state else y


def mamba3_update(
    phase_state: Tensor,
    state: Tensor,
    B_state: Tensor,
    x_state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    trap: Tensor,
    rate: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    A_form: str = "direct",
    A_floor: float = 0.0,
    B_bias: Tensor | None = None,
    C_bias: Tensor | None = None,
    x_weight: Tensor | None = None,
    z_weight: Tensor | None = None,
    y_weight: Tensor | None = None,
    pairing: str | None = None,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """See `ssm_cuda.mamba3_update`."""
    is_step = x.dim() == 3
    like, rows = x, count_rows(x, cu_seqlens)
    if is_step:
        x, dt, A, B, C, trap, rate = (each[:, None] for each in (x, dt, A, B, C, trap, rate))
        z = None if z is None else z[:, None]
    pools = phase_state, state, B_state, x_state
    mappings = [SlotMapping(pool, rows, state_indices, dst_indices, pad_index) for pool in pools]
    for mapping in mappings:
        mapping.pack(cu_seqlens, x.shape[1])
    first = [each.read(compute_dtype(each.state), has_initial_state) for each in mappings]
    y, *final = mamba3_scan(
        x, dt, A, B, C, trap, rate, D, z, dt_bias, dt_softplus,
        A_form=A_form, A_floor=A_floor, B_bias=B_bias, C_bias=C_bias,
        x_weight=x_weight, z_weight=z_weight, y_weight=y_weight, pairing=pairing,
        initial_phase=first[0], initial_state=first[1], initial_B=first[2], initial_x=first[3],
        cu_seqlens=cu_seqlens, return_final_state=True,
    )  # fmt: skip
    y = mappings[0].mask(y, time_axis=1)
    y = y[:, 0] if is_step else y
    if out is None:
        out = torch.empty_like(like) if y.dim() == like.dim() else y.new_empty(y.shape)
    out.copy_(y)
    for mapping, states in zip(mappings, final, strict=True):
        mapping.write([states])
    return out
