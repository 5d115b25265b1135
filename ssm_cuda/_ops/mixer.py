"""All of a Mamba layer after its input projection, as one operator (csrc/ops/mixer.h).

It costs the host one call in place of many views and small operators, and in training it saves
little. For a call that it does not serve, the caller puts the layer together from the public
operators.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core import backends, torch_internals
from .._core.batching import Axes
from .._core.dtypes import autocast_dtype
from .._core.operator import Operator
from .._core.schema import optional_schema
from . import mixer_parts

_AUTOCAST = ("x_weight", "dt_weight", "out_weight", "out_bias")
# The saved tensor has a row for each token, in the order of the batch.
_AXES = Axes({"projected out": "batch length width", "seq_idx selected scanned": "batch other"})


def _cast(operator: Operator, x: Tensor, args: Sequence[Any]) -> Sequence[Any]:
    """Under autocast, it gives the matrices the type of the activations."""
    if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return args
    return [
        value.to(x.dtype) if name in _AUTOCAST and value is not None else value
        for name, value in zip(operator.schema.names, args, strict=True)
    ]


def _saves_host_time(operator: Operator, x: Tensor, args: Sequence[Any]) -> bool:
    """Without a gradient that is its only gain, so tracers see the public operators."""
    if is_compiling() or torch_internals.count_dispatch_modes() or x.is_meta:
        return False
    return operator.survey(args) is False


class FusedMixer:
    """`parameters` are the arguments of the schema between `projected` and `out_weight`.

    Args:
        saved_width: Gives the width of the one tensor that the forward pass saves.
        parts: The layer as public operators.
        stages: What those operators cost.
    """

    def __init__(
        self,
        name: str,
        saved_width: Callable[[Any], int],
        parts: Callable[[Any], Tensor],
        stages: Callable[[Any], Sequence[mixer_parts.Stage]],
    ) -> None:
        def shapes(a: Any) -> tuple[Tensor, Tensor]:
            batch, length, _ = a.projected.shape
            out = a.projected.new_empty(batch, length, a.out_weight.shape[0])
            return out, out.new_empty(batch * length, saved_width(a))

        def plain(*args: Any) -> Tensor:
            return parts(self._scan.schema.Arguments(*args))

        cost = mixer_parts.cost_of(stages)
        self._scan: Operator = Operator(name, shapes, cost, _AXES, plain=plain)
        self._step = Operator(f"{name}_step", shapes, cost, is_traced=False)
        self._prefill = Operator(f"{name}_prefill", shapes, cost, is_traced=False)
        if optional_schema(f"{name}_deferred_step"):
            self._deferred_step = Operator(f"{name}_deferred_step", shapes, cost, is_traced=False)

    def train(
        self, projected: Tensor, parameters: Sequence[Any], out_weight: Tensor,
        out_bias: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None,
    ) -> Tensor | None:  # fmt: skip
        """The layer's output, if the call will be differentiated by the native kernels."""
        args = projected, *parameters, out_weight, out_bias, seq_idx, cu_seqlens
        is_served = (
            torch.is_grad_enabled()
            and any(isinstance(value, Tensor) and value.requires_grad for value in args)
            and not torch_internals.is_exporting()  # An exported graph has public operators only.
            and not torch.jit.is_tracing()
            and not projected.is_meta
            and backends.get_backend() == "native"
            and self._scan.is_native(args)
            and autocast_dtype(projected) in (None, projected.dtype)
        )
        return self._scan(*_cast(self._scan, projected, args)) if is_served else None

    def infer(
        self, projected: Tensor, parameters: Sequence[Any], seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> Tensor | None:  # fmt: skip
        """The input of the output projection, for a call without a gradient."""
        args = projected, *parameters, None, None, seq_idx, cu_seqlens
        if not _saves_host_time(self._scan, projected, args):
            return None
        return self._scan.run(_cast(self._scan, projected, args), needs_gradient=False)

    def serves_step(
        self, states: Sequence[Tensor], x: Tensor, parameters: Sequence[Any], indices: Sequence[Any]
    ) -> bool:
        """`x` is the layer's input, and `indices` are state_indices and dst_indices."""
        return _saves_host_time(self._step, x, (*states, x, *parameters, *indices))

    def step(
        self, states: Sequence[Tensor], projected: Tensor, parameters: Sequence[Any],
        indices: Sequence[Any],
    ) -> Tensor:  # fmt: skip
        """`infer` from the convolution's and the scan's pools, which it advances."""
        args = *states, projected, *parameters, *indices
        return self._step.run(_cast(self._step, projected, args), needs_gradient=False)

    def prefill(
        self, states: Sequence[Tensor], projected: Tensor, parameters: Sequence[Any],
        has_initial_state: Tensor,
    ) -> Tensor | None:  # fmt: skip
        """`infer` on the first slots of the pools, with the scan's kernels."""
        args = *states, projected, *parameters, has_initial_state
        if not _saves_host_time(self._prefill, projected, args):
            return None
        return self._prefill.run(_cast(self._prefill, projected, args), needs_gradient=False)

    def deferred_step(
        self, states: Sequence[Tensor], ring: Sequence[Tensor], projected: Tensor,
        parameters: Sequence[Any], positions: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """`step` with deferred writes, which only Mamba-2 has."""
        args = *states, *ring, projected, *parameters, positions
        return self._deferred_step.run(args, needs_gradient=False)


MAMBA = FusedMixer(
    "_mamba_mixer", lambda a: a.x_weight.shape[0], mixer_parts.mamba, mixer_parts.mamba_stages
)
MAMBA2 = FusedMixer(
    "_mamba2_mixer", lambda a: a.out_weight.shape[1], mixer_parts.mamba2, mixer_parts.mamba2_stages
)
