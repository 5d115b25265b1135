"""What the layers of Mamba-1 and Mamba-2 share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ._cache import InferenceParams, Recurrent, at_least_float32
from ._history import Copied, Fresh, History, InPlace, Spread


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether its parameters say all that it does, unlike an adapter's or a hooked module's."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def marked(values: Tensor, mark: str = "_no_weight_decay") -> nn.Parameter:
    """Training scripts for mamba_ssm look for these marks."""
    parameter = nn.Parameter(values)
    setattr(parameter, mark, True)
    return parameter


def initial_dt_bias(
    count: int, low: float, high: float, floor: float, place: dict[str, Any]
) -> Tensor:
    """Its softplus is log-uniform between `low` and `high`."""
    log_dt = torch.rand(count, **place) * (math.log(high) - math.log(low)) + math.log(low)
    dt = log_dt.exp().clamp(min=floor)
    return dt + (-torch.expm1(-dt)).log()


def depthwise(dim: int, width: int, bias: bool, place: dict[str, Any]) -> nn.Conv1d:
    return nn.Conv1d(dim, dim, width, padding=width - 1, groups=dim, bias=bias, **place)


class _Shared:
    """Holds a process group, which cannot be copied: a layer's copy gets the same one."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


class Mixer(Recurrent):
    """A convolution and a scan, with their cache."""

    conv1d: nn.Conv1d
    A_log: nn.Parameter
    _state_shape: tuple[int, ...]
    _context = _Shared(None)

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
        """The process group whose ranks each hold a piece of the input, or None. It may be set."""
        return self._context.group

    @context_group.setter
    def context_group(self, group: Any) -> None:
        self._context = _Shared(group)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **unused: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeroed `(conv_state, ssm_state)`, whose sizes do not depend on `max_seqlen`.

        By default the first has the weights' type, and the second is float32.
        """
        weight = self.conv1d.weight
        recent = weight.new_zeros(batch_size, self.d_conv, len(weight), dtype=dtype).mT
        dtype = dtype or at_least_float32(weight.dtype)
        return recent, weight.new_zeros(batch_size, *self._state_shape, dtype=dtype)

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
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues from the states with any number of tokens, and updates them in place.

        The keywords are those of `ssm_cuda.causal_conv1d_update`, and make the states pools.
        Returns the output and the two states. It takes no account of `context_group`.
        """
        self._check_input(hidden_states)
        rows = {
            "state_indices": state_indices,
            "dst_indices": dst_indices,
            "cu_seqlens": cu_seqlens,
            "has_initial_state": has_initial_state,
        }
        is_pool = not (state_indices is None and dst_indices is None and has_initial_state is None)
        history: History = InPlace(conv_state, ssm_state, rows)
        if not is_pool and self._needs_gradient(hidden_states):
            count = _count_rows(hidden_states, cu_seqlens)
            history = Copied(conv_state[:count], ssm_state[:count], {"cu_seqlens": cu_seqlens})
        return self._mix(hidden_states, history), conv_state, ssm_state

    def _run(
        self,
        x: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        params: InferenceParams | None,
    ) -> Tensor:
        self._check_input(x)
        # mamba_ssm wants the same boundaries in both forms.
        if seq_idx is not None and cu_seqlens is not None:
            seq_idx, cu_seqlens = (seq_idx, None) if params is None else (None, cu_seqlens)
        packing = {"seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
        if self.context_group is not None:
            if params is not None:
                raise self._invalid("set context_group to None to use inference_params")
            return self._mix(x, Spread(packing | {"group": self.context_group}))
        if params is None:
            return self._mix(x, Fresh(packing))
        conv_state, ssm_state = self._cached_states(params, _count_rows(x, cu_seqlens))
        if seq_idx is not None or self._needs_gradient(x):
            return self._mix(x, Copied(conv_state, ssm_state, packing))
        return self._mix(x, InPlace(conv_state, ssm_state, packing))

    def _rates(self) -> Tensor:
        return -self.A_log.to(at_least_float32(self.A_log.dtype)).exp()

    def _filter(self) -> tuple[Tensor, Tensor | None]:
        return self.conv1d.weight.squeeze(1), self.conv1d.bias

    def _mix(self, hidden: Tensor, history: History) -> Tensor:
        raise NotImplementedError


def _count_rows(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
