"""The scans over ranks.

Each rank sums up what its shard does to a state. From all the summaries it finds the state that
enters its shard, and then runs the plain scan. The backward pass does the same with the gradient of
the state. So ranks work at the same time, and nothing is rounded twice.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import autograd
from .._core.checks import Checker
from .._ops.chunk_scan import SCAN as CHUNK_SCAN
from .._ops.selective_scan import SCAN as SELECTIVE_SCAN
from . import _summaries
from ._ranks import Ranks, checked
from ._state_passing import StatePassing


class _ExchangeGradient(torch.autograd.Function):
    """Passes on y and the final state. Backward, it gives the leaving state its gradient.

    `unread` is the `initial_state` of a rank other than the first, whose gradient is zero.
    """

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        leaving: Tensor,
        unread: Tensor | None,
        final: list[Tensor],
        passing: StatePassing,
        a: Any,
    ) -> tuple[Tensor, ...]:
        a = a._replace(initial_state=None)
        autograd.save(ctx, *a)
        ctx.arguments = type(a)
        ctx.passing = passing
        ctx.native = _summaries.has_kernels(a) and leaving.dtype == torch.float32
        # Unlike views, these results may be changed in place.
        return tuple(t.detach() for t in (y, *final))

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_final: Tensor | None = None) -> Any:
        ctx.passing.ranks.refuse_second_derivative()
        a = ctx.arguments(*autograd.saved(ctx))
        zeros = grad_y.new_zeros((), dtype=ctx.passing.dtype).expand(ctx.passing.shape)
        grad_entering = zeros
        if ctx.passing.ranks.position > 0:  # No rank is waiting for that of the first.
            grad_entering = _summaries.entering_gradient(a, zeros, grad_y, ctx.native)
        grad_unread = zeros.clone() if ctx.needs_input_grad[2] else None
        grad_leaving = ctx.passing.leaving_gradient(grad_entering, grad_final)
        return grad_y, grad_leaving, grad_unread, None, None, None


@torch.compiler.disable
def _run(check: Checker, group: Any, a: Any, length: int, return_final_state: bool) -> Any:
    ranks = Ranks(check, group, getattr(a, "reverse", False))
    if ranks.size == 1:
        y, state = _summaries.scan(a)
        return (y, state) if return_final_state else y
    a = ranks.localize(a, length, return_final_state)
    unread = a.initial_state if ranks.position > 0 else None
    if unread is not None:  # Its type still decides that of the messages.
        a = a._replace(initial_state=unread.new_zeros(()).expand_as(unread))
    with torch.no_grad():
        passing = StatePassing(ranks, *_summaries.summary(a), a.A, a.seq_idx)
        entering, final = passing.states(return_final_state)
    a = a._replace(A=ranks.nan_if_invalid(a.A))  # That spoils y and the gradients at little cost.
    y, leaving = _summaries.scan(a if entering is None else a._replace(initial_state=entering))
    results = _ExchangeGradient.apply(y, leaving, unread, [final] * return_final_state, passing, a)
    return (results[0], ranks.final_state(a, results[1])) if return_final_state else results[0]


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: Sequence[float] | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_final_state: bool = False,
    group: Any = None,
) -> Any:
    """`ssm_cuda.chunk_scan` of a sequence whose shards are on the ranks of `group`, in order.

    It returns this rank's shard of `y`. `ssm_cuda.distributed` has the rules for the states.
    """
    check = Checker("distributed.chunk_scan")
    check.flags(return_final_state=return_final_state)
    a = checked(
        check, CHUNK_SCAN, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        initial_state, seq_idx, cu_seqlens, True,
    )  # fmt: skip
    return _run(check, group, a, x.shape[1], bool(return_final_state))


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    dt_limit: Sequence[float] | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    out_dtype: torch.dtype | None = None,
    return_final_state: bool = False,
    group: Any = None,
) -> Any:
    """`ssm_cuda.selective_scan` of a sequence whose shards are on the ranks of `group`, in order.

    It returns this rank's shard of `y`. `ssm_cuda.distributed` has the rules for the states.
    """
    check = Checker("distributed.selective_scan")
    check.flags(return_final_state=return_final_state)
    a = checked(
        check, SELECTIVE_SCAN, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        initial_state, seq_idx, cu_seqlens, reverse, out_dtype,
    )  # fmt: skip
    return _run(check, group, a, x.shape[2], bool(return_final_state))
