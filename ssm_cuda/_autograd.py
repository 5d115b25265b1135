"""What the operators' autograd kernels share.

The derivative of NAME is the operator _NAME_backward. It takes what the forward pass saved, which
starts with NAME's arguments, then the incoming gradients, and a mask of the gradients that are
wanted. `places` says which of the arguments those gradients belong to.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _library


def _needs_derivative(tensors: Sequence[Tensor | None]) -> bool:
    """True in forward mode too, which must raise rather than lose its tangents."""
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def below_autograd(operator: Callable[..., Any], *args: Any) -> Any:
    """Calls an operator from its own autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args)


def no_gradient(x: Tensor) -> Tensor:
    """What a backward operator returns in place of one that is not wanted."""
    return x.new_empty(0, dtype=torch.float32)


def _backward_name(name: str) -> str:
    return f"_{name.lstrip('_')}_backward"


def function_of(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> type[torch.autograd.Function]:
    """The class's name is what `grad_fn` and profiles show."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def register(
    name: str,
    function: type[torch.autograd.Function],
    with_defaults: Callable[..., Any],
    places: Sequence[int],
) -> None:
    """Gives an operator its autograd kernel, and its derivative the shapes of the gradients."""
    register_kernel(name, function, with_defaults, places)
    register_gradient_shapes(name, places)


def register_kernel(
    name: str,
    function: type[torch.autograd.Function],
    with_defaults: Callable[..., Any],
    places: Sequence[int],
) -> None:
    operator = getattr(torch.ops.ssm_cuda, name).default

    def kernel(*args: Any) -> Any:
        a = with_defaults(*args)
        if not _needs_derivative([a[place] for place in places]):
            return below_autograd(operator, *args)
        # torch would refuse too, with advice that only the operator's author can follow.
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                f"{name}: the native backend has no derivative under torch.func. Use "
                'torch.autograd, or ssm_cuda.use_backend("reference").'
            )
        return function.apply(*a)

    _library.IMPLEMENTATIONS.impl(name, kernel, "Autograd")


def register_gradient_shapes(name: str, places: Sequence[int]) -> None:
    def gradient_shapes(*args: Any) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty_like(args[place])
            if args[place] is not None and args[-1] >> i & 1
            else no_gradient(args[0])
            for i, place in enumerate(places)
        )

    torch.library.register_fake(f"ssm_cuda::{_backward_name(name)}", gradient_shapes)


def save(ctx: Any, *values: Any) -> None:
    """Tensors and anything else, which `saved` returns in the same order."""
    ctx.save_for_backward(*(v if isinstance(v, Tensor) else None for v in values))
    ctx.options = [None if isinstance(v, Tensor) else v for v in values]


def saved(ctx: Any) -> list[Any]:
    return [v if t is None else t for t, v in zip(ctx.saved_tensors, ctx.options, strict=True)]


def save_inputs(ctx: Any, *inputs: Any) -> None:
    """Those of the backward operator, up to the incoming gradients."""
    save(ctx, *inputs)
    ctx.set_materialize_grads(False)
    # Activation checkpointing lets the saved x be read only once.
    ctx.y_layout = inputs[0].shape, inputs[0].device, inputs[0].dtype


class _LastDerivative(torch.autograd.Function):
    """Raises when it is differentiated. once_differentiable lets a constant gradient pass."""

    @staticmethod
    def forward(ctx: Any, name: str, operator: Callable[..., Any], *args: Any) -> Any:
        ctx.operator_name = name
        return operator(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            f"{ctx.operator_name}: the native backend has no second derivative. "
            'Compute it under ssm_cuda.use_backend("reference").'
        )


def last_derivative(name: str, backward: Callable[..., Any], *args: Any) -> Any:
    """Calls a backward pass, whose results raise if they are differentiated."""
    if torch.is_grad_enabled():
        return _library.call(_LastDerivative.apply, name, backward, *args)
    return _library.call(backward, *args)


def gradients(
    name: str, ctx: Any, places: Sequence[int], *incoming: Tensor | None
) -> tuple[Tensor | None, ...]:
    """One for each argument of the forward pass."""
    args, needed = saved(ctx), ctx.needs_input_grad
    args += [*incoming, sum(needed[place] << i for i, place in enumerate(places))]
    operator = getattr(torch.ops.ssm_cuda, _backward_name(name)).default
    if torch.is_grad_enabled():
        grads = last_derivative(name, operator, *args)
    else:
        # A derivative that is written in Python then makes its many views for half the cost.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            grads = _library.call(operator, *args)
    found = dict(zip(places, grads, strict=True))
    return tuple(found[place] if is_needed else None for place, is_needed in enumerate(needed))


def gradients_of_pair(
    name: str, ctx: Any, places: Sequence[int], grad_y: Tensor | None, other: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The same for two results, of which the first is shaped like x."""
    if grad_y is None:
        shape, device, dtype = ctx.y_layout
        grad_y = torch.zeros((), device=device, dtype=dtype).expand(shape)
    return gradients(name, ctx, places, grad_y, other)


def register_pair(name: str, with_defaults: Callable[..., Any], places: Sequence[int]) -> None:
    """`register` for an operator with such results, whose derivative needs only its arguments."""
    operator = getattr(torch.ops.ssm_cuda, name).default

    def forward(ctx: Any, *args: Any) -> Any:
        save_inputs(ctx, *args)
        return below_autograd(operator, *args)

    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        return gradients_of_pair(name, ctx, places, *incoming)

    register(name, function_of(name, forward, backward), with_defaults, places)
