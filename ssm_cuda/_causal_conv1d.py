"""The convolution and its update: their Python functions, and their operators' shapes."""

from typing import Any, Literal, NamedTuple, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _autograd, _backends, _library, _pools
from ._checks import ALL_FLOATS, NATIVE_FLOATS, Checker
from ._in_place import InPlace

_NAME, _UPDATE_NAME = "causal_conv1d", "causal_conv1d_update"
_ACTIVATIONS = (None, "silu")  # The operators take the index.
_GRADIENT_PLACES = (0, 1, 2, 4)
_operator = torch.ops.ssm_cuda.causal_conv1d.default


class Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.causal_conv1d."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: int = 0
    initial_state: Tensor | None = None
    seq_idx: Tensor | None = None
    cu_seqlens: Tensor | None = None
    reverse: bool = False


class _UpdateArguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.causal_conv1d_update."""

    state: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: int = 0
    state_indices: Tensor | None = None
    dst_indices: Tensor | None = None
    pad_index: int = -1
    cu_seqlens: Tensor | None = None
    has_initial_state: Tensor | None = None


def number_of(operator: str, activation: str | None) -> int:
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise ValueError(f'{operator}: activation must be None or "silu", got {activation!r}')
    return int(activation is not None)


def _check_filter(check: Checker, a: Arguments | _UpdateArguments) -> int:
    """Returns the width."""
    if a.activation not in (0, 1):
        raise check.invalid(f"activation must be 0 (none) or 1 (silu), got {a.activation}")
    check.rank("weight", a.weight, "(dim, width)", 2)
    dim, width = a.x.shape[1], a.weight.shape[1]
    check.shape("weight", a.weight, "(dim, width)", dim, width)
    if width < 1:
        raise check.invalid("weight must have a width of at least 1, got 0")
    check.shape("bias", a.bias, "(dim,)", dim)
    return width


def check_all(check: Checker, a: Arguments) -> tuple[int, int, int]:
    """Returns the shape of the states."""
    check.required(x=a.x, weight=a.weight)
    check.floating(a.x, weight=a.weight, bias=a.bias, initial_state=a.initial_state)
    check.rank("x", a.x, "(batch, dim, length)", 3)
    (batch, dim, length), width = a.x.shape, _check_filter(check, a)
    rows = check.sequences(a.x, a.seq_idx, a.cu_seqlens, batch, length)
    axes = "(batch, dim, width - 1)" if a.cu_seqlens is None else "(sequences, dim, width - 1)"
    check.shape("initial_state", a.initial_state, axes, rows, dim, width - 1)
    return rows, dim, width - 1


def _check_update(check: Checker, a: _UpdateArguments) -> int:
    check.required(state=a.state, x=a.x, weight=a.weight)
    check.floating(a.x, state=a.state, weight=a.weight, bias=a.bias)
    one_step = a.x.dim() == 2
    if not one_step:
        check.rank("x", a.x, "(batch, dim) or (batch, dim, length)", 3)
    width, length = _check_filter(check, a), 1 if one_step else a.x.shape[2]
    rows = check.sequences(a.x, None, a.cu_seqlens, a.x.shape[0], length)
    axes = "(slots, dim, width - 1 or more)"
    check.rank("state", a.state, axes, 3)
    slots, _, kept = a.state.shape
    check.shape("state", a.state, axes, slots, a.x.shape[1], max(kept, width - 1))
    _pools.check_slots(check, a, rows, None if one_step or a.cu_seqlens is not None else length)
    return length


class _Options(TypedDict, total=False):
    initial_state: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    reverse: bool


# fmt: off
@overload
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., activation: str | None = ..., *,
    return_final_state: Literal[False] = ..., **options: Unpack[_Options],
) -> Tensor: ...
@overload
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., activation: str | None = ..., *,
    return_final_state: Literal[True], **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., activation: str | None = ..., *,
    return_final_state: bool, **options: Unpack[_Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def causal_conv1d(  # type: ignore[misc]  # _Options names the keywords once for the overloads.
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """A causal convolution of each channel with its own weights::

        y_t = activation(bias + sum(weight[k] * x_(t - (width - 1) + k) for k in range(width)))

    Each floating tensor may have its own type and any strides, and gets a gradient.

    Args:
        x: `(batch, dim, length)`.
        weight: `(dim, width)`. The last multiplies the current step.
        bias: `(dim,)`.
        activation: None or "silu".
        initial_state: `(batch, dim, width - 1)`, or `(sequences, dim, width - 1)` with
            `cu_seqlens`: the inputs before the first step, oldest first. Default zero.
        seq_idx: `(batch, length)` integers, as for `selective_scan`.
        cu_seqlens: `(sequences + 1,)` offsets, as for `selective_scan`.
        reverse: Go from the last step to the first. "Oldest" then means the first one met.
        return_final_state: Also return the last `width - 1` inputs.

    Returns:
        `y`, with the shape, type and memory order of `x`; or `(y, final_state)`. The state is
        shaped like `initial_state`, and is float32 unless a float64 argument is given.
    """
    check = Checker(_NAME, ALL_FLOATS)
    check.flags(reverse=reverse, return_final_state=return_final_state)
    number = number_of(_NAME, activation)
    a = Arguments(x, weight, bias, number, initial_state, seq_idx, cu_seqlens, bool(reverse))
    check_all(check, a)
    function = _backends.replacement(_NAME, a)
    if function is not None:
        check.offsets(cu_seqlens, x.shape[2])
        result: Tensor | tuple[Tensor, Tensor] = function(
            x, weight, bias, activation, initial_state=initial_state, seq_idx=seq_idx,
            cu_seqlens=cu_seqlens, reverse=a.reverse, return_final_state=return_final_state,
        )  # fmt: skip
        return result
    y, final_state = _library.call(_operator, *a)
    return (y, final_state) if return_final_state else y


@torch.library.register_fake("ssm_cuda::causal_conv1d")
def _output_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    a = Arguments(*args)
    state_shape = check_all(Checker(_NAME, NATIVE_FLOATS), a)
    return torch.empty_like(a.x), a.x.new_empty(state_shape, dtype=torch.float32)


_autograd.register_pair(_NAME, Arguments, _GRADIENT_PLACES)


def _with_named_activation(a: _UpdateArguments) -> Any:
    fields: list[Any] = [*a[:4], _ACTIVATIONS[a.activation], *a[5:]]
    return _UpdateArguments(*fields)


_update = InPlace(_UPDATE_NAME, _UpdateArguments, _check_update, _with_named_activation)


def causal_conv1d_update(
    state: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` from states in a pool, and back into it. It has no derivative.

    A row is a batch row, or with `cu_seqlens` a sequence.

    Args:
        state: `(slots, dim, K)` with `K >= width - 1`: the last K inputs, oldest first. It has its
            own type and any strides.
        x: `(batch, dim)` for one token, or `(batch, dim, length)`.
        weight: `(dim, width)`.
        bias: `(dim,)`.
        activation: None or "silu".
        state_indices: `(rows,)`, the slot that each row reads. Default: row `r` reads slot `r`.
        dst_indices: `(rows,)`, the slot that each row writes. Without `cu_seqlens` also
            `(batch, length)`, one for the state after each token. Default: the slot that it reads.
        pad_index: A row that reads this slot writes no state and returns zeros. A state with this
            destination is dropped.
        cu_seqlens: `(rows + 1,)` offsets, as for `selective_scan`.
        has_initial_state: `(rows,)` bools. False starts from zero, whatever the slot holds.

    Returns:
        `y`, with the shape, type and memory order of `x`.
    """
    return _update(
        (state, x, weight, bias, number_of(_UPDATE_NAME, activation),
         state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state)
    )  # fmt: skip
