"""The single step of both selective recurrences."""

from collections.abc import Sequence

from torch import Tensor

from .._core.flops import MultiplyAdds
from .._core.operator import Operator
from . import shapes

_UPDATE = Operator("state_update", shapes.like_x, MultiplyAdds(shapes.update_multiply_adds))


def state_update(
    state: Tensor,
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
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    num_accepted: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """One token of Mamba-1 or Mamba-2, in place on a pool of states. It has no derivative::

        dt = clamp(softplus(dt + dt_bias), *dt_limit)      (bias, softplus, clamp: optional)
        h  = exp(dt * A) * h + dt * x * B
        y  = (C . h + D * x) * silu(z)

    For several tokens at once, give `x`, `dt`, `B`, `C` and `z` an axis of tokens after the batch.
    With `cu_seqlens`, their first axis has the tokens of all rows in place of the batch.
    In each entry, Mamba-1's shape comes before the semicolon and Mamba-2's after it.

    Args:
        state: `(slots, dim, N)`; `(slots, H, P, N)`. It may have any floating type and strides.
        x: `(batch, dim)`; `(batch, H, P)`.
        dt: Like `x`. For Mamba-2 also `(batch, H)`.
        A: `(dim, N)`; `(H,)` or `(H, P, N)`.
        B: `(batch, N)` or `(batch, G, N)`; `(batch, G, N)`.
        C: Like `B`.
        D: `(dim,)`; `(H,)` or `(H, P)`.
        z: Like `x`.
        dt_bias: Like `D`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        state_indices: `(rows,)`, the slot that each row reads. Default: row `r` reads slot `r`.
        dst_indices: `(rows,)`, the slot that each row writes; or `(rows, tokens)`, one for the
            state after each token. Default: the slot that it reads.
        pad_index: A row that reads this slot writes no state and returns zeros. A state with this
            destination is dropped.
        cu_seqlens: `(rows + 1,)` offsets of the rows' tokens. A row may have none. The tokens after
            the last offset return zeros.
        num_accepted: `(rows,)`, for speculative decoding. `state_indices` is then
            `(rows, most tokens)`: a row reads the slot in column `max(num_accepted - 1, 0)`, and
            the state after its token `t` goes to column `t`. It cannot go with `dst_indices`.
        out: Where to put `y`.

    Returns:
        `y`, with the shape, type and memory order of `x`.
    """
    return _UPDATE(
        state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        state_indices, dst_indices, pad_index, cu_seqlens, num_accepted, out=out,
    )  # fmt: skip
