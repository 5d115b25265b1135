"""Tells `torch.utils.flop_counter` what an operator costs. docs/operators.md has the convention."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from .schema import Schema, optional_schema


class MultiplyAdds(NamedTuple):
    """Each function takes the arguments as attributes, and counts one pass.

    `backward` also takes the names of the wanted gradients. By default it is twice `forward`.
    """

    forward: Callable[[Any], int]
    backward: Callable[[Any, Collection[str]], int] | None = None


ELEMENTWISE = MultiplyAdds(lambda a: 0)


def _register(schema: Schema, count: Callable[[Any], int]) -> None:
    def formula(*args: Any, **unused: Any) -> int:
        # The formula serves every overload, and the one that writes `out` has that argument last.
        return 2 * count(schema.Arguments(*args[: len(schema.names)]))

    register_flop_formula(getattr(torch.ops.ssm_cuda, schema.base_name), get_raw=True)(formula)


def register(schema: Schema, counts: MultiplyAdds) -> None:
    """Registers the operator, and those of its two passes in training if it has them."""
    _register(schema, counts.forward)
    if forward := optional_schema(schema.name_of_pass("forward")):
        _register(forward, counts.forward)
    if backward := optional_schema(schema.name_of_pass("backward")):

        def count(a: Any) -> int:
            if counts.backward is None:
                return 2 * counts.forward(a)
            return counts.backward(a, backward.wanted(a.output_mask))

        _register(backward, count)
