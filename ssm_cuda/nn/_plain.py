"""Doing a module's work from its parameters, without calling it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.torch_internals import is_hooked, own_children, own_parameters
from .._ops import few_rows

_PLAIN_PARAMETERS = (nn.Parameter, Tensor, type(None))


@torch.compiler.assume_constant_result
def _has_own_forward(kind: type[nn.Module]) -> bool:
    """A library may have replaced it on the class."""
    return getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__


def _has_own_call() -> bool:
    """A tracer or a profiler may have replaced it for all modules."""
    return getattr(nn.Module.__call__, "__globals__", {}).get("__name__") == nn.Module.__module__


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether its parameters say all that it does, unlike an adapter's or a hooked module's."""
    if type(module) is not kind or is_hooked(module) or not _has_own_forward(kind):
        return False
    if is_compiling():  # A tracer's subclasses of Tensor change nothing.
        return True
    # A subclass of Tensor, such as a quantized weight, has its own products.
    for parameter in own_parameters(module).values():
        if type(parameter) not in _PLAIN_PARAMETERS:
            return False
    return True


def attributes(module: nn.Module, *names: str) -> list[Any]:
    """Parameters or children. `Module.__getattr__` would take a sixth of a decoding step."""
    known = own_parameters(module) | own_children(module)
    return [known[name] if name in known else getattr(module, name) for name in names]


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    """The most usual case of `attributes`, for a third of its cost."""
    known = own_parameters(module)
    if "weight" in known and "bias" in known:
        return known["weight"], known["bias"]
    return module.weight, module.bias


def parameters_if_plain(linear: nn.Module | None) -> tuple[Any, Any]:
    """The weight and the bias of a plain linear layer. For anything else, both are None."""
    if linear is None or not is_plain(linear, nn.Linear):
        return None, None
    return weight_and_bias(linear)


def project(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`. A plain linear layer goes without the call, and may run on our kernel."""
    if is_plain(module, nn.Linear):
        return few_rows.linear(x, *weight_and_bias(module))
    return module(x)


def call_linear(module: nn.Module, x: Tensor) -> Tensor:
    """`project` for what may be a decoding step. Tracers still see the module's call."""
    is_small = few_rows.suits_kernel(x) and _has_own_call()
    return project(module, x) if is_small else module(x)
