"""What the layers of Mamba-1 and Mamba-2 share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core.torch_internals import own_children
from ._cache import GivenStates, Source, Step, narrowed, widened
from ._cache_modes import CacheMode, uncached_mode
from ._convolution import Called, is_depthwise
from ._mixer_cache import CachedMixer
from ._padding import Padding, real_tokens, zero_padding
from ._plain import attributes, call_linear, is_plain, project, weight_and_bias

# The default of `context_group`. An explicit None may be `dist.group.WORLD`, read too early.
NO_GROUP: Any = type("NoGroup", (), {"__repr__": lambda self: "None"})()


def depthwise(dim: int, width: int, bias: bool, factory: dict[str, Any]) -> nn.Conv1d:
    return nn.Conv1d(dim, dim, width, padding=width - 1, groups=dim, bias=bias, **factory)


class _Shared:
    """Holds a process group, which cannot be copied: a layer's copy gets the same one."""

    # Whether the group was given as None while `dist.group.WORLD` was None too.
    may_be_world = False

    def __init__(self, group: Any) -> None:
        self.group = None if group is NO_GROUP else group
        self.may_be_world = group is None and dist.is_available() and not dist.is_initialized()

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


class _Act:
    """mamba_ssm's `act`, for subclasses. It is no child, and gives way to one of its name."""

    def __init__(self) -> None:
        self.silu = nn.SiLU()

    def __get__(self, layer: nn.Module | None, owner: Any = None) -> Any:
        return self.silu if layer is None else own_children(layer).get("act", self.silu)


