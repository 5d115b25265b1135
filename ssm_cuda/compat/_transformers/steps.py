"""A Mamba mixer's decoding step as its two projections and one fused operator.

transformers' own `forward` costs the host some forty small operators, and on a GPU the host sets
the pace of decoding. That `forward` still serves every call that this one declines.
"""

from typing import Any

import torch
from torch import Tensor

from ...nn._plain import attributes, call_linear
from .plans import Planner, whole_plan

_NO_INDICES = (None, None)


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
    plan = None if layer is None else whole_plan(planner, mixer)
    if plan is None:
        return None
    states = layer.conv_states[0], layer.recurrent_states[0]
    if not plan.operator.serves_step(states, x, plan.parameters, _NO_INDICES):
        return None

    in_proj, out_proj = attributes(mixer, "in_proj", "out_proj")
    if "ssm_in_multiplier" in vars(mixer):
        projected = call_linear(in_proj, x * mixer.ssm_in_multiplier) * mixer.mup_vector
    else:
        projected = call_linear(in_proj, x)
    y = plan.operator.step(states, projected, plan.parameters, _NO_INDICES)
    if hasattr(cache, "increase_count"):
        cache.increase_count(mixer.layer_idx, 0)
    return plan.finish(y, out_proj, x.dtype)
