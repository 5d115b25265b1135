"""A Mamba mixer's decoding step as its two projections and one fused operator.

transformers' own `forward` costs the host some forty small operators, and on a GPU the host sets
the pace of decoding. That `forward` still serves every call that this one declines.
"""

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.torch_internals import own_children
from ..._ops.mixer import MAMBA, MAMBA2, FusedMixer
from ...nn._mamba2 import clamp_of
from ...nn._plain import attributes, call_linear, is_plain, weight_and_bias
from . import norms
from .convolution import NAMES_OF_SILU

_NO_INDICES = (None, None)


class _Plan(NamedTuple):
    """How one mixer maps onto a fused operator."""

    operator: FusedMixer
    parameters: tuple[Any, ...]  # These follow the convolution's weight and bias.
    norm: nn.Module | None = None  # It is set if the operator cannot apply it.


Planner = Callable[[Any], _Plan | None]


def _plan_mamba(mixer: Any) -> _Plan | None:
    x_proj, dt_proj, A_log, D = attributes(mixer, "x_proj", "dt_proj", "A_log", "D")
    if not (is_plain(x_proj, nn.Linear) and is_plain(dt_proj, nn.Linear)):
        return None
    (x_weight, x_bias), (dt_weight, dt_bias) = weight_and_bias(x_proj), weight_and_bias(dt_proj)
    if x_bias is not None:
        return None
    return _Plan(MAMBA, (None, A_log, D, dt_bias, x_weight, dt_weight))


def _plan_mamba2(mixer: Any) -> _Plan | None:
    groups = mixer.n_groups
    scan = None, *attributes(mixer, "A_log", "D", "dt_bias"), clamp_of(mixer.time_step_limit)
    only_gate = (*scan, groups, None, 0.0, False)
    if not vars(mixer).get("mamba_rms_norm", True):
        return _Plan(MAMBA2, only_gate)
    norm = own_children(mixer).get("norm")
    settings = norms.gated_settings(norm)
    if settings is None:
        return None
    weight, eps, norm_before_gate, norm_groups = settings
    if norm_groups == groups:
        return _Plan(MAMBA2, (*scan, groups, weight, eps, norm_before_gate))
    return None if norm_before_gate else _Plan(MAMBA2, only_gate, norm)


# fmt: off
_SHARED = {
    "A_log", "D", "activation", "conv1d", "conv_kernel_size", "in_proj", "layer_idx", "out_proj",
    "ssm_state_size", "training",
}
_OF_MAMBA = _SHARED | {
    "dt_proj", "time_step_rank", "use_associative_scan", "use_bias", "use_conv_bias", "use_mambapy",
    "x_proj",
}
_OF_MAMBA2 = _SHARED | {
    "chunk_size", "conv_dim", "dt_bias", "head_dim", "intermediate_size", "n_groups", "norm",
    "num_heads", "time_step_limit",
}
# fmt: on
# These are the mixers whose formulas are known, each with the attributes that it may read.
_KNOWN: dict[str, tuple[Planner, set[str]]] = {
    "MambaMixer": (_plan_mamba, _OF_MAMBA),
    "BambaMixer": (_plan_mamba2, _OF_MAMBA2),
    "FalconH1Mixer": (
        _plan_mamba2,
        _OF_MAMBA2 | {"mamba_rms_norm", "mup_vector", "ssm_in_multiplier"},
    ),
    "GraniteMoeHybridMambaLayer": (_plan_mamba2, _OF_MAMBA2),
    "Mamba2Mixer": (_plan_mamba2, _OF_MAMBA2),
    "NemotronHMamba2Mixer": (_plan_mamba2, _OF_MAMBA2),
    "Zamba2MambaMixer": (_plan_mamba2, _OF_MAMBA2),
}


def planner_for(kind: type, attributes_read: Set[str]) -> Planner | None:
    """None for a mixer that is not known, or that has gained an option or a child."""
    planner, known = _KNOWN.get(kind.__name__, (None, set()))
    return planner if attributes_read <= known else None


def _filled_layer(cache: Any, index: int) -> Any:
    """The cache's layer, if a step only has to write its two states in place."""
    # Another library's cache may do more in the methods that a fused step goes past.
    if type(cache).__module__ != "transformers.cache_utils":
        return None
    layer = cache.layers[index]
    is_stock = type(layer).__module__ == "transformers.cache_utils"
    return layer if is_stock and layer.has_previous_state[0] and not layer.record_past else None


def fused_step(planner: Planner, mixer: Any, x: Tensor, cache: Any) -> Tensor | None:
    """The mixer's output for one token without padding, or None if the operator cannot serve."""
    # A projection's hook or adapter may bring a gradient that no parameter shows.
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return None
    layer = _filled_layer(cache, mixer.layer_idx)
    in_proj, conv, out_proj = attributes(mixer, "in_proj", "conv1d", "out_proj")
    if layer is None or mixer.activation not in NAMES_OF_SILU or not is_plain(conv, nn.Conv1d):
        return None
    plan = planner(mixer)
    if plan is None:
        return None
    states = layer.conv_states[0], layer.recurrent_states[0]
    parameters = *weight_and_bias(conv), *plan.parameters
    if not plan.operator.serves_step(states, x, parameters, _NO_INDICES):
        return None

    if "ssm_in_multiplier" in vars(mixer):
        projected = call_linear(in_proj, x * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = call_linear(in_proj, x)
    y = plan.operator.step(states, projected, parameters, _NO_INDICES)
    if hasattr(cache, "increase_count"):
        cache.increase_count(mixer.layer_idx, 0)
    if plan.norm is not None:
        y = plan.norm(y)
    return call_linear(out_proj, y if y.dtype == x.dtype else y.to(x.dtype))
