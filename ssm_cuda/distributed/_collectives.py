"""The collectives of tensor parallelism. A tensor is split among the ranks along its first axis."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._core.dtypes import autocast_dtype, without_autocast

# It returns its result, and with `async_op` the work to wait for before that is read.
Collective = Callable[..., tuple[Tensor, Any]]


def all_gather_raw(x: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    whole = x.new_empty(dist.get_world_size(group) * x.shape[0], *x.shape[1:])
    # Later versions of torch have renamed this function and the next.
    function = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return whole, function(whole, x.contiguous(), group=group, async_op=async_op)


def reduce_scatter_raw(x: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    size = dist.get_world_size(group)
    if x.shape[0] % size != 0:
        raise ValueError(f"reduce_scatter: {size} ranks cannot share {x.shape[0]} rows equally")
    shard = x.new_empty(x.shape[0] // size, *x.shape[1:])
    function = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return shard, function(shard, x.contiguous(), group=group, async_op=async_op)


def all_reduce_raw(x: Tensor, group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The sum is made in place if `x` is contiguous."""
    total = x.contiguous()
    return total, dist.all_reduce(total, group=group, async_op=async_op)


def _sum_of_copies(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    return all_reduce_raw(x.clone(memory_format=torch.contiguous_format), group)


def _unchanged(x: Tensor, group: Any) -> tuple[Tensor, Any]:
    return x.view_as(x), None


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, run: Collective, backward: Collective) -> Tensor:
        ctx.swapped = group, backward, run
        return run(x, group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _with_backward(grad, *ctx.swapped), None, None, None


_with_backward: Callable[..., Tensor] = torch.compiler.disable(_WithBackward.apply)


def all_gather(x: Tensor, group: Any) -> Tensor:
    return _with_backward(x, group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(x: Tensor, group: Any) -> Tensor:
    return _with_backward(x, group, reduce_scatter_raw, all_gather_raw)


def all_reduce(x: Tensor, group: Any) -> Tensor:
    """Every rank must then compute the same loss, whose gradient it takes as its own."""
    return _with_backward(x, group, _sum_of_copies, _unchanged)


def whole_input(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """The input of a rank's share of a layer. Its gradient is summed over the ranks."""
    if sequence_parallel:
        return all_gather(x, group)
    return _with_backward(x, group, _unchanged, _sum_of_copies)


def summed_output(y: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    return reduce_scatter(y, group) if sequence_parallel else all_reduce(y, group)


class _LinearOfWhole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, is_split: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.group, ctx.is_split = group, is_split
        return F.linear(all_gather_raw(x, group)[0] if is_split else x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            raise RuntimeError("there is no second derivative across the ranks of a process_group")
        grad_x = grad_weight = gathering = reducing = None
        rows = grad.flatten(0, -2)
        with without_autocast(grad):
            if needs_weight and ctx.is_split:
                x, gathering = all_gather_raw(x, ctx.group, async_op=True)
            if needs_x:
                reduce = reduce_scatter_raw if ctx.is_split else all_reduce_raw
                grad_x, reducing = reduce(grad @ weight, ctx.group, async_op=True)
            if gathering is not None:
                gathering.wait()
            if needs_weight:
                grad_weight = rows.T @ x.flatten(0, -2)
        if reducing is not None:
            reducing.wait()
        return grad_x, grad_weight, rows.sum(0) if needs_bias else None, None, None


@torch.compiler.disable
def linear_of_whole(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, sequence_parallel: bool
) -> Tensor:
    """`F.linear` of `whole_input`, which keeps only the rank's shard for the backward pass.

    There each message travels while a product runs.
    """
    if (dtype := autocast_dtype(x, weight)) is not None:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    y: Tensor = _LinearOfWhole.apply(x, weight, bias, group, sequence_parallel)
    return y
