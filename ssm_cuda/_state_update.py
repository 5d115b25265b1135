"""The single step of both selective recurrences."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from . import _pools
from ._checks import Checker
from ._in_place import InPlace


class _Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.state_update."""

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


class _Activations:
    """Checks activations, with the axis of tokens if x has one."""

    def __init__(self, check: Checker, x: Tensor, has_tokens: bool) -> None:
        self.check, self.leading = check, x.shape[: 1 + has_tokens]

    def rank(self, tensor: Tensor) -> int:
        return tensor.dim() - len(self.leading)

    def groups(self, B: Tensor) -> int:
        return B.shape[-2] if self.rank(B) == 2 else 1

    def shape(self, name: str, tensor: Tensor, axes: str, *sizes: int) -> None:
        first = "batch, tokens" if len(self.leading) == 2 else "batch"
        self.check.shape(name, tensor, f"({first}, {axes})", *self.leading, *sizes)


def _check_mamba1(check: Checker, rows: _Activations, a: _Arguments) -> None:
    dim, states = a.state.shape[1:]
    rows.shape("x", a.x, "dim", dim)
    rows.shape("dt", a.dt, "dim", dim)
    check.shape("A", a.A, "(dim, N)", dim, states)
    groups = rows.groups(a.B)
    for name, projection in (("B", a.B), ("C", a.C)):
        if rows.rank(projection) != 2 and groups == 1:
            rows.shape(name, projection, "N", states)
        else:
            rows.shape(name, projection, "G, N", groups, states)
        check.groups(name, groups, dim, "channels")
    check.shape("D", a.D, "(dim,)", dim)
    check.shape("dt_bias", a.dt_bias, "(dim,)", dim)


def _check_mamba2(check: Checker, rows: _Activations, a: _Arguments) -> None:
    heads, head_dim, states = a.state.shape[1:]
    rows.shape("x", a.x, "H, P", heads, head_dim)
    if rows.rank(a.dt) == 2:
        rows.shape("dt", a.dt, "H, P", heads, head_dim)
    else:
        rows.shape("dt", a.dt, "H", heads)
    if a.A.dim() == 3:
        check.shape("A", a.A, "(H, P, N)", heads, head_dim, states)
    else:
        check.shape("A", a.A, "(H,)", heads)
    groups = rows.groups(a.B)
    rows.shape("B", a.B, "G, N", groups, states)
    check.groups("B", groups, heads, "heads")
    rows.shape("C", a.C, "G, N", groups, states)
    for name, parameter in (("D", a.D), ("dt_bias", a.dt_bias)):
        if parameter is not None and parameter.dim() == 2:
            check.shape(name, parameter, "(H, P)", heads, head_dim)
        else:
            check.shape(name, parameter, "(H,)", heads)


def _check(check: Checker, a: _Arguments) -> int:
    check.required(state=a.state, x=a.x, dt=a.dt, A=a.A, B=a.B, C=a.C)
    check.floating(a.x, state=a.state, dt=a.dt, A=a.A, B=a.B, C=a.C)
    check.floating(a.x, D=a.D, z=a.z, dt_bias=a.dt_bias)
    check.flags(dt_softplus=a.dt_softplus)
    mamba1, has_tokens = a.state.dim() == 3, a.x.dim() == a.state.dim()
    if not mamba1:
        check.rank("state", a.state, "(slots, dim, N) or (slots, H, P, N)", 4)
    if not has_tokens:
        axes = "(batch, [tokens,] dim)" if mamba1 else "(batch, [tokens,] H, P)"
        check.rank("x", a.x, axes, a.state.dim() - 1)
    (_check_mamba1 if mamba1 else _check_mamba2)(check, _Activations(check, a.x, has_tokens), a)
    check.shape_of_x("z", a.z, a.x)
    check.dt_limit(a.dt_limit)
    _pools.check_slots(check, a, a.x.shape[0], a.x.shape[1] if has_tokens else None)
    return 0


_update = InPlace("state_update", _Arguments, _check)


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
    out: Tensor | None = None,
) -> Tensor:
    """One token of Mamba-1 or Mamba-2, in place on a pool of states. It has no derivative::

        dt = clamp(softplus(dt + dt_bias), *dt_limit)          each step optional
        h  = exp(dt * A) * h + dt * x * B
        y  = (C . h + D * x) * silu(z)

    For several tokens at once, give `x`, `dt`, `B`, `C` and `z` an axis of tokens after the batch.
    Where two shapes are given, the first is Mamba-1's and the second Mamba-2's.

    Args:
        state: `(slots, dim, N)`; `(slots, H, P, N)`. It has its own type and any strides.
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
        state_indices: `(batch,)`, the slot that each row reads. Default: row `b` reads slot `b`.
        dst_indices: `(batch,)`, the slot that each row writes; or `(batch, tokens)`, one for the
            state after each token. Default: the slot that it reads.
        pad_index: A row that reads this slot writes no state and returns zeros. A state with this
            destination is dropped.
        out: Where to put `y`.

    Returns:
        `y`, with the shape, type and memory order of `x`.
    """
    return _update(
        (state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit,
         state_indices, dst_indices, pad_index),
        out,
    )  # fmt: skip
