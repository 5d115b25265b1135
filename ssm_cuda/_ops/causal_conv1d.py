"""The causal convolution, and its update of a pool."""

from typing import Any

from torch import Tensor

from .._core.batching import Axes
from .._core.flops import MultiplyAdds
from .._core.operator import Operator, scan_function
from . import shapes

MODES = {"activation": (None, "silu")}  # The operators take the index.


def _shapes(a: Any) -> tuple[Tensor, Tensor]:
    return shapes.like_x(a), shapes.final_state(a, a.x.shape[1], a.weight.shape[1] - 1)


_COST = MultiplyAdds(lambda a: a.x.numel() * a.weight.shape[1])
_AXES = Axes(
    {
        "x y": "batch channel length",
        "weight": "channel width",
        "bias": "channel",
        "initial_state final_state": "batch channel width",
        "seq_idx": "batch length",
    }
)
CONVOLUTION = Operator("causal_conv1d", _shapes, _COST, _AXES, modes=MODES)
_UPDATE = Operator("causal_conv1d_update", shapes.like_x, _COST, modes=MODES)


def activation_index(operator: str, activation: str | None) -> int:
    if activation is not None and not (isinstance(activation, str) and activation == "silu"):
        raise ValueError(f'{operator}: activation must be None or "silu", got {activation!r}')
    return int(activation is not None)


@scan_function
def causal_conv1d(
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
    index = activation_index("causal_conv1d", activation)
    return CONVOLUTION(
        x, weight, bias, index, initial_state, seq_idx, cu_seqlens, reverse,
        return_final_state=return_final_state,
    )  # fmt: skip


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
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs `causal_conv1d` from the states in a pool, and writes the final states back.

    It has no derivative. A row is a batch row, or with `cu_seqlens` a sequence.

    With `num_accepted`, a slot is a sliding window for speculative decoding. A row's history is the
    `width - 1` entries from `max(num_accepted - 1, 0)` on. The call overwrites the window's first
    entries with that history less its oldest entry, and then the row's inputs. A row without tokens
    writes nothing, and the tokens after the last offset return zeros. A prefill that comes before
    such steps must get only the first `width - 1` entries of the window.

    Args:
        state: `(slots, dim, K)` with `K >= width - 1`: the last K inputs, oldest first. It may have
            any floating type and strides.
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
        checkpoint_offsets: `(rows,)`. The state after this many of a row's tokens also goes to the
            slot in `checkpoint_indices`. Zero means no checkpoint.
        checkpoint_indices: `(rows,)`, slots that the call does not otherwise use.
        num_accepted: `(rows,)`, how many tokens of a row's previous call were accepted. Neither
            this nor a row's number of tokens may exceed `K - width + 2`. It cannot go with
            `dst_indices` or checkpoints.
        out: Where to put `y`. It may be `x`.

    Returns:
        `y`, with the shape, type and memory order of `x`.
    """
    index = activation_index("causal_conv1d_update", activation)
    return _UPDATE(
        state, x, weight, bias, index,
        state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state,
        checkpoint_offsets, checkpoint_indices, num_accepted, out=out,
    )  # fmt: skip
