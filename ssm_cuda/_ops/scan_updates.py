"""Both scans over whole sequences, in place on a pool of states."""

from collections.abc import Sequence

from torch import Tensor

from .._core.flops import MultiplyAdds
from .._core.operator import Operator
from . import shapes

_COST = MultiplyAdds(shapes.update_multiply_adds)
_SELECTIVE = Operator("selective_scan_update", shapes.like_x, _COST)
_CHUNK = Operator("chunk_scan_update", shapes.like_x, _COST)


def selective_scan_update(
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
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs `selective_scan` from the states in a pool, and writes the final states back.

    It has no derivative. A row is a batch row, or with `cu_seqlens` a sequence. The arguments from
    `x` to `dt_limit` have the shapes and the meaning that they have in the scan.

    Args:
        state: `(slots, dim, N)`. It may have any floating type and strides.
        state_indices: `(rows,)`, the slot that each row reads. Default: row `r` reads slot `r`.
        dst_indices: `(rows,)`, the slot that takes each final state. Default: the one read.
        pad_index: A row that reads this slot writes no state and returns zeros. A state with this
            destination is dropped.
        cu_seqlens: `(rows + 1,)` offsets, as in the scan.
        has_initial_state: `(rows,)` bools. False starts from zero, whatever the slot holds.
        checkpoint_offsets: `(rows,)`. The state after so many of a row's tokens is kept as well,
            as a prefix cache needs. Each is from 0, which keeps none, to the row's length.
        checkpoint_indices: `(rows,)`, the slot that takes each such state, or `pad_index` for none.
            No row may use it in any other way. The scan goes on from the unrounded state.
        out: Where to put `y`.

    Returns:
        `y` `(batch, dim, length)`, with the type and memory order of `x`.
    """
    return _SELECTIVE(
        state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state,
        checkpoint_offsets, checkpoint_indices, out=out,
    )  # fmt: skip


def chunk_scan_update(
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
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Runs `chunk_scan` from the states in a pool, and writes the final states back.

    It has no derivative. `state` is `(slots, H, P, N)`, and `x` and the result are
    `(batch, length, H, P)`. The arguments from `x` to `dt_limit` are those of the scan, and the
    rest are those of `selective_scan_update`.
    """
    return _CHUNK(
        state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
        state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state,
        checkpoint_offsets, checkpoint_indices, out=out,
    )  # fmt: skip
