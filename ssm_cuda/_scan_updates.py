"""Both scans over whole sequences, in place on a pool of states."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from . import _chunk_scan, _pools, _selective_scan
from ._checks import Checker
from ._in_place import InPlace


class _Arguments(NamedTuple):
    """Those of both operators."""

    state: Tensor
    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None = None
    z: Tensor | None = None
    dt_bias: Tensor | None = None
    dt_softplus: bool = False
    dt_limit: Sequence[float] | None = None
    state_indices: Tensor | None = None
    dst_indices: Tensor | None = None
    pad_index: int = -1
    cu_seqlens: Tensor | None = None
    has_initial_state: Tensor | None = None


def _check_pool(check: Checker, a: _Arguments, axes: str, rows: int, *sizes: int) -> None:
    check.flags(dt_softplus=a.dt_softplus)
    check.required(state=a.state)
    check.floating(a.x, state=a.state)
    check.rank("state", a.state, axes, 1 + len(sizes))
    check.shape("state", a.state, axes, a.state.shape[0], *sizes)
    _pools.check_slots(check, a, rows)


def _check_selective(check: Checker, a: _Arguments) -> int:
    scan = _selective_scan.Arguments(*a[1:11], None, None, a.cu_seqlens)
    _check_pool(check, a, "(slots, dim, N)", _selective_scan.check_all(check, scan), *a.A.shape)
    return a.x.shape[2]


def _check_chunk(check: Checker, a: _Arguments) -> int:
    scan = _chunk_scan.Arguments(*a[1:11], None, None, a.cu_seqlens)
    _check_pool(check, a, "(slots, H, P, N)", *_chunk_scan.check_all(check, scan))
    return a.x.shape[1]


_selective = InPlace("selective_scan_update", _Arguments, _check_selective)
_chunk = InPlace("chunk_scan_update", _Arguments, _check_chunk)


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
    out: Tensor | None = None,
) -> Tensor:
    """`selective_scan` from states in a pool, and back into it. It has no derivative.

    A row is a batch row, or with `cu_seqlens` a sequence. The arguments from `x` to `dt_limit` have
    the shapes and the meaning that they have in the scan.

    Args:
        state: `(slots, dim, N)`. It has its own type and any strides.
        state_indices: `(rows,)`, the slot that each row reads. Default: row `r` reads slot `r`.
        dst_indices: `(rows,)`, the slot that takes each final state. Default: the one read.
        pad_index: A row that reads this slot writes no state and returns zeros. A state with this
            destination is dropped.
        cu_seqlens: `(rows + 1,)` offsets, as in the scan.
        has_initial_state: `(rows,)` bools. False starts from zero, whatever the slot holds.
        out: Where to put `y`.

    Returns:
        `y` `(batch, dim, length)`, with the type and memory order of `x`.
    """
    return _selective(
        (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
         state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state),
        out,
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
    out: Tensor | None = None,
) -> Tensor:
    """`chunk_scan` from states in a pool, and back into it. It has no derivative.

    `state` is `(slots, H, P, N)`, and `x` and the result are `(batch, length, H, P)`. The arguments
    from `x` to `dt_limit` are those of the scan, and the rest those of `selective_scan_update`.
    """
    return _chunk(
        (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
         state_indices, dst_indices, pad_index, cu_seqlens, has_initial_state),
        out,
    )  # fmt: skip
