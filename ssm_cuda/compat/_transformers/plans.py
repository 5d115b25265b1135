"""Says how each known Mamba mixer maps onto a fused operator."""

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


class Plan(NamedTuple):
    """How one mixer maps onto a fused operator."""

    operator: FusedMixer
    parameters: tuple[Any, ...]  # A planner's follow the convolution's weight and bias.
    norm: nn.Module | None = None  # It is set if the operator cannot apply it.

    def finish(self, y: Tensor, out_proj: nn.Module, dtype: torch.dtype) -> Tensor:
        """Does what the operator has left to do. `dtype` is that of the mixer's input."""
        if self.norm is not None:
            y = self.norm(y)
        return call_linear(out_proj, y if y.dtype == dtype else y.to(dtype))


Planner = Callable[[Any], Plan | None]


def _plan_mamba(mixer: Any) -> Plan | None:
    x_proj, dt_proj, A_log, D = attributes(mixer, "x_proj", "dt_proj", "A_log", "D")
    if not (is_plain(x_proj, nn.Linear) and is_plain(dt_proj, nn.Linear)):
        return None
    (x_weight, x_bias), (dt_weight, dt_bias) = weight_and_bias(x_proj), weight_and_bias(dt_proj)
    if x_bias is not None:
        return None
    return Plan(MAMBA, (None, A_log, D, dt_bias, x_weight, dt_weight))


def _plan_mamba2(mixer: Any) -> Plan | None:
    groups = mixer.n_groups
    scan = None, *attributes(mixer, "A_log", "D", "dt_bias"), clamp_of(mixer.time_step_limit)
    only_gate = (*scan, groups, None, 0.0, False)
    if not vars(mixer).get("mamba_rms_norm", True):
        return Plan(MAMBA2, only_gate)
    norm = own_children(mixer).get("norm")
    settings = norms.gated_settings(norm)
    if settings is None:
        return None
    weight, eps, norm_before_gate, norm_groups = settings
    if norm_groups == groups:
        return Plan(MAMBA2, (*scan, groups, weight, eps, norm_before_gate))
    return None if norm_before_gate else Plan(MAMBA2, only_gate, norm)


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


def whole_plan(planner: Planner, mixer: Any) -> Plan | None:
    """The plan with all of the operator's parameters, or None if the operator cannot serve."""
    (conv,) = attributes(mixer, "conv1d")
    if mixer.activation not in NAMES_OF_SILU or not is_plain(conv, nn.Conv1d):
        return None
    plan = planner(mixer)
    if plan is None:
        return None
    return Plan(plan.operator, (*weight_and_bias(conv), *plan.parameters), plan.norm)
