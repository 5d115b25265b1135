"""The compiled module of causal_conv1d, and the functions of its `cpp_functions`.

The module's arguments changed from release to release, and their number tells the forms apart.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.schema import Schema
from ..._ops.causal_conv1d import CONVOLUTION, causal_conv1d
from .. import causal_conv1d as interface
from .gradients import by_autograd, by_kernel
from .results import as_result

_BACKWARD = Schema("_causal_conv1d_backward")


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Returns the output, and writes the final states if it is given a place for them."""
    has_states = final_states_out is not None
    activation = "silu" if silu_activation else None
    results = interface.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, has_states, final_states_out, activation
    )
    return as_result(results[0] if has_states else results)


@torch.no_grad()
def _gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    silu: bool,
) -> dict[str, Tensor]:
    if seq_idx is not None:  # The output is zero at padding.
        dout = dout.masked_fill(seq_idx[:, None] < 0, 0)
    args = x, weight, bias, int(bool(silu)), initial_states, seq_idx, None, False
    if CONVOLUTION.replacement(args) is None:
        return by_kernel(CONVOLUTION, _BACKWARD, args, dout, dfinal_states)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None) -> Any:
        return causal_conv1d(
            x, weight, bias, "silu" if silu else None, initial_state=state, seq_idx=seq_idx,
            return_final_state=True,
        )  # fmt: skip

    inputs = {"x": x, "weight": weight, "bias": bias, "initial_state": initial_states}
    return by_autograd(convolve, inputs, [dout, dfinal_states])


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Any]:
    """Returns the gradients of x, weight, bias and initial_states. The first is `dx`, if given."""
    if return_dinitial_states and initial_states is None:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[1] - 1)
    grad = _gradients(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, silu_activation
    )
    dx = grad["x"] if dx is None else dx.copy_(grad["x"])
    dinitial_states = grad["initial_state"] if return_dinitial_states else None
    return dx, grad["weight"], grad.get("bias"), dinitial_states


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Returns the output, and changes `conv_state` in place."""
    activation = "silu" if silu_activation else None
    return interface.causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )


def _fwd_1_0(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    return _fwd_1_1(x, weight, bias, None, silu)


def _fwd_1_1(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    return causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu)


def _fwd_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    out: Tensor,
    final_states_out: Tensor | None,
    silu: bool,
) -> None:
    out.copy_(
        causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu)
    )


def _bwd_1_0(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, dx: Tensor | None, silu: bool
) -> tuple[Tensor | None, ...]:
    return _bwd_1_1(x, weight, bias, dout, None, dx, silu)


def _bwd_1_1(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    dx: Tensor | None,
    silu: bool,
) -> tuple[Tensor | None, ...]:
    found = causal_conv1d_bwd_function(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)
    return found[:3]


def _bwd_into(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    silu: bool,
) -> None:
    """Like the original, it adds to `dweight` and `dbias`, which its callers fill with zeros."""
    _, of_weight, of_bias, of_states = causal_conv1d_bwd_function(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx,
        dinitial_states is not None, silu,
    )  # fmt: skip
    dweight.add_(of_weight)
    if dbias is not None and of_bias is not None:
        dbias.add_(of_bias)
    if dinitial_states is not None:
        dinitial_states.copy_(of_states)


def _update_into(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    silu: bool,
    cache_seqlens: Tensor | None,
    indices: Tensor | None,
) -> None:
    if out.shape != x.shape:  # This must be known before the state changes.
        raise ValueError(
            f"causal_conv1d_update: out must have the shape of x, {tuple(x.shape)}, "
            f"got {tuple(out.shape)}"
        )
    out.copy_(
        causal_conv1d_update_function(x, conv_state, weight, bias, silu, cache_seqlens, indices)
    )


def _by_count(name: str, forms: Mapping[int, Callable[..., Any]]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if len(args) not in forms:
            raise TypeError(
                f"{name}: ssm_cuda's stand-in takes the arguments of causal_conv1d 1.0 to 1.7, "
                f"whose number is one of {list(forms)}, got {len(args)}"
            )
        return forms[len(args)](*args)

    return call


# The third forms are those of 1.2 to 1.5.0. Later releases write into tensors of the caller's.
causal_conv1d_fwd = _by_count(
    "causal_conv1d_fwd", {4: _fwd_1_0, 5: _fwd_1_1, 7: causal_conv1d_fwd_function, 8: _fwd_into}
)
causal_conv1d_bwd = _by_count(
    "causal_conv1d_bwd", {6: _bwd_1_0, 7: _bwd_1_1, 10: causal_conv1d_bwd_function, 12: _bwd_into}
)
causal_conv1d_update = _by_count(
    "causal_conv1d_update",
    dict.fromkeys((5, 6, 7), causal_conv1d_update_function) | {8: _update_into},
)
