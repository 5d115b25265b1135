"""The fused operators of mixer.py in terms of the public ones.

This gives them their second and forward derivatives, and the count of the layer in parts. `a` has
a fused operator's arguments by name.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._core.flops import MultiplyAdds
from .causal_conv1d import causal_conv1d
from .chunk_scan import chunk_scan
from .products import dense_if_column
from .rms_norm import rms_norm
from .selective_scan import selective_scan
from .shapes import scan_multiply_adds


def _packing(a: Any) -> dict[str, Any]:
    return {"seq_idx": a.seq_idx, "cu_seqlens": a.cu_seqlens}


def _A(a: Any) -> Tensor:
    A: Tensor = -a.A_log.float().exp() if a.A is None else a.A
    return A


def _convolve(a: Any, x: Tensor, options: dict[str, Any]) -> Tensor:
    return causal_conv1d(x.mT, a.conv_weight.flatten(1), a.conv_bias, "silu", **options).mT


def _output(a: Any, y: Tensor) -> Tensor:
    return y if a.out_weight is None else F.linear(y, a.out_weight, a.out_bias)


def mamba_sizes(a: Any) -> tuple[int, int]:
    """The channels of the scan, and the size of each channel's state."""
    dim, states = (a.A_log if a.A is None else a.A).shape
    return dim, states


def reverse_direction(a: Any) -> Any:
    """BiMamba's arguments, with the parameters of its second direction in place of the first's."""
    return a._replace(
        **{name: getattr(a, f"{name}_b") for name in a._fields if f"{name}_b" in a._fields}
    )


def _mamba_direction(a: Any, reverse: bool) -> Tensor:
    A, options = _A(a), _packing(a) | {"reverse": reverse}
    x, z = a.projected.chunk(2, 2)
    x = _convolve(a, x, options)
    sizes = [a.dt_weight.shape[1], A.shape[1], A.shape[1]]
    low, B, C = F.linear(x, a.x_weight).split_with_sizes(sizes, 2)
    dt = F.linear(dense_if_column(low), a.dt_weight)
    y = selective_scan(x.mT, dt.mT, A, B.mT, C.mT, a.D, z.mT, a.dt_bias, True, **options)
    return y.mT


def mamba(a: Any) -> Tensor:
    return _output(a, _mamba_direction(a, False))


def bimamba(a: Any) -> Tensor:
    return _output(a, _mamba_direction(a, False) + _mamba_direction(reverse_direction(a), True))


def mamba2_sizes(a: Any) -> tuple[int, int, int]:
    """The heads, the channels of the scan, and the size of each channel's state."""
    heads, convolved = (a.A_log if a.A is None else a.A).shape[0], a.conv_weight.shape[0]
    dim = a.projected.shape[2] - convolved - heads
    return heads, dim, (convolved - dim) // (2 * a.groups)


def mamba2(a: Any) -> Tensor:
    heads, dim, states = mamba2_sizes(a)
    z, xBC, dt = a.projected.split([dim, a.conv_weight.shape[0], heads], 2)
    xBC = _convolve(a, xBC, _packing(a))
    x, B, C = xBC.split_with_sizes([dim, a.groups * states, a.groups * states], 2)
    B, C = (each.unflatten(2, (a.groups, states)) for each in (B, C))
    by_head = heads, dim // heads
    D = a.D if a.D is None or a.D.shape == (heads,) else a.D.reshape(by_head)
    gate = z.unflatten(2, by_head) if a.norm_weight is None else None
    inputs = x.unflatten(2, by_head), dt, _A(a), B, C, D, gate, a.dt_bias
    y = chunk_scan(*inputs, True, dt_limit=a.dt_limit, **_packing(a)).flatten(2)
    if a.norm_weight is not None:
        options = {"norm_before_gate": a.norm_before_gate, "group_size": dim // a.groups}
        y = rms_norm(y, a.norm_weight, None, a.eps, z=z, **options)
    return _output(a, y)


class Stage(NamedTuple):
    """One of the calls that follow each other in a layer."""

    multiply_adds: int  # This is for one token.
    parameters: Collection[str]
    is_linear: bool = False  # torch counts each of the two gradients of such a call by itself.


_SCAN_PARAMETERS = ("A", "A_log", "D", "dt_bias")


def _convolution(a: Any) -> Stage:
    return Stage(a.conv_weight.numel(), ("conv_weight", "conv_bias"))


def _linear(a: Any, name: str) -> Stage:
    weight = getattr(a, name, None)
    return Stage(0 if weight is None else weight.numel(), (name,), is_linear=True)


def _mamba_stages(a: Any) -> Sequence[Stage]:
    scan = Stage(scan_multiply_adds(*mamba_sizes(a)), _SCAN_PARAMETERS)
    return _convolution(a), _linear(a, "x_weight"), _linear(a, "dt_weight"), scan


def _reverse_stages(a: Any) -> Sequence[Stage]:
    stages = _mamba_stages(reverse_direction(a))
    return [each._replace(parameters=[f"{name}_b" for name in each.parameters]) for each in stages]


def _mamba2_stages(a: Any) -> Sequence[Stage]:
    _, dim, states = mamba2_sizes(a)
    scan = Stage(scan_multiply_adds(dim, states), _SCAN_PARAMETERS)
    return _convolution(a), scan, Stage(0, ("norm_weight",))


def _backward_cost(
    stages: Sequence[Stage], wanted: Collection[str], of_input: bool
) -> tuple[int, bool]:
    """One token's count, and whether the result of the stages needs a gradient."""
    total = 0
    for stage in stages:
        of_parameters = any(name in wanted for name in stage.parameters)
        of_result = of_input or of_parameters
        passes = of_input + of_parameters if stage.is_linear else 2 * of_result
        total += passes * stage.multiply_adds
        of_input = of_result
    return total, of_input


def _cost_of(*branches: Callable[[Any], Sequence[Stage]]) -> MultiplyAdds:
    """The counts that autograd's graph would get, with frozen parameters too.

    Each branch leads from `projected` to the output projection.
    """

    def tokens(a: Any) -> int:
        count: int = math.prod(a.projected.shape[:2])
        return count

    def forward(a: Any) -> int:
        stages = [stage for branch in branches for stage in branch(a)] + [_linear(a, "out_weight")]
        return tokens(a) * sum(stage.multiply_adds for stage in stages)

    def backward(a: Any, wanted: Collection[str]) -> int:
        costs = [_backward_cost(branch(a), wanted, "projected" in wanted) for branch in branches]
        of_mixed = any(of_result for _, of_result in costs)
        costs.append(_backward_cost([_linear(a, "out_weight")], wanted, of_mixed))
        return tokens(a) * sum(count for count, _ in costs)

    return MultiplyAdds(forward, backward)


MAMBA_COST = _cost_of(_mamba_stages)
BIMAMBA_COST = _cost_of(_mamba_stages, _reverse_stages)
MAMBA2_COST = _cost_of(_mamba2_stages)