class Mixer(CachedMixer):
    """A convolution and a scan between two projections."""

    in_proj: nn.Linear
    out_proj: nn.Linear
    act = _Act()
    _is_causal: ClassVar[bool] = True
    _context = _Shared(NO_GROUP)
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

    @property
    def context_group(self) -> Any:
        """The process group whose ranks each hold a shard of the input, or None. It may be set."""
        return self._context.group

    @context_group.setter
    def context_group(self, group: Any) -> None:
        self._context = _Shared(group)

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
        slots = {name: value for name, value in keywords.items() if value is not None}
        step = Step((conv_state, ssm_state), slots)
        if self._steps_through_hooks():
            y = self(
                hidden_states, inference_params=step, cu_seqlens=cu_seqlens,
                attention_mask=attention_mask,
            )  # fmt: skip
        else:
            y = self._run(hidden_states, step, None, cu_seqlens, attention_mask)
        return y, conv_state, ssm_state

    def _run(
        self,
        x: Tensor,
        source: Source,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        seqlen: int | None = None,
    ) -> Tensor:
        """Every call comes here. `seqlen` is Mamba-2's."""
        if is_compiling():  # A compiler reports an operator's refusal itself.
            self._check_arguments(x, seq_idx, cu_seqlens, seqlen)
            return self._compute(x, source, seq_idx, cu_seqlens, attention_mask, seqlen)
        try:
            return self._compute(x, source, seq_idx, cu_seqlens, attention_mask, seqlen)
        except (RuntimeError, TypeError, ValueError) as error:
            self._explain(error, x, seq_idx, cu_seqlens, seqlen)

    def _check_arguments(self, x: Tensor, *arguments: Any) -> None:
        seq_idx, cu_seqlens, seqlen = arguments
        check = self._checker()
        check.required(**{check.x_name: x})
        check.floating(x)
        check.tensors(x, None, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
        if seq_idx is None and cu_seqlens is None:
            return
        tokens = x.new_empty(self._batch_and_length(x, seqlen))
        if seq_idx is not None:
            check.rows(tokens, seq_idx=seq_idx)
        elif self.context_group is None:  # With a group, the offsets go beyond this rank's shard.
            check.rows(tokens, cu_seqlens=cu_seqlens)

    def _projection_shapes(self, projected_width: int) -> dict[str, tuple[int, ...]]:
        return {
            "in_proj.weight": (projected_width, self.d_model),
            "in_proj.bias": (projected_width,),
            "out_proj.weight": (self.d_model, self.d_inner),
            "out_proj.bias": (self.d_model,),
        }

    def _batch_and_length(self, x: Tensor, seqlen: int | None) -> tuple[int, int]:
        """Checks the input's shape."""
        self._check_input(x)
        return x.shape[0], x.shape[1]

    def _compute(
        self,
        x: Tensor,
        source: Source,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        seqlen: int | None,
    ) -> Tensor:
        """The two projections, and the padding's moves around `_mix`."""
        self._check_input(x)
        in_proj, out_proj = attributes(self, "in_proj", "out_proj")
        if attention_mask is None:
            if source is not None and not is_compiling():  # A decoding step saves the two calls.
                y, _ = self._mix(project(in_proj, x), source, seq_idx, cu_seqlens, None)
                return project(out_proj, y)
            y, is_output = self._mix(in_proj(x), source, seq_idx, cu_seqlens, out_proj)
            return y if is_output else out_proj(y)

        padding = self._padding(x, source, seq_idx, cu_seqlens, attention_mask)
        x = zero_padding(x, padding.is_real)
        # The input is the narrower tensor to move, but a hook must see the caller's order.
        if is_plain(in_proj, nn.Linear):
            projected = call_linear(in_proj, padding.move(x))
        else:
            projected = padding.move(in_proj(x))
        y, is_output = self._mix(projected, source, padding.seq_idx, padding.cu_seqlens, out_proj)
        y = padding.move_back(y)
        return zero_padding(y if is_output else call_linear(out_proj, y), padding.is_real)

    def _padding(
        self,
        x: Tensor,
        source: Source,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor,
    ) -> Padding:
        check = self._checker()
        is_real = real_tokens(check, attention_mask, x, *x.shape[:2])
        if self._checked_group() is not None:
            raise self._invalid(
                "attention_mask cannot go with a context_group. Give the padding a label of its "
                "own in seq_idx."
            )
        if isinstance(source, Step) and getattr(source.slots.get("dst_indices"), "ndim", 1) == 2:
            raise self._invalid("attention_mask cannot go with dst_indices for each token")
        if isinstance(source, Step) and "checkpoint_offsets" in source.slots:
            raise self._invalid("attention_mask cannot go with checkpoints. Pack the rows instead.")
        if seq_idx is not None and cu_seqlens is not None:
            seq_idx, cu_seqlens = self._one_packing(is_real, source, seq_idx, cu_seqlens)
        return Padding(check, is_real, seq_idx, cu_seqlens, source is not None, self._is_causal)

    def _one_packing(
        self, x: Tensor, source: Source, seq_idx: Tensor, cu_seqlens: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Of a call that has both. As in mamba_ssm, the offsets only choose the states."""
        if source is None:
            return seq_idx, None
        if self.context_group is not None:
            raise self._invalid("with states and a context_group, pass seq_idx or cu_seqlens alone")
        return None, self._checker().agreeing_offsets(x, seq_idx, cu_seqlens)

    def _mix(
        self,
        projected: Tensor,
        source: Source,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        out_proj: nn.Module | None,
    ) -> tuple[Tensor, bool]:
        """All that follows `in_proj`. Without states, one operator does all that it can.

        Args:
            out_proj: In training, that operator applies it too if it is a plain one.

        Returns:
            The result, and whether `out_proj` was applied.
        """
        if seq_idx is not None and cu_seqlens is not None:
            seq_idx, cu_seqlens = self._one_packing(projected, source, seq_idx, cu_seqlens)
        group = self._checked_group()
        if source is not None and not isinstance(source, GivenStates):
            if group is not None:
                raise self._invalid("set context_group to None to use step or inference_params")
            return self._mix_with_cache(projected, source, seq_idx, cu_seqlens), False

        may_fuse = source is None and group is None
        if may_fuse and (parameters := self._fused_parameters()) is not None:
            fused = self._recurrence.fused
            if out_proj is not None and torch.is_grad_enabled() and is_plain(out_proj, nn.Linear):
                narrow = [narrowed(value, projected) for value in parameters]
                weight, bias = weight_and_bias(out_proj)
                y = fused.train(projected, narrow, weight, bias, seq_idx, cu_seqlens)
                if y is not None:
                    return y, True
            if (y := fused.infer(projected, parameters, seq_idx, cu_seqlens)) is not None:
                return y, False

        options = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        if source is None:
            return self._mix_directions(projected, None, options, group)[0], False
        before = self._initial_states(source, projected, cu_seqlens)
        y, after = self._mix_directions(projected, before, options, group)
        source.write(*after)
        return y, False

    def _mix_directions(
        self, projected: Tensor, states: Sequence[Any] | None, options: dict[str, Any], group: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The input of `out_proj` and the final states, by the public operators and on no cache."""
        mode = uncached_mode(states, options, group)
        return self._mix_in_parts(projected, mode), mode.states

    def _initial_states(
        self, given: GivenStates, projected: Tensor, cu_seqlens: Tensor | None
    ) -> list[Any]:
        """A scan takes None for zeros. A convolution's state is made, since it gives its width."""
        if cu_seqlens is not None and self.context_group is not None:
            self._checker().required(cu_seqlens=cu_seqlens)
            rows = cu_seqlens.numel() - 1
        else:
            rows = self._count_rows(projected, cu_seqlens)
        self._check_given(given, projected, rows)
        states = given.read(projected)
        for i, (name, _, sizes) in enumerate(self._state_shapes()):
            if name.startswith("conv_state") and states[i] is None:
                states[i] = projected.new_zeros(rows, *sizes)
        return states

    def _checked_group(self) -> Any:
        context = self._context
        if context.may_be_world and dist.is_initialized() and dist.get_world_size() > 1:
            raise self._invalid(
                "context_group was given as None before init_process_group, when "
                "dist.group.WORLD is None too. Set layer.context_group again now, or leave the "
                "argument out."
            )
        return context.group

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
