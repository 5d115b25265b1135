"""The two passes of Gamma's scan once it is discrete, as the operator `_gamma_scan`:

h_t = M h_(t-1) + G u_t          y_t = C h_t + D * u_t
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _autograd, _library
from ._projections import operand, outer_sum, product, read_out, shaped_like, skip_gradient

_NAME = "gamma_scan"
_GRADIENT_PLACES = range(6)
_ops = torch.ops.ssm_cuda


class _Arguments(NamedTuple):
    u: Tensor
    M: Tensor
    G: Tensor
    C: Tensor
    D: Tensor | None
    initial_state: Tensor | None


@_library.implement("_gamma_scan")
def _forward(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """y, the final state and every state."""
    a = _Arguments(*args)
    u = operand(a.u)
    h = product(u, a.G.T)
    batch, length, hidden = h.shape
    if a.initial_state is not None and length > 0:
        h[:, 0].addmm_(a.initial_state.float(), a.M.float().T)
    _ops._gamma_recurrence.default(h, a.M, False)
    last = h[:, -1] if length > 0 else a.initial_state
    final_state = (
        h.new_zeros(batch, hidden) if last is None else h.new_empty(batch, hidden).copy_(last)
    )
    return read_out(a.u, h, a.C.float().T, a.D, u), final_state, h


@_library.implement("_gamma_scan_backward")
def _backward(*args: Any) -> tuple[Tensor, ...]:
    a, (h, grad_y, grad_final_state, mask) = _Arguments(*args[:-4]), args[-4:]
    wanted = {name for i, name in enumerate(a._fields) if mask >> i & 1}
    grad_y, length = operand(grad_y), h.shape[1]
    u = operand(a.u) if wanted & {"G", "D"} else a.u
    grads = {}
    if "C" in wanted:
        grads["C"] = shaped_like(a.C, outer_sum(grad_y, h))
    if "D" in wanted and a.D is not None:
        grads["D"] = skip_gradient(a.D, grad_y, u)
    if wanted - {"C", "D"}:
        grad_h = product(grad_y, a.C.float())
        if grad_final_state is not None:
            grad_h[:, -1:].add_(grad_final_state[:, None])
        _ops._gamma_recurrence.default(grad_h, a.M.T, True)
        if "u" in wanted:
            grads["u"] = read_out(a.u, grad_h, a.G, a.D, grad_y)
        if "G" in wanted:
            grads["G"] = shaped_like(a.G, outer_sum(grad_h, u))
        if "initial_state" in wanted and a.initial_state is not None:
            gradient = product(grad_h[:, :1], a.M.float())[:, 0] if length > 0 else grad_final_state
            result = torch.empty_like(a.initial_state)
            grads["initial_state"] = result.zero_() if gradient is None else result.copy_(gradient)
        if "M" in wanted:
            grads["M"] = shaped_like(a.M, _transition_gradient(grad_h, h, a.initial_state))
    return tuple(grads[name] if name in grads else _autograd.no_gradient(a.u) for name in a._fields)


def _transition_gradient(grad_h: Tensor, h: Tensor, initial_state: Tensor | None) -> Tensor:
    """The sum of outer(grad_h_t, h_(t-1)). It clears the first step of grad_h."""
    first, from_initial = grad_h[:, :1], None
    if initial_state is not None and h.shape[1] > 0:
        from_initial = outer_sum(first, initial_state[:, None].float())
    # The batch rows can then lie end to end in one product.
    first.zero_()
    total = outer_sum(grad_h.flatten(0, 1)[None, 1:], h.flatten(0, 1)[None, :-1])
    return total if from_initial is None else total.add_(from_initial)


@torch.library.register_fake("ssm_cuda::_gamma_scan")
def _output_shapes(u: Tensor, M: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    h = u.new_empty(*u.shape[:2], M.shape[0], dtype=torch.float32)
    return torch.empty_like(u), h.new_empty(u.shape[0], M.shape[0]), h


class GammaScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        y, final_state, h = _autograd.below_autograd(_ops._gamma_scan.default, *args)
        _autograd.save_inputs(ctx, *args, h)
        ctx.mark_non_differentiable(h)
        return y, final_state, h

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return _autograd.gradients_of_pair(_NAME, ctx, _GRADIENT_PLACES, *incoming[:2])


_autograd.register(_NAME, GammaScan, _Arguments, _GRADIENT_PLACES, helper="_gamma_scan")


def scan(
    u: Tensor, M: Tensor, G: Tensor, C: Tensor, D: Tensor | None, initial_state: Tensor | None
) -> tuple[Tensor, Tensor]:
    y, final_state, _ = _ops._gamma_scan.default(u, M, G, C, D, initial_state)
    return y, final_state
