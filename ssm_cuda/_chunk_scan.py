"""The chunk scan: its Python function, and its operator's shapes and derivative."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _autograd, _scans
from ._checks import ALL_FLOATS, NATIVE_FLOATS, Checker

_NAME = "chunk_scan"
_ops = torch.ops.ssm_cuda


class Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.chunk_scan."""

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
    initial_state: Tensor | None = None
    seq_idx: Tensor | None = None
    cu_seqlens: Tensor | None = None


def check_heads(check: Checker, x: Tensor, name: str, projection: Tensor) -> tuple[int, ...]:
    """Returns batch, length, H, P, G and N."""
    check.rank("x", x, "(batch, length, H, P)", 4)
    check.rank(name, projection, "(batch, length, G, N)", 4)
    batch, length, heads, head_dim = x.shape
    groups, states = projection.shape[2:]
    check.shape(name, projection, "(batch, length, G, N)", batch, length, groups, states)
    check.groups(name, groups, heads, "heads")
    return batch, length, heads, head_dim, groups, states


def check_decays(check: Checker, a: Any) -> None:
    batch, length, heads, _ = a.x.shape
    check.shape("dt", a.dt, "(batch, length, H)", batch, length, heads)
    check.shape("A", a.A, "(H,)", heads)
    check.shape("dt_bias", a.dt_bias, "(H,)", heads)
    check.dt_limit(a.dt_limit)


def check_skip(check: Checker, D: Tensor | None, heads: int, head_dim: int) -> None:
    if D is not None and D.dim() == 2:
        check.shape("D", D, "(H, P)", heads, head_dim)
    elif D is not None:
        check.rank("D", D, "(H,) or (H, P)", 1)
        check.shape("D", D, "(H,)", heads)


def check_all(check: Checker, a: Arguments) -> tuple[int, int, int, int]:
    """Returns the shape of the states."""
    _scans.check_tensors(check, a)
    batch, length, heads, head_dim, groups, states = check_heads(check, a.x, "B", a.B)
    check_decays(check, a)
    check.shape("C", a.C, "(batch, length, G, N)", batch, length, groups, states)
    check_skip(check, a.D, heads, head_dim)
    check.shape("z", a.z, "(batch, length, H, P)", batch, length, heads, head_dim)
    rows = check.sequences(a.x, a.seq_idx, a.cu_seqlens, batch, length)
    axes = "(batch, H, P, N)" if a.cu_seqlens is None else "(sequences, H, P, N)"
    check.shape("initial_state", a.initial_state, axes, rows, heads, head_dim, states)
    return rows, heads, head_dim, states


# fmt: off
@overload
def chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = ...,
    z: Tensor | None = ..., dt_bias: Tensor | None = ..., dt_softplus: bool = ..., *,
    return_final_state: Literal[False] = ..., **options: Unpack[_scans.Options],
) -> Tensor: ...
@overload
def chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = ...,
    z: Tensor | None = ..., dt_bias: Tensor | None = ..., dt_softplus: bool = ..., *,
    return_final_state: Literal[True], **options: Unpack[_scans.Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def chunk_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = ...,
    z: Tensor | None = ..., dt_bias: Tensor | None = ..., dt_softplus: bool = ..., *,
    return_final_state: bool, **options: Unpack[_scans.Options],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def chunk_scan(  # type: ignore[misc]  # Options names the keywords once for the overloads.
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
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The scan of Mamba-2 (SSD). For each of H heads, with a state of P by N values::

        dt_t = clamp(softplus(dt_t + dt_bias), *dt_limit)      each step optional
        h_t  = exp(dt_t * A) * h_(t-1) + dt_t * outer(x_t, B_t)
        y_t  = (h_t @ C_t + D * x_t) * silu(z_t)

    It runs as matrix products over chunks of time, whose length it chooses. Each floating tensor
    may have its own type and any strides, and gets a gradient.

    Args:
        x: `(batch, length, H, P)`.
        dt: `(batch, length, H)`.
        A: `(H,)`. It may be zero or positive.
        B: `(batch, length, G, N)`. Head `i` reads group `i // (H / G)`.
        C: Like `B`.
        D: `(H,)` or `(H, P)`.
        z: `(batch, length, H, P)`.
        dt_bias: `(H,)`.
        dt_softplus: Whether to apply the softplus.
        dt_limit: `(min, max)` of the clamp.
        initial_state: `(batch, H, P, N)`, or `(sequences, H, P, N)` with `cu_seqlens`. Default
            zero.
        seq_idx: `(batch, length)` integers, as for `selective_scan`.
        cu_seqlens: `(sequences + 1,)` offsets, as for `selective_scan`.
        return_final_state: Also return the state after the last step.

    Returns:
        `y`, with the shape, type and memory order of `x`; or `(y, final_state)`. The state is
        shaped like `initial_state`, and is float32 unless a float64 argument is given.
    """
    check = Checker(_NAME, ALL_FLOATS)
    check.flags(dt_softplus=dt_softplus, return_final_state=return_final_state)
    a = Arguments(
        x, dt, A, B, C, D, z, dt_bias, bool(dt_softplus), dt_limit,
        initial_state, seq_idx, cu_seqlens,
    )  # fmt: skip
    check_all(check, a)
    return _scans.run(check, _ops.chunk_scan.default, a, x.shape[1], return_final_state)


@torch.library.register_fake("ssm_cuda::chunk_scan")
def _output_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    a = Arguments(*args)
    state_shape = check_all(Checker(_NAME, NATIVE_FLOATS), a)
    return torch.empty_like(a.x), a.x.new_empty(state_shape, dtype=torch.float32)


_autograd.register_pair(_NAME, Arguments, _scans.GRADIENT_PLACES)
