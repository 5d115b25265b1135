"""The two passes of S5's scan: matrix products on both sides of the recurrence's kernel.

`x` is real, and only the real part of `C @ h` counts. So each product is a real one, in which the
real and imaginary parts of the modes take turns along an axis of size 2 P.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _autograd, _library
from ._checks import NATIVE_FLOATS, Checker
from ._projections import operand, outer_sum, product, read_out, shaped_like, skip_gradient

_ops = torch.ops.ssm_cuda

GRADIENT_PLACES = (0, 1, 2, 3, 4, 5, 6, 9)
_OF_RECURRENCE = ("dt", "A", "deltaA", "initial_state")


class Arguments(NamedTuple):
    """Those of torch.ops.ssm_cuda.s5_scan."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None = None
    deltaA: Tensor | None = None
    discretization: int = 0
    conj_sym: bool = True
    initial_state: Tensor | None = None
    seq_idx: Tensor | None = None
    reverse: bool = False

    def of_recurrence(self) -> tuple[Any, ...]:
        return (
            self.dt,
            self.A,
            self.deltaA,
            self.discretization,
            self.initial_state,
            self.seq_idx,
            self.reverse,
        )


def _as_real(matrix: Tensor) -> Tensor:
    """(H, P) as (H, 2 P)."""
    return torch.view_as_real(matrix).flatten(1)


def _as_complex(pairs: Tensor) -> Tensor:
    if pairs.numel() == 0:  # Its strides may be odd.
        return pairs.new_empty(*pairs.shape[:-1], pairs.shape[-1] // 2, dtype=torch.complex64)
    return pairs.view(torch.complex64)


def forward(a: Arguments, keeps_inputs: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """y, the final state, B @ x and the states. Unless it is kept, B @ x is overwritten."""
    x = operand(a.x)
    Bx = product(x, _as_real(a.B.T))
    h = torch.empty_like(Bx) if keeps_inputs else Bx
    final_state = _ops._s5_recurrence.default(_as_complex(h), _as_complex(Bx), *a.of_recurrence())
    y = read_out(a.x, h, _as_real(a.C.conj_physical()).T, a.D, x, 1 + a.conj_sym)
    return y, final_state, Bx, h


@_library.implement("_s5_scan_backward")
def _backward(*args: Any) -> tuple[Tensor, ...]:
    a, (Bx, h, grad_y, grad_final_state, mask) = Arguments(*args[:-5]), args[-5:]
    kept = {"Bx": Bx, "h": h, "grad_y": grad_y, "grad_final_state": grad_final_state}
    Checker("s5_scan", NATIVE_FLOATS).memory(**a._asdict(), **kept)
    names = [a._fields[place] for place in GRADIENT_PLACES]
    wanted = {name for i, name in enumerate(names) if mask >> i & 1}
    grad_y, scale = operand(grad_y), 1 + a.conj_sym
    x = operand(a.x) if wanted & {"B", "D"} else a.x
    grads = {}
    if "C" in wanted:
        grads["C"] = shaped_like(a.C, _as_complex(outer_sum(grad_y, h, scale)).conj_physical())
    if "D" in wanted and a.D is not None:
        grads["D"] = skip_gradient(a.D, grad_y, x)
    if wanted - {"C", "D"}:
        grad_Bx = product(grad_y, _as_real(a.C.conj_physical()), scale)  # That of h, at first.
        results = _ops._s5_recurrence_backward.default(
            _as_complex(grad_Bx), _as_complex(h), _as_complex(Bx), *a.of_recurrence(),
            grad_final_state, sum((name in wanted) << i for i, name in enumerate(_OF_RECURRENCE)),
        )  # fmt: skip
        grads |= dict(zip(_OF_RECURRENCE, results, strict=True))
        if "B" in wanted:
            grads["B"] = shaped_like(a.B, _as_complex(outer_sum(x, grad_Bx)).T)
        if "x" in wanted:
            D = a.D if a.D is None else a.D.t()
            grads["x"] = read_out(a.x, grad_Bx, _as_real(a.B.T).T, D, grad_y)
    return tuple(grads[name] if name in grads else _autograd.no_gradient(a.x) for name in names)
