"""The backward passes of the recomputing operators. They are never traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._history import time_last
from ._recompute_forward import Arguments1, Arguments2, convolved, product

_ops = torch.ops.ssm_cuda
_SILU = 1


class Gradients(dict[str, Tensor]):
    """Collects those of one backward pass, by the arguments' names."""

    def __init__(self, a: Arguments1 | Arguments2, wanted: set[str]) -> None:
        super().__init__()
        self.a, self.wanted = a, wanted

    def of_weight(self, name: str, grad_y: Tensor, x: Tensor) -> None:
        if name in self.wanted:
            self[name] = grad_y.flatten(0, 1).T @ x.flatten(0, 1)

    def through_output(self, grad_out: Tensor, y: Tensor) -> Tensor:
        self.of_weight("out_weight", grad_out, y)
        if "out_bias" in self.wanted:
            self["out_bias"] = grad_out.sum((0, 1))
        return product(grad_out, self.a.out_weight, y)

    def through_scan(self, operator: Any, args: Sequence[Any], grad_y: Tensor) -> list[Tensor]:
        """Returns those of x, dt, B, C and z."""
        bits = [1, 1, "A" in self.wanted, 1, 1, "D" in self.wanted, args[6] is not None]
        mask = sum(bit << i for i, bit in enumerate([*bits, "dt_bias" in self.wanted]))
        x, dt, self["A"], B, C, self["D"], z, self["dt_bias"], _ = operator.default(
            *args, grad_y, None, mask
        )
        return [x, dt, B, C, z]

    def through_convolution(self, x: Tensor, grad_y: Tensor) -> Tensor:
        a, mask = self.a, 1 + 2 * ("conv_weight" in self.wanted) + 4 * ("conv_bias" in self.wanted)
        grad_x, self["conv_weight"], self["conv_bias"], _ = _ops._causal_conv1d_backward.default(
            x.mT, a.conv_weight, a.conv_bias, _SILU, None, a.seq_idx, a.cu_seqlens, False,
            grad_y.mT, None, mask,
        )  # fmt: skip
        result: Tensor = grad_x.mT
        return result

    def of_projected(self, *parts: Tensor) -> None:
        self["projected"] = torch.cat(parts, -1, out=torch.empty_like(self.a.projected))


def backward1(grads: Gradients, a: Arguments1, selected: Tensor, grad_out: Tensor) -> None:
    raw = a.projected.chunk(2, -1)[0]
    x = convolved(a, raw)
    scan = [*time_last(a.scan_inputs(x, selected)), None, None, a.seq_idx, a.cu_seqlens, False]
    y, _, checkpoints = _ops._selective_scan_forward.default(*scan, None)
    grad_y = grads.through_output(grad_out, y.mT).mT
    found = grads.through_scan(_ops._selective_scan_backward, [*scan, checkpoints], grad_y)
    del scan, y, checkpoints, grad_y
    grad_x, grad_dt, grad_B, grad_C, grad_z = (grad.mT for grad in found)
    grad_selected = torch.cat([product(grad_dt, a.dt_weight, selected), grad_B, grad_C], -1)
    grads.of_weight("dt_weight", grad_dt, selected[..., : a.dt_weight.shape[1]])
    grads.of_weight("x_weight", grad_selected, x)
    grad_x.view(-1, x.shape[2]).addmm_(grad_selected.flatten(0, 1), a.x_weight)
    grads.of_projected(grads.through_convolution(raw, grad_x), grad_z)


def backward2(grads: Gradients, a: Arguments2, y: Tensor, grad_out: Tensor) -> None:
    z, raw, _ = a.parts()
    grad_y = grads.through_output(grad_out, a.normed(y))
    if a.norm_weight is not None:
        grad_y, grads["norm_weight"], _, grad_z, _ = _ops._rms_norm_backward.default(
            y, a.norm_weight, None, a.eps, z, a.norm_before_gate, y.shape[2] // a.groups, None,
            grad_y, None, 0b1001 + 2 * ("norm_weight" in grads.wanted),
        )  # fmt: skip
    scan: list[Any] = [*a.scan_inputs(convolved(a, raw)), a.dt_limit, None, a.seq_idx, a.cu_seqlens]
    grad_y = grad_y.unflatten(2, scan[0].shape[2:])
    grad_x, grad_dt, *others, grad_gate = grads.through_scan(
        _ops._chunk_scan_backward, scan, grad_y
    )
    del scan, grad_y
    grad_xBC = torch.cat([grad.flatten(2) for grad in (grad_x, *others)], -1)
    if a.norm_weight is None:
        grad_z = grad_gate.flatten(2)
    grads.of_projected(grad_z, grads.through_convolution(raw, grad_xBC), grad_dt)
