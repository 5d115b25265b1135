"""What only the layers of Mamba-1 and Mamba-2 share: a convolution, and fused operators."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._core.checkpointing import is_checkpointed
from .._core.torch_internals import own_children
from .._ops.mixer import FusedMixer
from ._cache import InferenceParams, StateShape, Step, at_least_float32, narrowed, widened
from ._cache_modes import CacheMode, is_prefill, is_step
from ._convolution import Called, is_depthwise
from ._mixer import Mixer
from ._mixer_cache import weight_of
from ._plain import is_plain, parameters_if_plain
from ._recurrences import FusedRecurrence
from ._rings import DeferringParams


def depthwise(dim: int, width: int, bias: bool, factory: dict[str, Any]) -> nn.Conv1d:
    return nn.Conv1d(dim, dim, width, padding=width - 1, groups=dim, bias=bias, **factory)


class _Act:
    """mamba_ssm's `act`, for subclasses. It is no child, and gives way to one of its name."""

    def __init__(self) -> None:
        self.silu = nn.SiLU()

    def __get__(self, layer: nn.Module | None, owner: Any = None) -> Any:
        return self.silu if layer is None else own_children(layer).get("act", self.silu)


class ConvMixer(Mixer):
    """A convolution and a scan between two projections. The convolution's state comes first."""

    conv1d: nn.Conv1d
    A_log: nn.Parameter
    act = _Act()
    _recurrence: ClassVar[FusedRecurrence]
    _argument_names: ClassVar[dict[str, str]] = {
        "x": "the input",
        "weight": "conv1d.weight",
        "bias": "conv1d.bias",
        "A": "-exp(A_log)",
        "group": "context_group",
        "state": "the cache",
    }

    def __init__(
        self, d_model: int, d_state: int, d_conv: int, expand: float, layer_idx: int | None
    ) -> None:
        super().__init__(d_model, layer_idx)
        self.d_state, self.d_conv, self.expand = d_state, d_conv, expand
        self.d_inner, self.activation = int(expand * d_model), "silu"
        if min(d_model, d_state, d_conv, self.d_inner) < 1:
            sizes = f"{d_model}, {d_state}, {d_conv} and {expand}"
            raise self._invalid(f"d_model, d_state, d_conv and expand must be positive: {sizes}")

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor, ...]:
        """Returns a zeroed `(conv_state, ssm_state)` with `batch_size` slots.

        By default `conv_state` has the weights' type, and `ssm_state` is float32. `max_seqlen` is
        not used.
        """
        weight = weight_of(self.conv1d, self.A_log)
        device, conv_dtype = self._device_of(weight), dtype or weight.dtype
        recent = torch.zeros(
            batch_size, self.d_conv, self._conv_channels(), dtype=conv_dtype, device=device
        )
        dtype = dtype or at_least_float32(weight.dtype)
        shapes = self._recurrence.state_shapes(*self._state_sizes())
        return recent.mT, *(recent.new_zeros(batch_size, *s.sizes, dtype=dtype) for s in shapes)

    def step(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        ssm_state: Tensor,
        *,
        state_indices: Tensor | None = None,
        dst_indices: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        checkpoint_offsets: Tensor | None = None,
        checkpoint_indices: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues from the cached states with any number of tokens, and updates them in place.

        `hidden_states` is `(batch, tokens, d_model)`, and the states come from
        `allocate_inference_cache`. `attention_mask` is `(batch, tokens)`, as in `forward`. The
        other keywords choose each row's slot in the states, as for `ssm_cuda.causal_conv1d_update`.

        Returns:
            `(output, conv_state, ssm_state)`.
        """
        keywords = {
            "state_indices": state_indices,
            "dst_indices": dst_indices,
            "has_initial_state": has_initial_state,
            "checkpoint_offsets": checkpoint_offsets,
            "checkpoint_indices": checkpoint_indices,
        }
        y = self._step(hidden_states, (conv_state, ssm_state), keywords, cu_seqlens, attention_mask)
        return y, conv_state, ssm_state

    def _state_shapes(self) -> Sequence[StateShape]:
        recent = StateShape("conv_state", "channels, d_conv", (self._conv_channels(), self.d_conv))
        return [recent, *super()._state_shapes()]

    def _with_needed_zeros(self, states: list[Any], x: Tensor, rows: int) -> list[Any]:
        """A convolution's state is made, since it gives its width."""
        for i, (name, _, sizes) in enumerate(self._state_shapes()):
            if name.startswith("conv_state") and states[i] is None:
                states[i] = x.new_zeros(rows, *sizes)
        return states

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

    def _fused_mix(
        self,
        projected: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        out_proj: nn.Module | None,
    ) -> tuple[Tensor, bool] | None:
        parameters = self._fused_parameters()
        if parameters is None:
            return None
        fused = self._fused_scan
        if torch.is_grad_enabled():
            narrow = [narrowed(value, projected) for value in parameters]
            weight, bias = self._fused_output(out_proj)
            y = fused.train(projected, narrow, weight, bias, seq_idx, cu_seqlens)
            if y is not None:
                return y, weight is not None
        y = fused.infer(projected, parameters, seq_idx, cu_seqlens)
        return None if y is None else (y, False)

    @property
    def _fused_scan(self) -> FusedMixer:
        return self._recurrence.fused

    def _fused_output(self, out_proj: nn.Module | None) -> tuple[Any, Any]:
        """The weight and the bias that the fused operator applies. Both are None if it cannot."""
        return parameters_if_plain(out_proj)

    def _fused_step(self, x: Tensor, params: InferenceParams | Step) -> Tensor | None:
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
        resumes = packing.get("has_initial_state")
        parameters = self._fused_parameters() if resumes is not None or x.shape[1] != 1 else None
        if parameters is None:
            return None
        resumes = x.new_ones(x.shape[0], dtype=torch.bool) if resumes is None else resumes
        return self._recurrence.fused.prefill(states, x, parameters, resumes)

    def _ring(self, params: DeferringParams, state: Tensor, x: Tensor) -> Sequence[Tensor] | None:
        """The ring of a model that can defer its writes."""
        return None

    def _conv_channels(self) -> int:
        raise NotImplementedError

    def _fused_parameters(self) -> tuple[Any, ...] | None:
        """The parameters for the recurrence's fused operator, or None if it cannot serve."""
        raise NotImplementedError

    def _A(self, x: Tensor, name: str = "A_log") -> Tensor:
        A_log = widened(getattr(self, name), x)
        # Offloading may have left it elsewhere, and the scan would refuse that too late.
        if A_log.device != x.device:
            raise self._invalid(f"{name} must be on {x.device} like the input, got {A_log.device}")
        return -A_log.exp()

    def _convolve(self, conv1d: nn.Conv1d, x: Tensor, mode: CacheMode) -> Tensor:
        if is_depthwise(conv1d):
            weight, bias = narrowed(conv1d.weight, x), narrowed(conv1d.bias, x)
            return mode.convolve(x, weight.squeeze(1), bias)
        return mode.call(Called(conv1d, self.d_conv, self._checker()), x)
