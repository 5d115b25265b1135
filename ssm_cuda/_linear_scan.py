"""The linear scan: its Python function, and its operator's shape and derivative."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _autograd, _backends, _library
from ._checks import ALL_FLOATS, NATIVE_FLOATS, Checker

_NAME = "linear_scan"
_GRADIENT_PLACES = (0, 1, 2)
_operator = torch.ops.ssm_cuda.linear_scan.default


class _Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.linear_scan."""

    a: Tensor
    b: Tensor
    initial_state: Tensor | None = None
    seq_idx: Tensor | None = None
    reverse: bool = False

    @property
    def is_complex(self) -> bool:
        return any(t is not None and t.is_complex() for t in (self.a, self.b, self.initial_state))


def _check(floats: tuple[torch.dtype, ...], args: _Arguments) -> None:
    check, (a, b, initial_state, seq_idx, reverse) = Checker(_NAME, floats, "b"), args
    check.required(a=a, b=b)
    check.flags(reverse=reverse)
    check.tensors(b, floats + check.complexes, b=b, a=a, initial_state=initial_state)
    check.rank("b", b, "(batch, length, dim)", 3)
    batch, length, dim = b.shape
    if a.dim() == 1:
        check.shape("a", a, "(dim,)", dim)
    else:
        check.shape("a", a, "(batch, length, dim)", batch, length, dim)
    check.shape("initial_state", initial_state, "(batch, dim)", batch, dim)
    check.sequences(b, seq_idx, None, batch, length)


def linear_scan(
    a: Tensor,
    b: Tensor,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    reverse: bool = False,
) -> Tensor:
    """The recurrence of LRU, RG-LRU, minGRU and their kin, for each channel::

        h_t = a_t * h_(t-1) + b_t

    Each tensor may be real or complex64, with any strides, and gets a gradient.

    Args:
        a: `(batch, length, dim)`, or `(dim,)` for the same at every step.
        b: `(batch, length, dim)`.
        initial_state: `(batch, dim)`. Default zero.
        seq_idx: `(batch, length)` integers. The state restarts from zero wherever they change.
        reverse: Scan from the last step to the first.

    Returns:
        Every `h_t`, with the shape and memory order of `b`. It is complex if any input is, and
        otherwise has the type of `b`.
    """
    _check(ALL_FLOATS, _Arguments(a, b, initial_state, seq_idx, reverse))
    args = _Arguments(a, b, initial_state, seq_idx, bool(reverse))
    function = _backends.replacement(_NAME, args)
    if function is not None:
        h: Tensor = function(
            a, b, initial_state=initial_state, seq_idx=seq_idx, reverse=args.reverse
        )
    else:
        h = _library.call(_operator, *args)
    return h


@torch.library.register_fake("ssm_cuda::linear_scan")
def _output_shape(*given: Any) -> Tensor:
    args = _Arguments(*given)
    _check(NATIVE_FLOATS, args)
    return torch.empty_like(args.b, dtype=torch.complex64 if args.is_complex else None)


class LinearScan(torch.autograd.Function):
    """The gradient of `a` reads the states, which are the result."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        args, wants_a = _Arguments(*given), ctx.needs_input_grad[0]
        b = args.b
        # A result in another type than `a` would limit that gradient to its own accuracy.
        if wants_a and b.dtype != args.a.dtype and b.dtype.itemsize == 2 and not args.is_complex:
            states = _autograd.below_autograd(_operator, args.a, b.float(), *given[2:])
            h: Tensor = torch.empty_like(b).copy_(states)
        else:
            h = states = _autograd.below_autograd(_operator, *given)
        _autograd.save_inputs(ctx, *given, states if wants_a else None)
        return h

    @staticmethod
    def backward(ctx: Any, grad_h: Tensor | None) -> Any:
        if grad_h is None:
            return (None,) * len(_Arguments._fields)
        return _autograd.gradients(_NAME, ctx, _GRADIENT_PLACES, grad_h)


_autograd.register(_NAME, LinearScan, _Arguments, _GRADIENT_PLACES)
