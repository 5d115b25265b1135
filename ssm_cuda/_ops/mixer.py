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
from .._core.flops import MultiplyAdds
from .._core.operator import Operator
from .._core.schema import optional_schema
from . import mixer_parts
from .selective_scan import TILE_STEPS, checkpoint_floats

_MATRICES = ("x_weight", "dt_weight", "x_weight_b", "dt_weight_b", "out_weight", "out_bias")
# The saved matrices have a row for each token, in the order of the batch.
_AXES = Axes(
    {
        "projected out": "batch length width",
        "seq_idx selected selected_b mixed scanned": "batch other",
    },
    dropped=["checkpoints", "checkpoints_b"],
)


def _cast(operator: Operator, x: Tensor, args: Sequence[Any]) -> Sequence[Any]:
    """Under autocast, it gives the matrices the type of the activations."""
    if not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return args
    return [
        value.to(x.dtype) if name in _MATRICES and value is not None else value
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
        saved: Gives empty tensors for what the forward pass saves.
        parts: The layer as public operators.
        cost: What those operators cost.
    """

    def __init__(
        self,
        name: str,
        dim: Callable[[Any], int],
        saved: Callable[[Any], Sequence[Tensor]],
        parts: Callable[[Any], Tensor],
        cost: MultiplyAdds,
    ) -> None:
        def shapes(a: Any) -> tuple[Tensor, ...]:
            width = dim(a) if a.out_weight is None else a.out_weight.shape[0]
            return a.projected.new_empty(*a.projected.shape[:2], width), *saved(a)

        def plain(*args: Any) -> Tensor:
            return parts(self._scan.schema.Arguments(*args))

        self._scan: Operator = Operator(name, shapes, cost, _AXES, plain=plain)
        if optional_schema(f"{name}_step"):
            self._step = Operator(f"{name}_step", shapes, cost, is_traced=False)
            self._prefill = Operator(f"{name}_prefill", shapes, cost, is_traced=False)
        if optional_schema(f"{name}_deferred_step"):
            self._deferred_step = Operator(f"{name}_deferred_step", shapes, cost, is_traced=False)

    def train(
        self, projected: Tensor, parameters: Sequence[Any], out_weight: Tensor | None,
        out_bias: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None,
    ) -> Tensor | None:  # fmt: skip
        """The layer's output, if the call will be differentiated by the native kernels.

        Without `out_weight`, it is the input of the output projection.
        """
        args = projected, *parameters, out_weight, out_bias, seq_idx, cu_seqlens
        # An exported graph has public operators only.
        is_traced = torch_internals.is_exporting() or torch.jit.is_tracing() or projected.is_meta
        if is_traced or autocast_dtype(projected) not in (None, projected.dtype):
            return None
        if not is_compiling() and self._scan.survey(args):
            return self._scan.run(_cast(self._scan, projected, args), needs_gradient=True)
        # A survey covers only plain eager calls. Compiled and transformed ones are dispatched.
        is_served = (
            torch.is_grad_enabled()
            and any(isinstance(value, Tensor) and value.requires_grad for value in args)
            and backends.get_backend() == "native"
            and self._scan.is_native(args)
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


def _per_token(a: Any, width: int) -> Tensor:
    batch, length, _ = a.projected.shape
    matrix: Tensor = a.projected.new_empty(batch * length, width)
    return matrix


def _floats(a: Any, count: int) -> Tensor:
    floats: Tensor = a.projected.new_empty(count, dtype=torch.float32)
    return floats


def _made_A(a: Any) -> Tensor:
    if a.A_log is None:
        return _floats(a, 0)
    return torch.empty_like(a.A_log, dtype=torch.float32)


def _mamba_dim(a: Any) -> int:
    return mixer_parts.mamba_sizes(a)[0]


def _saved_by_mamba(a: Any) -> Sequence[Tensor]:
    """It keeps the checkpoints where `keeps_checkpoints` of csrc/params/mixer.h does."""
    batch, length, _ = a.projected.shape
    dim, states = mixer_parts.mamba_sizes(a)
    is_kept = states * torch.float32.itemsize <= TILE_STEPS * a.projected.dtype.itemsize
    floats = checkpoint_floats(batch, dim, length, states) if is_kept else 0
    return _made_A(a), _per_token(a, a.x_weight.shape[0]), _floats(a, floats)


def _saved_by_bimamba(a: Any) -> Sequence[Tensor]:
    mixed = _per_token(a, 0 if a.out_weight is None else _mamba_dim(a))
    return *_saved_by_mamba(a), *_saved_by_mamba(mixer_parts.reverse_direction(a)), mixed


def _mamba2_dim(a: Any) -> int:
    return mixer_parts.mamba2_sizes(a)[1]


def _saved_by_mamba2(a: Any) -> Sequence[Tensor]:
    is_kept = a.norm_weight is not None or a.out_weight is not None
    return _made_A(a), _per_token(a, _mamba2_dim(a) if is_kept else 0)


MAMBA = FusedMixer(
    "_mamba_mixer", _mamba_dim, _saved_by_mamba, mixer_parts.mamba, mixer_parts.MAMBA_COST
)
BIMAMBA = FusedMixer(
    "_bimamba_mixer", _mamba_dim, _saved_by_bimamba, mixer_parts.bimamba, mixer_parts.BIMAMBA_COST
)
MAMBA2 = FusedMixer(
    "_mamba2_mixer", _mamba2_dim, _saved_by_mamba2, mixer_parts.mamba2, mixer_parts.MAMBA2_COST
)
