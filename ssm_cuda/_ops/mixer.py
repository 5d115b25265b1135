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
from .selective_scan import TILE_STEPS, checkpoint_floats

_AUTOCAST = ("x_weight", "dt_weight", "out_weight", "out_bias")
# The saved matrices have a row for each token, in the order of the batch.
_AXES = Axes(
    {"projected out": "batch length width", "seq_idx selected scanned": "batch other"},
    dropped=["checkpoints"],
)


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
        dim: Gives the number of the scan's channels.
        saved: Gives empty tensors for what only this model's forward pass saves.
        parts: The layer as public operators.
        stages: What those operators cost.
        options: The defaults of the arguments that follow `cu_seqlens`.
    """

    def __init__(
        self,
        name: str,
        dim: Callable[[Any], int],
        saved: Callable[[Any], Sequence[Tensor]],
        parts: Callable[[Any], Tensor],
        stages: Callable[[Any], Sequence[mixer_parts.Stage]],
        options: Sequence[Any] = (),
    ) -> None:
        def shapes(a: Any) -> tuple[Tensor, ...]:
            width = dim(a) if a.out_weight is None else a.out_weight.shape[0]
            out = a.projected.new_empty(*a.projected.shape[:2], width)
            if a.A_log is None:
                return out, out.new_empty(0, dtype=torch.float32), *saved(a)
            return out, torch.empty_like(a.A_log, dtype=torch.float32), *saved(a)

        def plain(*args: Any) -> Tensor:
            return parts(self._scan.schema.Arguments(*args))

        self._options = options
        cost = mixer_parts.cost_of(stages)
        self._scan: Operator = Operator(name, shapes, cost, _AXES, plain=plain)
        self._step = Operator(f"{name}_step", shapes, cost, is_traced=False)
        self._prefill = Operator(f"{name}_prefill", shapes, cost, is_traced=False)
        if optional_schema(f"{name}_deferred_step"):
            self._deferred_step = Operator(f"{name}_deferred_step", shapes, cost, is_traced=False)

    def train(
        self, projected: Tensor, parameters: Sequence[Any], out_weight: Tensor | None,
        out_bias: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None, *options: Any,
    ) -> Tensor | None:  # fmt: skip
        """The layer's output, if the call will be differentiated by the native kernels.

        Without `out_weight`, it is the input of the output projection.
        """
        last = options or self._options
        args = projected, *parameters, out_weight, out_bias, seq_idx, cu_seqlens, *last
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
        cu_seqlens: Tensor | None, *options: Any,
    ) -> Tensor | None:  # fmt: skip
        """The input of the output projection, for a call without a gradient."""
        args = projected, *parameters, None, None, seq_idx, cu_seqlens, *(options or self._options)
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


def _per_token(a: Any, width: int) -> Tensor:
    batch, length, _ = a.projected.shape
    matrix: Tensor = a.projected.new_empty(batch * length, width)
    return matrix


def _saved_by_mamba(a: Any) -> tuple[Tensor, Tensor]:
    """It keeps the checkpoints where `keeps_checkpoints` of csrc/params/mixer.h does."""
    batch, length, _ = a.projected.shape
    dim, states = mixer_parts.mamba_sizes(a)
    is_kept = states * torch.float32.itemsize <= TILE_STEPS * a.projected.dtype.itemsize
    floats = checkpoint_floats(batch, dim, length, states) if is_kept else 0
    return _per_token(a, a.x_weight.shape[0]), a.projected.new_empty(floats, dtype=torch.float32)


def _mamba2_dim(a: Any) -> int:
    return mixer_parts.mamba2_sizes(a)[1]


def _saved_by_mamba2(a: Any) -> tuple[Tensor]:
    is_kept = a.norm_weight is not None or a.out_weight is not None
    return (_per_token(a, _mamba2_dim(a) if is_kept else 0),)


MAMBA = FusedMixer(
    "_mamba_mixer",
    lambda a: mixer_parts.mamba_sizes(a)[0],
    _saved_by_mamba,
    mixer_parts.mamba,
    mixer_parts.mamba_stages,
    options=[False],  # It is `reverse`.
)
MAMBA2 = FusedMixer(
    "_mamba2_mixer", _mamba2_dim, _saved_by_mamba2, mixer_parts.mamba2, mixer_parts.mamba2_stages
)
