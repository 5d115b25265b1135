"""The norm: its Python function, and its operator's shapes and derivative."""

from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from . import _autograd, _backends, _library
from ._checks import ALL_FLOATS, NATIVE_FLOATS, Checker

_NAME = "rms_norm"
_GRADIENT_PLACES = (0, 1, 2, 4, 7)
_operator = torch.ops.ssm_cuda.rms_norm.default


class _Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.rms_norm."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-6
    z: Tensor | None = None
    norm_before_gate: bool = False
    group_size: int | None = None
    residual: Tensor | None = None


def _check(check: Checker, a: _Arguments) -> None:
    check.required(x=a.x)
    check.floating(a.x, weight=a.weight, bias=a.bias, z=a.z, residual=a.residual)
    if a.x.dim() == 0:
        raise check.invalid("x must have shape (..., width), got ()")
    width = a.x.shape[-1]
    check.shape_of_x("z", a.z, a.x)
    check.shape_of_x("residual", a.residual, a.x)
    check.shape("weight", a.weight, "(width,)", width)
    check.shape("bias", a.bias, "(width,)", width)
    check.number("eps", a.eps)
    if not a.eps >= 0:
        raise check.invalid(f"eps must be at least 0, got {a.eps:g}")
    if a.group_size is not None:
        check.integer("group_size", a.group_size)
        if a.group_size < 1 or width % a.group_size != 0:
            raise check.invalid(
                f"group_size must divide the width {width} of x, got {a.group_size}"
            )


# fmt: off
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None = ..., eps: float = ..., *,
    z: Tensor | None = ..., norm_before_gate: bool = ..., group_size: int | None = ...,
    residual: None = ...,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None = ..., eps: float = ..., *,
    z: Tensor | None = ..., norm_before_gate: bool = ..., group_size: int | None = ...,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
# fmt: on
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    *,
    z: Tensor | None = None,
    norm_before_gate: bool = False,
    group_size: int | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The RMS norm of each group of the last axis, with a gate and a residual::

        u = x + residual
        norm(v) = v / sqrt(mean(v ** 2) + eps) * weight + bias
        y = norm(u * silu(z))                  or with norm_before_gate, norm(u) * silu(z)

    Each tensor may have its own type and any strides, and gets a gradient.

    Args:
        x: `(..., width)`.
        weight: `(width,)`, or None for ones.
        bias: `(width,)`.
        eps: At least zero.
        z: Like `x`.
        norm_before_gate: Apply the gate to the norm's result.
        group_size: A divisor of the width. Default: the width.
        residual: Like `x`.

    Returns:
        `y`, with the shape, type and memory order of `x`. With a residual, `(y, u)`, where `u` has
        the residual's type. The norm sees `u` before it is rounded.
    """
    check = Checker(_NAME, ALL_FLOATS)
    check.flags(norm_before_gate=norm_before_gate)
    a = _Arguments(x, weight, bias, eps, z, bool(norm_before_gate), group_size, residual)
    _check(check, a)
    function = _backends.replacement(_NAME, a)
    if function is not None:
        result: Tensor | tuple[Tensor, Tensor] = function(
            *a[:4], z=z, norm_before_gate=a.norm_before_gate, group_size=group_size,
            residual=residual,
        )  # fmt: skip
        return result
    y, total = _library.call(_operator, *a)
    return y if residual is None else (y, total)


@torch.library.register_fake("ssm_cuda::rms_norm")
def _output_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    a = _Arguments(*args)
    _check(Checker(_NAME, NATIVE_FLOATS), a)
    if a.residual is None:
        return torch.empty_like(a.x), a.x.new_empty(0, dtype=torch.float32)
    return torch.empty_like(a.x), torch.empty_like(a.x, dtype=a.residual.dtype)


_autograd.register_pair(_NAME, _Arguments, _GRADIENT_PLACES)
