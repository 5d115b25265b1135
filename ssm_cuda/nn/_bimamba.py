"""The bidirectional layer of Vim, with its arguments and parameter names."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn

from .._ops.mixer import BIMAMBA, FusedMixer
from ._cache import Source, StateShape, narrowed
from ._cache_modes import uncached_mode
from ._initialization import empty_parameter
from ._mamba import FORWARD, Direction, Mamba

_BACKWARD = Direction("conv1d_b", "x_proj_b", "dt_proj_b", "A_b_log", "D_b")


class BiMamba(Mamba):
    """Two convolutions and scans between one pair of projections. The second pair runs backwards.

    It is Vim's layer with `bimamba_type="v2"`, and takes the arguments of `Mamba` too. Each output
    depends on the whole sequence, so it has no `step` and takes no `inference_params`. Its states
    are `(conv_state, ssm_state, conv_state_b, ssm_state_b)`. The last two enter after the last
    token, and leave before the first.

    Args:
        bimamba_type: Only "v2" is taken.
        if_divide_out: Whether the two directions are averaged, and not added. Vim's models pass
            True, and VideoMamba's add.
        init_layer_scale: If given, the initial value of `gamma`, which scales each output feature.
    """

    _directions = FORWARD, _BACKWARD
    _is_causal: ClassVar[bool] = False

    def __init__(
        self,
        d_model: int,
        *args: Any,
        bimamba_type: str = "v2",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(d_model, *args, **options)
        if bimamba_type != "v2":
            raise self._invalid(f'bimamba_type must be "v2", got {bimamba_type!r}')
        self.bimamba_type, self.if_divide_out = bimamba_type, if_divide_out
        self.init_layer_scale = init_layer_scale
        if init_layer_scale is not None:
            weight = self.out_proj.weight
            self.gamma = empty_parameter(d_model, device=weight.device, dtype=weight.dtype)
            torch.nn.init.constant_(self.gamma, init_layer_scale)

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new layer gets from the same seed."""
        super().reset_parameters()
        if self.init_layer_scale is not None:
            torch.nn.init.constant_(self.gamma, self.init_layer_scale)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor, ...]:
        """Returns the four states as zeros, for `initial_state`."""
        forward = super().allocate_inference_cache(batch_size, max_seqlen, dtype)
        return *forward, *map(torch.zeros_like, forward)

    def step(self, *args: Any, **options: Any) -> NoReturn:
        """Raises a ValueError."""
        self._mix_with_cache()

    def _mix_with_cache(self, *args: Any) -> NoReturn:  # type: ignore[override]
        raise self._invalid(
            "a later token changes every earlier output, so there is no step or inference_params"
        )

    def _state_shapes(self) -> Sequence[StateShape]:
        forward = super()._state_shapes()
        return [*forward, *(shape._replace(name=f"{shape.name}_b") for shape in forward)]

    def _fused_mix(
        self,
        projected: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        out_proj: nn.Module | None,
    ) -> tuple[Tensor, bool] | None:
        result = super()._fused_mix(projected, seq_idx, cu_seqlens, out_proj)
        if result is None or result[1] or not self.if_divide_out:
            return result
        return result[0] / 2, False

    @property
    def _fused_scan(self) -> FusedMixer:
        return BIMAMBA

    def _fused_parameters(self) -> tuple[Any, ...] | None:
        forward, backward = self._parameters_of(FORWARD), self._parameters_of(_BACKWARD)
        return None if forward is None or backward is None else forward + backward

    def _fused_output(self, out_proj: nn.Module | None) -> tuple[Any, Any]:
        """Halving the weight spares training two passes over the activations."""
        weight, bias = super()._fused_output(out_proj)
        return weight / 2 if self.if_divide_out and weight is not None else weight, bias

    def _compute(self, x: Tensor, source: Source, *others: Any) -> Tensor:  # type: ignore[override]
        y = super()._compute(x, source, *others)
        return y if self.init_layer_scale is None else y * narrowed(self.gamma, y)

    def _mix_directions(
        self, projected: Tensor, states: Sequence[Any] | None, options: dict[str, Any], group: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        forward = uncached_mode(states and states[:2], options, group)
        backward = uncached_mode(states and states[2:], options | {"reverse": True}, group)
        y = self._mix_in_parts(projected, forward)
        y = y + self._mix_in_parts(projected, backward, _BACKWARD)
        return y / 2 if self.if_divide_out else y, [*forward.states, *backward.states]
