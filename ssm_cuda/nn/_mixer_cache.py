"""What a Mamba layer does with its cache."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._core.dtypes import ALL_FLOATS
from ._cache import (
    Cache,
    InferenceParams,
    Recurrent,
    StateShape,
    Step,
    is_traced_for_gradients,
)
from ._cache_modes import CacheMode, InPlace, OnCopies
from ._norm import RMSNorm
from ._plain import is_plain
from ._recurrences import Recurrence


class CachedMixer(Recurrent):
    """The part of `Mixer` that keeps states in place. `x` is the result of `in_proj` throughout."""

    _recurrence: ClassVar[Recurrence]

    def _get_states_from_cache(
        self, inference_params: InferenceParams, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, ...]:
        """The layer's states, made on first use. Subclasses written for mamba_ssm call this."""
        key, states = self._cache_key(), inference_params.key_value_memory_dict
        if key not in states:
            states[key] = self.allocate_inference_cache(batch_size, inference_params.max_seqlen)
        elif initialize_states:
            for state in states[key]:
                state.zero_()
        return tuple(states[key])

    def _state_shapes(self) -> Sequence[StateShape]:
        return self._recurrence.state_shapes(*self._state_sizes())

    def _mix_with_cache(
        self,
        x: Tensor,
        params: InferenceParams | Step,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
    ) -> Tensor:
        """Returns the input of `out_proj`."""
        is_eager_inference = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        may_fuse = is_eager_inference and seq_idx is None and cu_seqlens is None
        if may_fuse and (y := self._fused_step(x, params)) is not None:
            return y
        rows = self._count_rows(x, cu_seqlens)
        if isinstance(params, Step) and params.slots:
            return self._run_on_pools(x, params, cu_seqlens)
        cache = self._open_cache(params, x, rows)
        packing = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        if seq_idx is not None or is_traced_for_gradients() or self._needs_copies(cache, x):
            copies = OnCopies(cache.read(x), packing)
            y = self._mix_in_parts(x, copies)
            cache.write(*copies.states)
        else:
            if cache.seqlen_offset == 0:
                packing["has_initial_state"] = x.new_zeros(rows, dtype=torch.bool)
            # The updates use the first slots by default.
            states = cache.states if isinstance(params, Step) else cache.views()
            y = self._fused_prefill(x, states, packing) if may_fuse else None
            if y is None:
                y = self._mix_in_parts(x, InPlace(states, packing))
        self._close_cache(params, cache)
        return y

    def _count_rows(self, x: Tensor, cu_seqlens: Tensor | None) -> int:
        """How many states the call has."""
        if cu_seqlens is None:
            return x.shape[0]
        self._checker().rows(x, cu_seqlens=cu_seqlens)
        return cu_seqlens.shape[0] - 1

    def _run_on_pools(self, x: Tensor, step: Step, cu_seqlens: Tensor | None) -> Tensor:
        cache = self._open_cache(step, x, None)
        keywords = step.slots | {"cu_seqlens": cu_seqlens}
        self._check_slots(x, step, keywords)
        if self._needs_gradient(x, *step.states):
            raise RuntimeError(
                f"{type(self).__name__}: a step with {' and '.join(step.slots)} works in place and "
                "has no derivative. Call it under torch.no_grad()."
            )
        if not self._needs_copies(cache, x):
            return self._mix_in_parts(x, InPlace(step.states, keywords))
        pools = [Cache([state], 0, state.shape[0], 1) for state in step.states]
        copies = [pool.read(x)[0] for pool in pools]
        y = self._mix_in_parts(x, InPlace(copies, keywords))
        for pool, state, after in zip(pools, step.states, copies, strict=True):
            # The slots that were not written keep the precision of a float64 pool.
            pool.write(torch.where(after == state.to(after.dtype), state, after))
        return y

    def _check_slots(self, x: Tensor, step: Step, keywords: dict[str, Any]) -> None:
        """Refuses what the layer's operators would not, or would refuse after a write."""
        raise NotImplementedError

    def _needs_copies(self, cache: Cache, x: Tensor, *others: Tensor) -> bool:
        """A hook or an adapter may bring a gradient that no parameter shows."""
        return super()._needs_copies(cache, x, *others) or (
            torch.is_grad_enabled() and not all(_is_built_in(child) for child in self.children())
        )

    def _fused_step(self, x: Tensor, params: InferenceParams | Step) -> Tensor | None:
        """A decoding step, if the model has one operator that can serve."""
        return None

    def _fused_prefill(
        self, x: Tensor, states: Sequence[Tensor], packing: dict[str, Any]
    ) -> Tensor | None:
        """The same for the scan of whole rows."""
        return None

    def _state_sizes(self) -> tuple[int, ...]:
        """What the recurrence makes the shapes of its states from."""
        raise NotImplementedError

    def _mix_in_parts(self, projected: Tensor, mode: CacheMode) -> Tensor:
        """From the result of `in_proj` to the input of `out_proj`, by the public operators."""
        raise NotImplementedError


def weight_of(child: nn.Module, otherwise: Tensor) -> Tensor:
    """It gives a cache its type and device. A wrapper or a quantised child has no such `weight`."""
    return next((each for each in child.parameters() if each.dtype in ALL_FLOATS), otherwise)


def _is_built_in(child: nn.Module) -> bool:
    return any(is_plain(child, kind) for kind in (nn.Linear, nn.Conv1d, RMSNorm))
