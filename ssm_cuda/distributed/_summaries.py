"""What one piece does to a state and to its gradient, without the work of a whole scan.

`a` is either scan's checked arguments. The selective scan's summary kernels have no rows for
`cu_seqlens`, and other backends have none at all: there the scan itself serves.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _backends, _library, _scans
from .._chunk_scan import chunk_scan
from .._selective_scan import selective_scan
from ..reference._recurrence import transform_dt

_ops = torch.ops.ssm_cuda
_ONLY_INITIAL_STATE = 1 << _scans.DIFFERENTIABLE.index("initial_state")


def has_heads(a: Any) -> bool:
    return bool(a.x.dim() == 4)


def scan(a: Any) -> tuple[Tensor, Tensor]:
    function: Any = chunk_scan if has_heads(a) else selective_scan
    results: tuple[Tensor, Tensor] = function(**a._asdict(), return_final_state=True)
    return results


def has_kernels(a: Any) -> bool:
    if has_heads(a):
        return _backends.replacement("chunk_scan", a) is None
    return a.cu_seqlens is None and _backends.replacement("selective_scan", a) is None


def _dt_sums(a: Any, dtype: torch.dtype) -> Tensor:
    """`(rows, H or dim)`."""
    raw = (a.dt if has_heads(a) else a.dt.mT).to(dtype)
    dt = transform_dt(raw, a.dt_bias, a.dt_softplus, a.dt_limit)
    if a.cu_seqlens is None:
        return dt.sum(1)
    return torch.segment_reduce(dt[0], "sum", offsets=a.cu_seqlens, unsafe=True, initial=0)


def summary(a: Any) -> tuple[Tensor, Tensor]:
    """The final state, and each row's and channel's sum of dt."""
    if has_kernels(a) and not has_heads(a):
        state, dt_sums = _library.call(_ops._selective_scan_summary.default, *a[:-1])
        return state, dt_sums
    state = _library.call(_ops._chunk_scan_summary.default, *a) if has_kernels(a) else scan(a)[1]
    return state, _dt_sums(a, state.dtype)


def entering_gradient(a: Any, zeros: Tensor, grad_y: Tensor, native: bool) -> Tensor:
    """That of the initial state. It does not depend on that state, for which `zeros` stands."""
    if native:
        a = a._replace(initial_state=zeros)
        if has_heads(a):
            operator, args = _ops._chunk_scan_backward, list(a)
        else:
            operator, args = _ops._selective_scan_backward, [*a[:-1], zeros]  # No checkpoints.
        found: Tensor = _library.call(operator.default, *args, grad_y, None, _ONLY_INITIAL_STATE)[
            -1
        ]
        return found
    constants = (value.detach() if isinstance(value, Tensor) else value for value in a)
    with torch.enable_grad():
        a = type(a)(*constants)._replace(initial_state=zeros.clone().requires_grad_())
        y, _ = scan(a)
    if not y.requires_grad:
        return zeros
    return torch.autograd.grad(y, a.initial_state, grad_y, materialize_grads=True)[0]
