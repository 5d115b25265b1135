"""Mamba-2's steps with deferred writes, and the fold of a ring into its state."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.flops import MultiplyAdds
from .._core.operator import Operator
from . import shapes


def _fold_multiply_adds(a: Any) -> int:
    """It counts every entry of the rings, since the counters' values are not known here."""
    count: int = a.count.shape[0] * a.ring_x.shape[1:].numel() * a.state.shape[3]
    return count


_UPDATE = Operator("deferred_update", shapes.like_x, MultiplyAdds(shapes.update_multiply_adds))
_FOLD = Operator("fold_ring", lambda a: (), MultiplyAdds(_fold_multiply_adds))


def deferred_update(
    state: Tensor,
    ring_x: Tensor,
    ring_B: Tensor,
    ring_dt: Tensor,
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
    positions: Tensor | None = None,
    flush: Tensor | None = None,
    ring_start: Tensor | None = None,
    ring_count: Tensor | None = None,
    state_indices: Tensor | None = None,
    pad_index: int = -1,
    cu_seqlens: Tensor | None = None,
    max_tokens: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`state_update` for Mamba-2, which writes the state only now and then. It has no derivative.

    A slot holds an older state, and a ring of the inputs since. A call appends its tokens to the
    ring, and sometimes folds the ring into the state. It never changes the counters. Plain steps
    take `positions`, and speculative ones `ring_start` and `ring_count`.

    `x`, `dt`, `B`, `C` and `z` may have an axis of up to 8 tokens after the batch. With
    `cu_seqlens`, their first axis is that of all the tokens.

    Args:
        state: `(slots, H, P, N)`, with N up to 256. It may have any floating type and strides.
        ring_x: `(slots, H, L, P)`, with the type of `x`, and L up to 32.
        ring_B: `(slots, G, L, N)`, with the type of `B`.
        ring_dt: `(slots, H, L)`, float32. It holds `dt` after the bias, softplus and clamp.
        x: `(batch, H, P)`.
        dt: `(batch, H)`.
        A: `(H,)`.
        B: `(batch, G, N)`.
        C: Like `B`.
        D: `(H,)` or `(H, P)`.
        z: Like `x`.
        dt_bias: `(H,)`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        positions: `(rows,)`, how many entries each row's ring has, from its first place on.
        flush: `(rows,)`, bool. The state of such a row becomes the one after its tokens, and its
            next position is 0. By default that happens to the rows whose tokens fill the ring.
        ring_start: `(slots,)`, the place of each ring's oldest entry.
        ring_count: `(slots,)`, its entries. If they and the row's tokens are more than
            `L - max_tokens`, those entries are folded. The row's own tokens never are.
        state_indices: `(rows,)`, each row's slot. Default: row `r` has slot `r`.
        pad_index: A row with this slot writes nothing and returns zeros.
        cu_seqlens: `(rows + 1,)`, the offsets of the rows. Tokens after the last give zeros.
        max_tokens: The most tokens that a row may have. `cu_seqlens` and `ring_count` need it, and
            it must be the same at every step.
        out: Where to put `y`.

    Returns:
        `y`, with the shape, type and memory order of `x`.
    """
    return _UPDATE(
        state, ring_x, ring_B, ring_dt, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        positions, flush, ring_start, ring_count, state_indices, pad_index, cu_seqlens, max_tokens,
        out=out,
    )  # fmt: skip


def fold_ring(
    state: Tensor,
    ring_x: Tensor,
    ring_B: Tensor,
    ring_dt: Tensor,
    A: Tensor,
    count: Tensor,
    start: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    dst_indices: Tensor | None = None,
    pad_index: int = -1,
) -> None:
    """Advances states by entries of their rings, which `deferred_update` wrote.

    With all of a ring's entries, the result is the true state. The rings do not change, so set a
    ring's counter to zero if its own slot gets the result.

    Args:
        state, ring_x, ring_B, ring_dt, A: As in `deferred_update`.
        count: `(rows,)`, how many entries each row folds.
        start: `(rows,)`, the place of the first of them. Default: 0.
        state_indices: `(rows,)`, the slot whose state and ring each row reads. Default: row `r`
            reads slot `r`.
        dst_indices: `(rows,)`, the slot that gets the result. Default: the slot that it reads.
        pad_index: A row that reads or writes this slot does nothing.
    """
    _FOLD(
        state, ring_x, ring_B, ring_dt, A, count, start, state_indices, dst_indices,
        pad_index,
    )  # fmt: skip
