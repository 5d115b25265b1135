"""The layer of Mamba-3, with mamba_ssm's arguments and parameter names."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._cache import InferenceParams, Output, Step, at_least_float32, narrowed, takes_steps
from ._cache_modes import CacheMode
from ._initialization import DtRange, empty_parameter, fill, reset
from ._mixer import NO_GROUP, Mixer
from ._mixer_cache import weight_of
from ._norm import RMSNorm
from ._plain import attributes
from ._recurrences import TrapezoidRecurrence

_ACTIVATIONS = ("heavy_tail", "softplus")
_MAX_RANK = 8  # The operators take no larger one.


def sum_of_normed_ranks(
    terms: Tensor,
    z: Tensor,
    z_weight: Tensor,
    y_weight: Tensor,
    norm: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """The end of MIMO with an output norm, which sees each rank alone.

    Args:
        terms: `(batch, length, R, H, P)`, the scan's result without a gate.
        z: `(batch, length, H * P)`, which is also the shape of the result.
        z_weight, y_weight: `(H, R, P)`.
        norm: It takes values and their gate.
    """
    # In the activations' type, since a float32 weight would double R times the traffic of y.
    z_weight, y_weight = (w.to(z.dtype).transpose(0, 1).flatten(1) for w in (z_weight, y_weight))
    y = norm(terms.flatten(3), z.unsqueeze(2) * z_weight)
    return (y * y_weight).sum(2, dtype=y.dtype)


class Mamba3(Mixer):
    """The layer of Mamba-3. Arguments that are not listed are those of `Mamba` and `Mamba2`.

    Args:
        ngroups: The groups of `B` and `C`.
        rope_fraction: The share of each head's `B` and `C` that turns: 0.5 or 1.
        A_floor: The least value of `-A`.
        is_outproj_norm: Whether each head's output is normalised before its gate.
        is_mimo, mimo_rank: Whether the layer is MIMO, and if so its rank, from 1 to 8.
        fuse_pregate_headwise_norm, chunk_size, dropout, n_layer: They do not affect the result.
        A_activation: The function that makes `-A` positive. mamba_ssm's repository has
            "heavy_tail", and its release 2.3.2 and fla have "softplus". Weights do not say which
            they were trained with.
        unused: They are ignored as in mamba_ssm, but with a warning. A `context_group` or a
            `process_group` is refused.
    """

    _recurrence = TrapezoidRecurrence()
    _argument_names: ClassVar[dict[str, str]] = {
        "x": "the input",
        "A_form": "A_activation",
        "phase_state": "angle_state",
        "state": "ssm_state",
        "B_state": "k_state",
        "x_state": "v_state",
    }

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        A_activation: str = "heavy_tail",
        **unused: Any,
    ) -> None:
        super().__init__(d_model, layer_idx)
        self.d_state, self.expand, self.d_inner = d_state, expand, int(expand * d_model)
        self.headdim, self.num_bc_heads, self.chunk_size = headdim, ngroups, chunk_size
        self.is_mimo, self.mimo_rank = is_mimo, mimo_rank if is_mimo else 1
        self.is_outproj_norm, self.A_floor = is_outproj_norm, A_floor
        self.fuse_pregate_headwise_norm = fuse_pregate_headwise_norm and is_mimo and is_outproj_norm
        self.A_activation = _ACTIVATIONS[
            self._checker().mode("A_activation", A_activation, _ACTIVATIONS)
        ]
        self._check_options(rope_fraction)
        self._leave_out(unused)
        self.nheads, self.rotary_dim_divisor = self.d_inner // headdim, int(2 / rope_fraction)
        self.num_rope_angles = d_state // self.rotary_dim_divisor
        self.split_tensor_size = 2 * self.num_rope_angles
        self._dt_range = DtRange(dt_min, dt_max, dt_init_floor)

        # The result of `in_proj` has z, x, B, C, dt, A, trap and the rate.
        heads, rank, states = self.nheads, self.mimo_rank, self.mimo_rank * ngroups * d_state
        self._parts = [*[self.d_inner] * 2, *[states] * 2, *[heads] * 3, self.num_rope_angles]
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, sum(self._parts), False, **factory)
        self.dt_bias = empty_parameter(heads, device=device, dtype=torch.float32)
        self.B_bias = empty_parameter(heads, rank, d_state, device=device, dtype=torch.float32)
        self.C_bias = empty_parameter(heads, rank, d_state, device=device, dtype=torch.float32)
        self.B_norm, self.C_norm = RMSNorm(d_state, **factory), RMSNorm(d_state, **factory)
        if is_mimo:
            self.mimo_x = empty_parameter(heads, rank, headdim, device=device)
            self.mimo_z = empty_parameter(heads, rank, headdim, device=device)
            self.mimo_o = empty_parameter(heads, rank, headdim, device=device)
        self.D = empty_parameter(heads, device=device)
        self._reset_scan()
        if is_outproj_norm:
            self.norm = RMSNorm(self.d_inner, group_size=headdim, **factory)
        self.out_proj = nn.Linear(self.d_inner, d_model, False, **factory)

    def _check_options(self, rope_fraction: float) -> None:
        dim, headdim, groups, states = self.d_inner, self.headdim, self.num_bc_heads, self.d_state
        if min(self.d_model, dim) < 1:
            sizes = f"{self.d_model} and {self.expand}"
            raise self._invalid(f"d_model and expand must be positive: {sizes}")
        if headdim < 1 or dim % headdim != 0:
            raise self._invalid(f"headdim must divide the scan's {dim} channels, got {headdim}")
        if groups < 1 or dim // headdim % groups != 0:
            raise self._invalid(f"ngroups must divide the {dim // headdim} heads, got {groups}")
        if rope_fraction not in (0.5, 1):
            raise self._invalid(f"rope_fraction must be 0.5 or 1, got {rope_fraction!r}")
        if states * rope_fraction < 2:
            raise self._invalid(f"d_state must be at least {2 / rope_fraction:.0f}, got {states}")
        if self.is_mimo and states % 2 != 0:
            raise self._invalid(f"d_state must be even with is_mimo, got {states}")
        if not 1 <= self.mimo_rank <= _MAX_RANK:
            raise self._invalid(f"mimo_rank must be from 1 to {_MAX_RANK}, got {self.mimo_rank}")
        if not self.A_floor >= 0:
            raise self._invalid(f"A_floor must not be negative, got {self.A_floor}")

    def _leave_out(self, unused: dict[str, Any]) -> None:
        self.context_group = unused.pop("context_group", NO_GROUP)
        self._checked_group()
        if unused.pop("process_group", None) is not None:
            raise self._invalid("process_group must be None: there is no tensor parallelism")
        if unused:
            warnings.warn(f"{type(self).__name__} ignores {', '.join(unused)}", stacklevel=3)

    def _checked_group(self) -> None:
        if super()._checked_group() is not None:
            raise self._invalid("context_group must be None: there is no scan over ranks")

    def reset_parameters(self) -> None:
        """Draws every parameter again, with the values that a new layer gets from the same seed."""
        for name, child in self.named_children():
            reset(child)
            if name == "in_proj":  # The scan's draws come next in the constructor.
                self._reset_scan()

    def _reset_scan(self) -> None:
        self._dt_range.draw_bias(self.dt_bias, "_no_weight_decay")
        values = {"B_bias": 1.0, "C_bias": 1.0, "D": 1.0}
        if self.is_mimo:
            values |= {"mimo_x": 1 / self.mimo_rank, "mimo_z": 1.0, "mimo_o": 1 / self.mimo_rank}
        for name, value in values.items():
            parameter = getattr(self, name)
            filled = torch.full(parameter.shape, value, device=parameter.device)
            fill(parameter, filled, "_no_weight_decay" if name == "D" else None)

    @takes_steps
    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        *,
        attention_mask: Tensor | None = None,
        initial_state: Sequence[Tensor | None] | None = None,
        return_final_state: bool = False,
    ) -> Output:
        """Maps `(batch, length, d_model)` to the same shape, with the arguments of `Mamba.forward`.

        The states are `(angle_state, ssm_state, k_state, v_state)`. The final ones are float32,
        unless the input is float64.
        """
        others = seq_idx, cu_seqlens, attention_mask
        if initial_state is None and return_final_state is False:
            return self._run(u, inference_params, *others)
        return self._run_from(u, inference_params, initial_state, return_final_state, *others)

    def step(
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        *,
        state_indices: Tensor | None = None,
        dst_indices: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        has_initial_state: Tensor | None = None,
        checkpoint_offsets: None = None,
        checkpoint_indices: None = None,
        attention_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Continues from the cached states with any number of tokens, and updates them in place.

        `u` is `(batch, tokens, d_model)`, or `(batch, d_model)` for one token. The keywords are
        those of `Mamba.step`, but only the last token's states can be kept: checkpoints, and
        `dst_indices` for each token, are refused.

        Returns:
            `(output, angle_state, ssm_state, k_state, v_state)`. The output is shaped like `u`.
        """
        keywords = {
            "state_indices": state_indices,
            "dst_indices": dst_indices,
            "has_initial_state": has_initial_state,
            "checkpoint_offsets": checkpoint_offsets,
            "checkpoint_indices": checkpoint_indices,
        }
        states = angle_state, ssm_state, k_state, v_state
        lacks_time = isinstance(u, Tensor) and u.dim() == 2 and u.shape[1] == self.d_model
        x = u.unsqueeze(1) if lacks_time else u
        y = self._step(x, states, keywords, cu_seqlens, attention_mask)
        return y.squeeze(1) if lacks_time else y, *states

    def allocate_inference_cache(  # type: ignore[override]
        self,
        batch_size: int,
        max_seqlen: int,
        device: Any = None,
        dtype: torch.dtype | None = None,
        inplace_state: Any = None,
        **unused: Any,
    ) -> tuple[Tensor, ...]:
        """Returns a zeroed `(angle_state, ssm_state, k_state, v_state)` with `batch_size` slots.

        The last two have `dtype`, which is by default the weights' type. The first two are float32
        unless that type is float64. `max_seqlen` and `inplace_state` are not used.
        """
        if isinstance(device, torch.dtype):  # The other layers have their type in this place.
            raise TypeError(f"{type(self).__name__}: pass the cache's type as dtype={device}")
        weight = weight_of(self.in_proj, self.D)
        device, dtype = self._device_of(weight) if device is None else device, dtype or weight.dtype
        types = at_least_float32(dtype), at_least_float32(dtype), dtype, dtype
        return tuple(
            torch.zeros(batch_size, *shape.sizes, device=device, dtype=each)
            for shape, each in zip(self._state_shapes(), types, strict=True)
        )

    def _state_sizes(self) -> tuple[int, ...]:
        return self.nheads, self.headdim, self.d_state, self.num_rope_angles, self.mimo_rank

    def _check_states(self, x: Tensor, states: Sequence[Tensor]) -> None:
        """A call that works on copies has no operator to make these checks."""
        shapes = self._state_shapes()
        if len(states) != len(shapes):
            raise self._invalid(f"the cache must have {len(shapes)} states, got {len(states)}")
        for state, (name, axes, sizes) in zip(states, shapes, strict=True):
            self._check_state(name, state, x, axes, *sizes)
            if state.shape[0] != states[0].shape[0]:
                slots = f"{states[0].shape[0]} slots of angle_state, got {state.shape[0]}"
                raise self._invalid(f"{name} must have the {slots}")
        if states[0] is states[3] or states[1] is states[2]:  # Only these may share a shape.
            raise self._invalid("the states must be four tensors, got one of them twice")
        # A phase in 16 bits would lose the small steps.
        self._checker().dtype("angle_state", states[0].dtype, (torch.float32, torch.float64))

    def _check_slots(self, x: Tensor, step: Step, keywords: dict[str, Any]) -> None:
        has_checkpoints = "checkpoint_offsets" in keywords or "checkpoint_indices" in keywords
        if has_checkpoints or getattr(keywords.get("dst_indices"), "ndim", 1) == 2:
            raise self._invalid(
                "only the last token's states can be kept, so there are no checkpoints and no "
                "dst_indices for each token. Split the call where states are wanted."
            )

    def _parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        heads, rank, states = self.nheads, self.mimo_rank, self.d_state
        shapes = self._projection_shapes(sum(self._parts))
        shapes |= dict.fromkeys(["dt_bias", "D"], (heads,))
        shapes |= dict.fromkeys(["B_bias", "C_bias"], (heads, rank, states))
        shapes |= dict.fromkeys(["B_norm.weight", "C_norm.weight"], (states,))
        shapes |= dict.fromkeys(["mimo_x", "mimo_z", "mimo_o"], (heads, rank, self.headdim))
        return shapes | {"norm.weight": (self.d_inner,)} if self.is_outproj_norm else shapes

    def _mix_in_parts(self, projected: Tensor, mode: CacheMode) -> Tensor:
        # The scan reads views. With one split, their gradients are joined by one copy.
        z, x, B, C, dt, A, trap, rate = projected.split_with_sizes(self._parts, -1)
        B_norm, C_norm = attributes(self, "B_norm", "C_norm")
        by_group = self.mimo_rank, self.num_bc_heads, self.d_state
        B, C = B_norm(B.unflatten(2, by_group)), C_norm(C.unflatten(2, by_group))
        by_head = self.nheads, self.headdim
        D, dt_bias, B_bias, C_bias = self._parameters_for(x, "D", "dt_bias", "B_bias", "C_bias")

        def scan(B: Tensor, C: Tensor, **options: Any) -> Tensor:
            gate = None if self.is_outproj_norm else z.unflatten(2, by_head)
            inputs = x.unflatten(2, by_head), dt, A, B, C, trap, rate, D, gate, dt_bias, True
            options |= {"A_form": self.A_activation, "A_floor": self.A_floor}
            return mode.scan(self._recurrence, *inputs, **options)

        if not self.is_mimo:
            y = scan(B.squeeze(2), C.squeeze(2), B_bias=B_bias.squeeze(1), C_bias=C_bias.squeeze(1))
            return self.norm(y.flatten(2), z) if self.is_outproj_norm else y.flatten(2)
        x_weight, z_weight, y_weight = self._parameters_for(x, "mimo_x", "mimo_z", "mimo_o")
        options = {"B_bias": B_bias, "C_bias": C_bias, "x_weight": x_weight}
        if self.is_outproj_norm:
            return sum_of_normed_ranks(scan(B, C, **options), z, z_weight, y_weight, self.norm)
        return scan(B, C, **options, z_weight=z_weight, y_weight=y_weight).flatten(2)

    def _parameters_for(self, x: Tensor, *names: str) -> list[Tensor]:
        return [narrowed(parameter, x) for parameter in attributes(self, *names)]
