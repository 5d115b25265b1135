"""The compiled scans of VMamba. Its selective_scan_cuda_core is this without `out_float`.

They have no gate. Neighbouring channels may share one row of `delta` and of its bias. `nrows`
tunes the originals' kernels, and has no effect.
"""

import torch
from torch import Tensor

from .results import as_result
from .selective_scan import Inputs, backward, forward

__all__ = ["bwd", "fwd"]


def _repeats(u: Tensor, delta: Tensor) -> int:
    """How many channels share a row of `delta`. The operator refuses the shapes that are wrong."""
    is_shared = u.dim() == delta.dim() == 3 and 0 < delta.shape[1] < u.shape[1]
    return u.shape[1] // delta.shape[1] if is_shared and u.shape[1] % delta.shape[1] == 0 else 1


def _per_channel(inputs: Inputs, repeats: int) -> Inputs:
    if repeats == 1:
        return inputs
    bias = None if inputs.dt_bias is None else inputs.dt_bias.repeat_interleave(repeats)
    return inputs._replace(dt=inputs.dt.repeat_interleave(repeats, 1), dt_bias=bias)


def fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int,
    out_float: bool = False,
) -> list[Tensor]:
    """Returns a contiguous `out`, float32 with `out_float`, and `x` with the last state."""
    inputs = _per_channel(Inputs(u, delta, A, B, C, D, None, delta_bias), _repeats(u, delta))
    out_dtype = torch.promote_types(u.dtype, torch.float32) if out_float else u.dtype
    out, x = forward(inputs, delta_softplus, out_dtype)
    return [as_result(out.contiguous()), x]


def bwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    delta_softplus: bool,
    nrows: int,
) -> list[Tensor | None]:
    """Returns the gradients of u, delta, A, B, C, D and delta_bias."""
    repeats = _repeats(u, delta)
    inputs = _per_channel(Inputs(u, delta, A, B, C, D, None, delta_bias), repeats)
    grad = backward(inputs, delta_softplus, dout, x)
    ddelta, dbias = grad.dt, grad.dt_bias
    if repeats > 1:
        ddelta = ddelta.unflatten(1, (-1, repeats)).sum(2)
        dbias = None if dbias is None else dbias.unflatten(0, (-1, repeats)).sum(1)
    return [grad.x, ddelta, grad.A, grad.B, grad.C, grad.D, dbias]
