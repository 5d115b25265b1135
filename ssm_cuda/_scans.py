"""What the Python sides of the selective scan and the chunk scan share.

`a` is an operator's arguments as a named tuple. Both operators' begin with the same thirteen.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from torch import Tensor

from . import _backends, _library
from ._checks import Checker

# In the order of the backward operators' results, and with their places among the arguments.
DIFFERENTIABLE = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
GRADIENT_PLACES = (0, 1, 2, 3, 4, 5, 6, 7, 10)
_POSITIONAL = 9


class Options(TypedDict, total=False):
    dt_limit: Sequence[float] | None
    initial_state: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None


def check_tensors(check: Checker, a: Any) -> None:
    check.required(x=a.x, dt=a.dt, A=a.A, B=a.B, C=a.C)
    check.floating(**{name: getattr(a, name) for name in DIFFERENTIABLE})


def run(
    check: Checker, operator: Callable[..., Any], a: Any, length: int, return_final_state: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Calls the backend that serves these checked arguments."""
    function = _backends.replacement(check.operator, a)
    if function is not None:
        check.offsets(a.cu_seqlens, length)
        keywords = {field: getattr(a, field) for field in a._fields[_POSITIONAL:]}
        result: Tensor | tuple[Tensor, Tensor] = function(
            *a[:_POSITIONAL], **keywords, return_final_state=return_final_state
        )
        return result

    y, final_state = _library.call(operator, *a)
    return (y, final_state) if return_final_state else y
