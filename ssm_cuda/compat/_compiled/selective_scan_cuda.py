"""The compiled module of mamba_ssm."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .results import as_result
from .selective_scan import Inputs, backward, forward

__all__ = ["bwd", "fwd"]


@torch.no_grad()
def _gated(out: Tensor, z: Tensor) -> Tensor:
    if z.shape != out.shape:
        raise ValueError(
            f"selective_scan_cuda: z must have the shape of out, {tuple(out.shape)}, "
            f"got {tuple(z.shape)}"
        )
    return F.silu(z).mul_(out)


def fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Tensor]:
    """Returns `out` before the gate, `x` with the last state, and with `z` the gated output."""
    out, x = forward(Inputs(u, delta, A, B, C, D, None, delta_bias), delta_softplus, u.dtype)
    if delta.is_contiguous():  # The original's `out` has the memory order of `delta`.
        out = out.contiguous()
    return [as_result(out), x] if z is None else [out, x, as_result(_gated(out, z))]


def bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Tensor | None]:
    """Returns the gradients of u, delta, A, B, C, D and delta_bias.

    With `z` its gradient follows, in `dz` if that is given. The gated output comes last, if asked.
    """
    if recompute_out_z and z is not None and out is None:
        raise ValueError("selective_scan_cuda.bwd: recompute_out_z needs the out that fwd returned")
    grad = backward(Inputs(u, delta, A, B, C, D, z, delta_bias), delta_softplus, dout, x)
    results = [grad.x, grad.dt, grad.A, grad.B, grad.C, grad.D, grad.dt_bias]
    if grad.z is not None:
        results.append(grad.z if dz is None else dz.copy_(grad.z))
    if recompute_out_z:
        results.append(None if z is None or out is None else _gated(out, z))
    return results
