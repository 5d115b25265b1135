"""What takes the place of transformers' fused layers, which a mixer tries first in training.

Their arguments would miss the padding mask, adapters and the model's norm. So ours take only the
projection from them, and the rest from the mixer. If they return None, the mixer goes on in parts.
"""

from typing import Any

import torch
from torch import Tensor

from ...nn._plain import attributes, parameters_if_plain
from .context import MixerCall, current, needs_reference
from .plans import Planner, whole_plan


def _restarts_suffice(mixer: Any, call: MixerCall) -> bool:
    """Whether the results stay the same if each run of padding is a sequence of its own.

    The mixer has zeroed the padding. If `in_proj` has no bias, its gate is then zero too.
    """
    has_bias = getattr(mixer.in_proj, "bias", None) is not None
    return not (call.skips_padding or has_bias) and call.seq_idx is None


def fused_layer(
    planner: Planner, mixer: Any, dtype: torch.dtype, call: MixerCall, projected: Tensor
) -> Tensor | None:
    """The mixer's output for a call without a cache. `dtype` is that of its input."""
    if needs_reference() or not (call.mask is None or _restarts_suffice(mixer, call)):
        return None
    plan = whole_plan(planner, mixer)
    if plan is None:
        return None
    seq_idx = call.seq_idx if call.mask is None else call.mask.int()
    (out_proj,) = attributes(mixer, "out_proj")
    weight, bias = parameters_if_plain(out_proj if plan.norm is None else None)
    y = plan.operator.train(projected, plan.parameters, weight, bias, seq_idx, None)
    return y if y is None or weight is not None else plan.finish(y, out_proj, dtype)


def _run(projected: Tensor) -> Tensor | None:
    call = current().mixer
    return None if call is None or call.fused_layer is None else call.fused_layer(call, projected)


def mamba_inner_fn(xz: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return _run(xz.mT)


def mamba2_split_conv1d_scan_combined(zxbcdt: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return _run(zxbcdt)
