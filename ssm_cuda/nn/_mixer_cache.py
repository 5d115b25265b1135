"""What a Mamba layer does with its cache."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._core.checkpointing import is_checkpointed
from ._cache import (
    Cache,
    InferenceParams,
    Recurrent,
    StateShape,
    Step,
    at_least_float32,
    is_traced_for_gradients,
)
from ._cache_modes import CacheMode, InPlace, OnCopies, is_prefill, is_step
from ._norm import RMSNorm
from ._plain import is_plain
from ._recurrences import Recurrence
from ._rings import DeferringParams


class CachedMixer(Recurrent):
    """The part of `Mixer` that keeps states in place. `x` is the result of `in_proj` throughout."""

    conv1d: nn.Conv1d
    A_log: nn.Parameter
    d_conv: int
    _recurrence: ClassVar[Recurrence]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor, ...]:
        """Returns a zeroed `(conv_state, ssm_state)` with `batch_size` slots.

        By default `conv_state` has the weights' type, and `ssm_state` is float32. `max_seqlen` is
        not used.
        """
        # A wrapper around the convolution need not have a `weight`.
        weights = [each for each in self.conv1d.parameters() if each.is_floating_point()]
        weight = weights[0] if weights else self.A_log
        device, conv_dtype = self._device_of(weight), dtype or weight.dtype
        recent = torch.zeros(
            batch_size, self.d_conv, self._conv_channels(), dtype=conv_dtype, device=device
        )
        dtype = dtype or at_least_float32(weight.dtype)
        shapes = self._recurrence.state_shapes(*self._state_sizes())
        return recent.mT, *(recent.new_zeros(batch_size, *s.sizes, dtype=dtype) for s in shapes)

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
        recent = StateShape("conv_state", "channels, d_conv", (self._conv_channels(), self.d_conv))
        return [recent, *self._recurrence.state_shapes(*self._state_sizes())]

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

    def _check_states(self, x: Tensor, states: Sequence[Tensor]) -> None:
        """The convolution's state changes first, so this covers all that the scan would refuse."""
        conv_state, *others = states
        kept = conv_state.shape[-1] if getattr(conv_state, "ndim", 0) == 3 else self.d_conv
        axes = "channels, recent inputs"
        self._check_state("conv_state", conv_state, x, axes, self._conv_channels(), kept)
        shapes = self._recurrence.state_shapes(*self._state_sizes())
        for state, (name, axes, sizes) in zip(others, shapes, strict=True):
            self._check_state(name, state, x, axes, *sizes)
            if state is conv_state:
                raise self._invalid(f"conv_state and {name} must be two tensors, got the same one")

    def _check_slots(self, x: Tensor, step: Step, keywords: dict[str, Any]) -> None:
        """Refuses the slots that the convolution's kernel would take, or would see too late."""
        conv_state, ssm_state = step.states
        may_keep_each = is_prefill(step.slots) and "dst_indices" in step.slots
        is_smaller = ssm_state.shape[0] < conv_state.shape[0]
        if may_keep_each or is_smaller or not is_plain(self.conv1d, nn.Conv1d):
            self._checker().rows(x, state=ssm_state, **keywords)

    def _needs_copies(self, cache: Cache, x: Tensor, *others: Tensor) -> bool:
        """A hook or an adapter may bring a gradient that no parameter shows."""
        return super()._needs_copies(cache, x, *others) or (
            torch.is_grad_enabled() and not all(_is_built_in(child) for child in self.children())
        )

    def _fused_step(self, x: Tensor, params: InferenceParams | Step) -> Tensor | None:
        """A decoding step as one operator, or None for any other call with a cache."""
        if isinstance(params, Step):
            states, slots = params.states, params.slots
        elif params.seqlen_offset != 0 and params.batch_size_offset == 0:
            states, slots = params.key_value_memory_dict.get(self.layer_idx, ()), {}
        else:
            return None
        is_usual = len(states) == 2 and is_step(x, slots) and not is_checkpointed()
        parameters = self._fused_parameters() if is_usual else None
        fused = self._recurrence.fused
        indices = slots.get("state_indices"), slots.get("dst_indices")
        if parameters is None or not fused.serves_step(states, x, parameters, indices):
            return None
        if isinstance(params, DeferringParams) and (ring := self._ring(params, states[1], x)):
            return fused.deferred_step(states, ring, x, parameters, params.positions)
        try:
            return fused.step(states, x, parameters, indices)
        except (TypeError, ValueError):
            # The operator has changed nothing. If the cache is at fault, these checks say more.
            self._open_cache(params, x, None if slots else x.shape[0])
            raise

    def _fused_prefill(
        self, x: Tensor, states: Sequence[Tensor], packing: dict[str, Any]
    ) -> Tensor | None:
        """The scan of whole rows as one operator, if that can serve."""
        resumes = packing.get("has_initial_state")
        parameters = self._fused_parameters() if resumes is not None or x.shape[1] != 1 else None
        if parameters is None:
            return None
        resumes = x.new_ones(x.shape[0], dtype=torch.bool) if resumes is None else resumes
        return self._recurrence.fused.prefill(states, x, parameters, resumes)

    def _ring(self, params: DeferringParams, state: Tensor, x: Tensor) -> Sequence[Tensor] | None:
        """The ring of a model that can defer its writes."""
        return None

    def _state_sizes(self) -> tuple[int, ...]:
        """What the recurrence makes the shapes of its states from."""
        raise NotImplementedError

    def _conv_channels(self) -> int:
        raise NotImplementedError

    def _fused_parameters(self) -> tuple[Any, ...] | None:
        """The parameters for the recurrence's fused operator, or None if it cannot serve."""
        raise NotImplementedError

    def _mix_in_parts(self, projected: Tensor, mode: CacheMode) -> Tensor:
        """From the result of `in_proj` to the input of `out_proj`, by the public operators."""
        raise NotImplementedError


def _is_built_in(child: nn.Module) -> bool:
    return any(is_plain(child, kind) for kind in (nn.Linear, nn.Conv1d, RMSNorm))
