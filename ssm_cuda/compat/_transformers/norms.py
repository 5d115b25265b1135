"""The `forward` methods that take the place of those of transformers' norms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import reference
from ..._core.torch_internals import is_hooked
from ..._ops.rms_norm import rms_norm
from ...nn._plain import attributes
from . import wrapping
from .context import needs_reference
from .inspection import parameters_of, takes_all_calls


def _normalize(x: Tensor, weight: Tensor | None, eps: float, **options: Any) -> Tensor:
    function: Any = reference.rms_norm if needs_reference() else rms_norm
    y: Tensor = function(x, weight, None, eps, **options)
    return y


class GatedSettings(NamedTuple):
    weight: Tensor
    eps: float
    norm_before_gate: bool
    groups: int


def _settings_of_gated(norm: Any) -> GatedSettings:
    (weight,) = attributes(norm, "weight")
    group_size = vars(norm).get("group_size")
    groups = 1 if group_size is None else weight.shape[0] // group_size
    return GatedSettings(weight, norm.variance_epsilon, False, groups)


def _settings_of_falcon_h1(norm: Any) -> GatedSettings:
    return GatedSettings(norm.weight, norm.variance_epsilon, norm.norm_before_gate, norm.n_groups)


def _apply(settings: GatedSettings, x: Tensor, gate: Tensor | None) -> Tensor:
    weight, eps, norm_before_gate, groups = settings
    size = weight.shape[0] // groups
    return _normalize(x, weight, eps, z=gate, norm_before_gate=norm_before_gate, group_size=size)


def _gated(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    return _apply(_settings_of_gated(self), hidden_states, gate)


def _falcon_h1(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    return _apply(_settings_of_falcon_h1(self), hidden_states, gate)


def _between_layers(self: Any, hidden_states: Tensor) -> Tensor:
    (weight,) = attributes(self, "weight")
    y = _normalize(hidden_states, weight, self.variance_epsilon)
    return y if y.dtype == weight.dtype else y.to(torch.promote_types(y.dtype, weight.dtype))


def _weightless(self: Any, x: Tensor) -> Tensor:
    """The name of its epsilon varies by version."""
    return _normalize(x, None, self.eps if "eps" in vars(self) else self.variance_epsilon)


def _unless_mixed(stock: Callable[..., Tensor], self: Any, hidden_states: Tensor) -> Tensor:
    """For a norm whose result's type varies by version, if its weight has another type."""
    forward = _between_layers if hidden_states.dtype == self.weight.dtype else stock
    return forward(self, hidden_states)


# Norms with the same parameters differ in their formulas, so only those named here are replaced.
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "BambaRMSNormGated": _gated,
    "FalconH1RMSNormGated": _falcon_h1,
    "GraniteMoeHybridRMSNormGated": _gated,
    "Mamba2RMSNormGated": _gated,
    "MambaRMSNormGated": _gated,
    "NemotronHRMSNormGated": _gated,
    "Zamba2RMSNormGated": _gated,
    "BambaRMSNorm": _between_layers,
    "FalconH1RMSNorm": _between_layers,
    "FalconMambaRMSNorm": _between_layers,
    "GraniteMoeHybridRMSNorm": _between_layers,
    "JambaRMSNorm": _between_layers,
    "Mamba2RMSNorm": _between_layers,
    "MambaRMSNorm": _between_layers,
    "NemotronHRMSNorm": _between_layers,
    "Zamba2RMSNorm": _between_layers,
    "ZambaRMSNorm": _between_layers,
    "FalconMambaWeightlessRMSNorm": _weightless,
}
_KNOWN_OPTIONS: dict[Callable[..., Tensor], set[str]] = {
    _gated: {"group_size"},
    _falcon_h1: {"n_groups", "norm_before_gate"},
    _between_layers: set(),
    _weightless: set(),
}
_SETTINGS: dict[Any, Callable[[Any], GatedSettings]] = {
    _gated: _settings_of_gated,
    _falcon_h1: _settings_of_falcon_h1,
}


def forward_for(name: str, kind: Any) -> Callable[..., Tensor] | None:
    """Our method for a class, or None if it is no known norm or has gained an option."""
    forward = _FORWARDS.get(name)
    if forward is None:
        return None
    options = parameters_of(kind.__init__).keys() - {"self", "hidden_size", "eps"}
    is_known = options <= _KNOWN_OPTIONS[forward] and takes_all_calls(forward, kind.forward)
    if is_known and name == "NemotronHRMSNorm":
        return functools.partial(_unless_mixed, kind.forward)
    return forward if is_known else None


def gated_settings(norm: Any) -> GatedSettings | None:
    """None unless a call of the module would run one of our gated methods and nothing else."""
    if norm is None or is_hooked(norm):
        return None
    read = _SETTINGS.get(wrapping.replacements.get(type(norm).forward))
    return None if read is None else read(norm)
