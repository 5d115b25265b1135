"""The layer of Mamba-1, with mamba_ssm's arguments and parameter names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._ops import few_rows
from .._ops.products import dense_if_column
from ._cache import InferenceParams, Output, narrowed, takes_steps
from ._cache_modes import CacheMode
from ._conv_mixer import ConvMixer, depthwise
from ._convolution import is_depthwise
from ._initialization import DtRange, empty_parameter, fill, keep_initialization, reset_children
from ._mixer import NO_GROUP
from ._plain import attributes, call_linear, is_plain, weight_and_bias
from ._recurrences import SelectiveRecurrence


@dataclass(frozen=True)
class _DtInitialization:
    """Gives `dt_proj` its initial values."""

    is_random: bool
    scale: float
    dt_range: DtRange

    def __call__(self, dt_proj: nn.Linear) -> None:
        size = self.scale * dt_proj.in_features**-0.5
        if self.is_random:
            nn.init.uniform_(dt_proj.weight, -size, size)
        else:
            nn.init.constant_(dt_proj.weight, size)
        self.dt_range.draw_bias(dt_proj.bias, "_no_reinit")


class Direction(NamedTuple):
    """The names of the children and parameters that scan the sequence in one direction."""

    conv1d: str = "conv1d"
    x_proj: str = "x_proj"
    dt_proj: str = "dt_proj"
    A_log: str = "A_log"
    D: str = "D"


FORWARD = Direction()


class Mamba(ConvMixer):
    """The layer of Mamba-1.

    Args:
        d_model: The width of the input and the output.
        d_state: The size of each channel's state.
        d_conv: The width of the convolution.
        expand: There are `expand * d_model` channels.
        dt_rank: The rank of the projection to `dt`. "auto" is `d_model / 16`, rounded up.
        dt_min, dt_max, dt_init_floor: The initial `dt` is log-uniform between the first two, and
            at least the third.
        dt_init: The weights of `dt_proj` start "random" or "constant".
        dt_scale: It scales those initial weights, whose size is `dt_scale / sqrt(dt_rank)`.
        conv_bias, bias: Whether the convolution has a bias, and whether `in_proj` and `out_proj`
            do.
        use_fast_path: Whether to run all that follows `in_proj` as one operator where it can. That
            costs the host less, and saves memory in training by computing some things again.
        layer_idx: The key of this layer's states in `inference_params`.
        context_group: A process group. Each rank then passes its shard of the sequence, as for
            `ssm_cuda.distributed`.
    """

    dt_proj: nn.Linear
    _recurrence = SelectiveRecurrence()
    _directions: tuple[Direction, ...] = (FORWARD,)
    # A layer that 0.1.0 pickled has none of its own.
    _dt_initialization = _DtInitialization(is_random=True, scale=1.0, dt_range=DtRange())

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        context_group: Any = NO_GROUP,
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, layer_idx)
        self.context_group = context_group
        rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        if isinstance(rank, str) or rank < 1:
            raise self._invalid(f'dt_rank must be "auto" or positive, got {dt_rank!r}')
        if dt_init not in ("random", "constant"):
            raise self._invalid(f'dt_init must be "random" or "constant", got {dt_init!r}')
        self.dt_rank, self.use_fast_path = rank, use_fast_path
        dt_range = DtRange(dt_min, dt_max, dt_init_floor)
        self._dt_initialization = _DtInitialization(dt_init == "random", dt_scale, dt_range)
        dim = self.d_inner

        # Random numbers are drawn in mamba_ssm's order, so a seed gives the same weights.
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * dim, bias, **factory)
        for names in self._directions:
            setattr(self, names.conv1d, depthwise(dim, d_conv, conv_bias, factory))
            setattr(self, names.x_proj, nn.Linear(dim, rank + 2 * d_state, False, **factory))
            setattr(self, names.dt_proj, nn.Linear(rank, dim, **factory))
            if names is FORWARD:
                self._dt_initialization(self.dt_proj)
                keep_initialization(self.dt_proj, self._dt_initialization)
            A_log = empty_parameter(dim, d_state, device=device, dtype=torch.float32)
            setattr(self, names.A_log, A_log)
            setattr(self, names.D, empty_parameter(dim, device=device))
        self._reset_scans()
        self.out_proj = nn.Linear(dim, d_model, bias, **factory)

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new layer gets from the same seed."""
        if type(self.dt_proj) is nn.Linear:  # It may have been replaced, or pickled by 0.1.0.
            keep_initialization(self.dt_proj, self._dt_initialization)
        reset_children(self)
        self._reset_scans()

    def _reset_scans(self) -> None:
        for names in self._directions:
            A_log, D = attributes(self, names.A_log, names.D)
            minus_A = torch.arange(1, self.d_state + 1, dtype=torch.float32, device=A_log.device)
            fill(A_log, minus_A.log().repeat(self.d_inner, 1), "_no_weight_decay")
            fill(D, torch.ones(D.shape, device=D.device), "_no_weight_decay")

    @takes_steps
    def forward(
        self,
        hidden_states: Tensor,
        inference_params: InferenceParams | None = None,
        *,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        initial_state: Sequence[Tensor | None] | None = None,
        return_final_state: bool = False,
    ) -> Output:
        """Maps `(batch, length, d_model)` to the same shape.

        Args:
            inference_params: The call continues from this layer's cached states, and updates them.
            seq_idx, cu_seqlens: Either marks packed sequences, as for `ssm_cuda.selective_scan`.
            attention_mask: `(batch, length)`, zero or False at padding. The layer skips those
                tokens, wherever they stand and whatever they hold, and their outputs are zero.
            initial_state: `(conv_state, ssm_state)`, shaped like a cache with a slot for each row,
                or for each sequence of `cu_seqlens`. None stands for zeros, in either place too.
                They get gradients, and are not changed.
            return_final_state: Whether to return `(output, (conv_state, ssm_state))`.
        """
        x, params = hidden_states, inference_params
        if initial_state is None and return_final_state is False:
            return self._run(x, params, seq_idx, cu_seqlens, attention_mask)
        return self._run_from(
            x, params, initial_state, return_final_state, seq_idx, cu_seqlens, attention_mask
        )

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        dim = self.d_inner
        shapes = self._projection_shapes(2 * dim)
        for names in self._directions:
            shapes |= {
                f"{names.conv1d}.weight": (dim, 1, self.d_conv),
                f"{names.conv1d}.bias": (dim,),
                f"{names.x_proj}.weight": (self.dt_rank + 2 * self.d_state, dim),
                f"{names.dt_proj}.weight": (dim, self.dt_rank),
                f"{names.dt_proj}.bias": (dim,),
                names.A_log: (dim, self.d_state),
                names.D: (dim,),
            }
        return shapes

    def _state_sizes(self) -> tuple[int, ...]:
        return self.d_inner, self.d_state

    def _conv_channels(self) -> int:
        return self.d_inner

    def _fused_parameters(self) -> tuple[Any, ...] | None:
        return self._parameters_of(FORWARD)

    def _parameters_of(self, names: Direction) -> tuple[Any, ...] | None:
        conv1d, x_proj, dt_proj, A_log, D = attributes(self, *names)
        are_plain = is_plain(x_proj, nn.Linear) and is_plain(dt_proj, nn.Linear)
        if not (self.use_fast_path and are_plain and is_depthwise(conv1d)):
            return None
        x_weight, x_bias = weight_and_bias(x_proj)
        dt_weight, dt_bias = weight_and_bias(dt_proj)
        if x_bias is not None:
            return None
        return *weight_and_bias(conv1d), None, A_log, D, dt_bias, x_weight, dt_weight

    def _mix_in_parts(
        self, projected: Tensor, mode: CacheMode, names: Direction = FORWARD
    ) -> Tensor:
        conv1d, x_proj, dt_proj, D = attributes(
            self, names.conv1d, names.x_proj, names.dt_proj, names.D
        )
        A, D = self._A(projected, names.A_log), narrowed(D, projected)
        x, z = projected.chunk(2, -1)
        x = self._convolve(conv1d, x, mode)
        sizes = [self.dt_rank, self.d_state, self.d_state]
        low, B, C = call_linear(x_proj, x).split_with_sizes(sizes, -1)
        low = dense_if_column(low)
        if is_plain(dt_proj, nn.Linear):  # The scan adds the bias in float32.
            dt, dt_bias = few_rows.linear(low, dt_proj.weight, None), narrowed(dt_proj.bias, x)
        else:
            dt, dt_bias = dt_proj(low), None
        return mode.scan(self._recurrence, x, dt, A, B, C, D, z, dt_bias, True)
