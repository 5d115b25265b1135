"""A mixer's projections, for the few tokens of a decoding step on the CPU.

Such a step is bound by reading their weights. On some processors torch's float32 product of a
matrix and a vector reaches a third of the memory's speed.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from .. import _backends, _library
from ..nn._mixer import is_plain

_MOST_ROWS = 4


def _suits_kernel(x: Tensor | None) -> bool:
    """A subclass, such as a quantised weight, has its own product. Ours has no gradient."""
    return x is None or (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.layout == torch.strided
        and not (x.requires_grad and torch.is_grad_enabled())
    )


class _FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not (all(map(_suits_kernel, (input, weight, bias))) and weight.is_contiguous()):
            return super().forward(input)
        operator = torch.ops.ssm_cuda._few_rows_linear.default
        y: Tensor = _library.call(operator, input.flatten(0, -2).contiguous(), weight, bias)
        return y.view(*input.shape[:-1], weight.shape[0])


def _twin(module: nn.Module, kind: type, **changes: Any) -> Any:
    """It shares all that the module holds, so the module itself is never changed."""
    twin: Any = object.__new__(kind)
    twin.__dict__.update(module.__dict__, **changes)
    return twin


def with_few_rows_projections(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the forward method of a mixer's class."""

    @functools.wraps(forward)
    def wrapped(self: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            not (torch.compiler.is_compiling() or torch.jit.is_tracing())
            and _suits_kernel(hidden_states)
            and hidden_states.shape[:-1].numel() <= _MOST_ROWS
            and not torch.is_autocast_enabled("cpu")
            and _backends.get_backend() == "native"
            and not (_global_forward_hooks or _global_forward_pre_hooks)  # They would see twins.
        ):
            children = {
                name: _twin(child, _FewRowsLinear)
                if child is not None and is_plain(child, nn.Linear)
                else child
                for name, child in self._modules.items()
            }
            self = _twin(self, type(self), _modules=children)
        return forward(self, hidden_states, *args, **kwargs)

    return wrapped
