"""A mixer's linear layers in a decoding step."""

from typing import Any

from torch import Tensor, nn

from ..._ops import few_rows
from ...nn._plain import is_plain, weight_and_bias


class _Linear:
    """Stands in for a plain `nn.Linear`. A module would cost a step more to make and to call."""

    def __init__(self, linear: nn.Module) -> None:
        self.weight, self.bias = weight_and_bias(linear)

    def __call__(self, x: Tensor) -> Tensor:
        return few_rows.linear(x, self.weight, self.bias)


def stand_ins(children: dict[str, Any], hidden_states: Tensor) -> dict[str, Any]:
    """What takes the place of each plain linear child, if this call suits the kernel."""
    if not few_rows.suits_kernel(hidden_states):
        return {}
    return {name: _Linear(child) for name, child in children.items() if is_plain(child, nn.Linear)}
