"""What the layers of Mamba-1, Mamba-2 and Mamba-3 share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from ._cache import GivenStates, Source, Step
from ._cache_modes import uncached_mode
from ._mixer_cache import CachedMixer
from ._padding import Padding, real_tokens, zero_padding
from ._plain import attributes, call_linear, is_plain, project

# The default of `context_group`. An explicit None may be `dist.group.WORLD`, read too early.
NO_GROUP: Any = type("NoGroup", (), {"__repr__": lambda self: "None"})()


class _Shared:
    """Holds a process group, which cannot be copied: a layer's copy gets the same one."""

    # Whether the group was given as None while `dist.group.WORLD` was None too.
    may_be_world = False

    def __init__(self, group: Any) -> None:
        self.group = None if group is NO_GROUP else group
        self.may_be_world = group is None and dist.is_available() and not dist.is_initialized()

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


class Mixer(CachedMixer):
    """A scan between two projections."""

    in_proj: nn.Linear
    out_proj: nn.Linear
    d_inner: int
    _is_causal: ClassVar[bool] = True
    _context = _Shared(NO_GROUP)

    @property
    def context_group(self) -> Any:
        """The process group whose ranks each hold a shard of the input, or None. It may be set."""
        return self._context.group

    @context_group.setter
    def context_group(self, group: Any) -> None:
        self._context = _Shared(group)

    def _step(
        self,
        x: Tensor,
        states: Sequence[Tensor],
        keywords: dict[str, Tensor | None],
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
    ) -> Tensor:
        """The output of `step`. `keywords` are those that choose slots."""
        step = Step(states, {name: value for name, value in keywords.items() if value is not None})
        if not self._steps_through_hooks():
            return self._run(x, step, None, cu_seqlens, attention_mask)
        return self(x, inference_params=step, cu_seqlens=cu_seqlens, attention_mask=attention_mask)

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
        if may_fuse and (result := self._fused_mix(projected, seq_idx, cu_seqlens, out_proj)):
            return result

        options = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        if source is None:
            return self._mix_directions(projected, None, options, group)[0], False
        before = self._initial_states(source, projected, cu_seqlens)
        y, after = self._mix_directions(projected, before, options, group)
        source.write(*after)
        return y, False

    def _fused_mix(
        self,
        projected: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        out_proj: nn.Module | None,
    ) -> tuple[Tensor, bool] | None:
        """The result of `_mix` without states, if the model has one operator that can serve."""
        return None

    def _mix_directions(
        self, projected: Tensor, states: Sequence[Any] | None, options: dict[str, Any], group: Any
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The input of `out_proj` and the final states, by the public operators and on no cache."""
        mode = uncached_mode(states, options, group)
        return self._mix_in_parts(projected, mode), mode.states

    def _initial_states(
        self, given: GivenStates, projected: Tensor, cu_seqlens: Tensor | None
    ) -> list[Any]:
        """The caller's states, once they are checked."""
        if cu_seqlens is not None and self.context_group is not None:
            self._checker().required(cu_seqlens=cu_seqlens)
            rows = cu_seqlens.numel() - 1
        else:
            rows = self._count_rows(projected, cu_seqlens)
        self._check_given(given, projected, rows)
        return self._with_needed_zeros(given.read(projected), projected, rows)

    def _with_needed_zeros(self, states: list[Any], x: Tensor, rows: int) -> list[Any]:
        """A scan needs none, since it takes None for zeros."""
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
