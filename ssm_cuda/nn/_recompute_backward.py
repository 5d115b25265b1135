"""The backward passes of the recomputing operators. They are never traced.

The forward pass has checked the arguments, so these call the kernels directly.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._history import time_last
from ._recompute_forward import Arguments1, Arguments2, product, split_heads

_ops = torch.ops.ssm_cuda
_SILU = 1


class Gradients(dict[str, Tensor]):
    """Collects those of one backward pass, by the arguments' names."""

    def __init__(self, a: Arguments1 | Arguments2, wanted: set[str]) -> None:
        super().__init__(projected=torch.empty_like(a.projected))
        self.a, self.wanted = a, wanted

    def of_weight(self, name: str, grad_y: Tensor, x: Tensor) -> None:
        if name in self.wanted:
            self[name] = grad_y.flatten(0, 1).T @ x.flatten(0, 1)

    def through_output(self, grad_out: Tensor, y: Tensor) -> Tensor:
        self.of_weight("out_weight", grad_out, y)
        if "out_bias" in self.wanted:
            self["out_bias"] = grad_out.sum((0, 1))
        return product(grad_out, self.a.out_weight, y)

    def through(self, backward: Any, args: Sequence[Any], *targets: Tensor | str | None) -> None:
        """Each of the operator's gradients goes into a tensor, under a name, or nowhere."""
        wanted, given, into = 0, 0, []
        for i, target in enumerate(targets):
            if isinstance(target, Tensor):
                given += 1 << i
                into.append(target)
            elif target in self.wanted:
                wanted += 1 << i
        for target, result in zip(
            targets, backward.into(*args, wanted | given, given, into), strict=False
        ):
            if isinstance(target, str):
                self[target] = result

    def through_convolution(self, args: Sequence[Any], grad_y: Tensor, grad_x: Tensor) -> None:
        args = [*args, grad_y.mT, None]
        self.through(_ops._causal_conv1d_backward, args, grad_x.mT, "conv_weight", "conv_bias")


def _convolution(a: Arguments1 | Arguments2, x: Tensor) -> tuple[Any, ...]:
    return x.mT, a.conv_weight, a.conv_bias, _SILU, None, a.seq_idx, a.cu_seqlens, False


def backward1(grads: Gradients, a: Arguments1, selected: Tensor, grad_out: Tensor) -> None:
    convolution = _convolution(a, a.projected.chunk(2, -1)[0])
    x = _ops.causal_conv1d.default(*convolution)[0].mT
    scan: list[Any] = [
        *time_last(a.scan_inputs(x, selected)),
        None,
        None,
        a.seq_idx,
        a.cu_seqlens,
        False,
    ]
    y, _, checkpoints = _ops._selective_scan_forward.default(*scan, None)
    grad_y = grads.through_output(grad_out, y.mT).mT
    grad_raw, grad_z = grads["projected"].chunk(2, -1)
    grad_x, grad_dt = y.mT, torch.empty_like(scan[1]).mT  # y is no longer needed.
    grad_selected = selected.new_empty(selected.shape)
    grad_low, grad_B, grad_C = a.selections(grad_selected)
    grads.through(
        _ops._selective_scan_backward, [*scan, checkpoints, grad_y, None],
        grad_x.mT, grad_dt.mT, "A", grad_B.mT, grad_C.mT, "D", grad_z.mT, "dt_bias",
    )  # fmt: skip
    del scan, checkpoints, grad_y
    grad_low.flatten(0, 1).addmm_(grad_dt.flatten(0, 1), a.dt_weight, beta=0)
    grads.of_weight("dt_weight", grad_dt, a.selections(selected)[0])
    grads.of_weight("x_weight", grad_selected, x)
    grad_x.view(-1, x.shape[2]).addmm_(grad_selected.flatten(0, 1), a.x_weight)
    grads.through_convolution(convolution, grad_x, grad_raw)


def backward2(grads: Gradients, a: Arguments2, y: Tensor, grad_out: Tensor) -> None:
    (z, raw, dt), (grad_z, grad_raw, grad_dt) = a.parts(a.projected), a.parts(grads["projected"])
    if a.norm_weight is None:
        grad_y = grads.through_output(grad_out, y)
    else:
        norm = y, a.norm_weight, None, a.eps, z, a.norm_before_gate, y.shape[2] // a.groups, None
        grad_y = _ops.rms_norm.default(*norm)[0]  # Its memory is used again.
        incoming = [grads.through_output(grad_out, grad_y), None]
        grads.through(
            _ops._rms_norm_backward, [*norm, *incoming], grad_y, "norm_weight", None, grad_z
        )
        del incoming
    convolution = _convolution(a, raw)
    xBC = _ops.causal_conv1d.default(*convolution)[0].mT
    grad_xBC = torch.empty_like(xBC)
    grad_x, grad_B, grad_C = split_heads(grad_xBC, z.shape[2], dt.shape[2], a.groups)
    grad_gate = grad_z.unflatten(2, grad_x.shape[2:]) if a.norm_weight is None else None
    scan = [*a.scan_inputs(xBC, z, dt), a.dt_limit, None, a.seq_idx, a.cu_seqlens]
    grads.through(
        _ops._chunk_scan_backward, [*scan, grad_y.unflatten(2, grad_x.shape[2:]), None],
        grad_x, grad_dt, "A", grad_B, grad_C, "D", grad_gate, "dt_bias",
    )  # fmt: skip
    grads.through_convolution(convolution, grad_xBC, grad_raw)
