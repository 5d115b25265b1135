"""Finds the model families that have transformers' kernel functions, and what to replace in each.

A family is a modeling file. Its parts are told apart by their parameters, and by the names that
their code uses.
"""

import functools
import importlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from . import convolution, delta_rule, models, norms, plans, scans, training
from .context import CACHE_NAMES
from .inspection import attributes_read, function_of, names_used, parameters_of, takes_all_calls
from .layout import Traits
from .mixers import run_mixer
from .wrapping import Wrapper, in_place_of, replace, wrap

Replacement = tuple[Any, str, Any]  # It has an owner, the name of its attribute, and the new value.

_SCANS = {
    "mamba_selective_scan": scans.mamba_selective_scan,
    "mamba_selective_state_update": scans.selective_state_update,
    "mamba2_chunk_scan": scans.mamba2_chunk_scan,
    "mamba2_selective_state_update": scans.selective_state_update,
}
_KERNELS: dict[str, Any] = {
    "causal_conv1d_fn": convolution.causal_conv1d_fn,
    "causal_conv1d_update": convolution.causal_conv1d_update,
    **_SCANS,
}
_FUSED_LAYERS = {
    "mamba_inner_fn": training.mamba_inner_fn,
    "mamba2_split_conv1d_scan_combined": training.mamba2_split_conv1d_scan_combined,
}
_RECURRENT_MASK = "create_recurrent_attention_mask"
_ATTENTION_MASKS = {"create_causal_mask", "create_sliding_window_causal_mask"}


def find_replacements() -> list[Replacement]:
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        raise ImportError("patch_transformers: transformers is not installed")
    names = _modules_with_kernels(Path(spec.origin).parent)
    families = [_Family(importlib.import_module(name)) for name in names]
    missing = _SCANS.keys() - {name for family in families for name in vars(family.module)}
    if missing:
        _refuse(f"no model has {', '.join(sorted(missing))}")
    replacements = [replacement for family in families for replacement in family.replacements()]
    cache = importlib.import_module("transformers").Cache
    if hasattr(cache, "get_query_offset"):
        replacements.append(
            (cache, "get_query_offset", models.with_copied_offset(cache.get_query_offset))
        )
    return replacements


@functools.cache
def _modules_with_kernels(root: Path) -> list[str]:
    """Reading the files is hundreds of times faster than importing them."""
    return [
        f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sorted(root.glob("models/*/modeling_*.py"))
        if b"\ndef causal_conv1d_fn(" in path.read_bytes()
    ]


def _refuse(mismatch: str, *unused: Any) -> NoReturn:
    version = importlib.import_module("transformers").__version__
    raise RuntimeError(
        f"patch_transformers does not fit transformers {version}: {mismatch}. It is tested with "
        "5.17 to 5.27. Install one of those, or call ssm_cuda.compat.install() before importing "
        "transformers, which then takes ssm_cuda for mamba_ssm."
    )


class _Family:
    def __init__(self, module: ModuleType) -> None:
        self.module = module
        found = {name: function_of(value) for name, value in vars(module).items()}
        self.functions = functions = {
            name: function
            for name, function in found.items()
            if function is not None and function.__module__ == module.__name__
        }
        self.delta_rules = {
            name for name, function in functions.items() if delta_rule.is_delta_rule(function)
        }
        self.uses = {
            value: names_used(value, functions)
            for value in vars(module).values()
            if isinstance(value, type)
            and issubclass(value, nn.Module)
            and value.__module__ == module.__name__
            and "forward" in vars(value)
        }
        pretrained = importlib.import_module("transformers").PreTrainedModel
        self.models = [kind for kind in self.uses if issubclass(kind, pretrained)]
        self.mixers = [kind for kind, names in self.uses.items() if names & _KERNELS.keys()]

    def _is_backbone(self, kind: Any) -> bool:
        wanted = {"input_ids", "inputs_embeds", "attention_mask", "use_cache"}
        return "layers" in self.uses[kind] and wanted <= parameters_of(kind.forward).keys()

    def _mismatch(self) -> str | None:
        for name, kernel in _KERNELS.items():
            stock = getattr(self.module, name, None)
            if stock is not None and not takes_all_calls(kernel, stock):
                return f"{self.module.__name__}.{name} takes {', '.join(parameters_of(stock))}"
        for kind in self.mixers:
            parameters = parameters_of(kind.forward).keys()
            if "hidden_states" not in parameters or parameters.isdisjoint(CACHE_NAMES):
                return f"{kind.__name__}.forward takes no hidden_states or no cache"
        return None

    def _takes_layout(self) -> bool:
        """Whether mixers that can restart and attention with plain masks are all that it has."""
        masks = {name for name in vars(self.module) if re.fullmatch(r"create_\w+_mask", name)}
        recurrences = _SCANS.keys() | self.delta_rules
        for kind, names in self.uses.items():
            if kind not in self.mixers:
                # Plain attention calls the cache's `update`. Its other methods keep other states.
                if any(name.startswith("update_") for name in names):
                    return False
            elif "attention_mask" not in parameters_of(kind.forward) or (
                "update_recurrent_state" in names and not names & recurrences
            ):
                return False
        # Attention that is given no mask of its own goes by that of the mixers.
        for kind in filter(self._is_backbone, self.models):
            if (
                "position_ids" in parameters_of(kind.forward)
                and not self.uses[kind] & _ATTENTION_MASKS
            ):
                return False
        return bool(self.mixers) and masks <= {_RECURRENT_MASK, *_ATTENTION_MASKS}

    def _wrapper_for(self, kind: Any) -> Wrapper | None:
        names, parameters = self.uses[kind], parameters_of(kind.forward)
        if self._is_backbone(kind):
            traits = Traits(
                takes_layout=self._takes_layout(),
                has_attention="position_ids" in parameters,
                builds_mask=_RECURRENT_MASK in names,
                lacks_rollback=any(
                    "update_recurrent_state" in used and "get_recurrent_states_to_keep" not in used
                    for used in self.uses.values()
                ),
                restarts_positions="position_ids" in parameters and "get_seq_length" not in names,
            )
            return functools.partial(models.run_backbone, traits)
        if "input_ids" in parameters:
            return models.run_head
        return models.run_without_packing if _RECURRENT_MASK in names else None

    def replacements(self) -> Iterator[Replacement]:
        module, mismatch = self.module, self._mismatch()
        if mismatch is not None:
            if vars(module).keys() & _SCANS.keys():
                _refuse(mismatch)
            # A family that only has the convolution does not stand in the way of Mamba's users.
            for kind in self.models:
                yield from _wrapped_model(kind, functools.partial(_refuse, mismatch))
            return
        for name, value in vars(module).items():
            if name in _KERNELS:
                yield module, name, in_place_of(value, _KERNELS[name])
            elif name in _FUSED_LAYERS:
                yield module, name, in_place_of(value, _FUSED_LAYERS[name])
            elif name in self.delta_rules:
                yield module, name, in_place_of(value, delta_rule.with_sequences(value))
            elif name == _RECURRENT_MASK:
                yield module, name, models.with_layout(value)
            elif name in _ATTENTION_MASKS:
                yield module, name, models.with_positions(value)
            elif (forward := norms.forward_for(name, value)) is not None:
                yield value, "forward", replace(value.forward, forward)
        for kind in self.mixers:
            planner = plans.planner_for(kind, attributes_read(kind.forward, self.functions))
            wrapper = functools.partial(run_mixer, bool(self.uses[kind] & _SCANS.keys()), planner)
            yield kind, "forward", wrap(kind.forward, kind.forward, wrapper)
        for kind in self.models:
            model_wrapper = self._wrapper_for(kind)
            if model_wrapper is not None:
                yield from _wrapped_model(kind, model_wrapper)
            # This private step of `generate` is the one that knows the whole prompt and its cache.
            prefill = getattr(kind, "_prefill", None)
            if prefill and {"generation_config", "model_kwargs"} <= parameters_of(prefill).keys():
                wrapper = functools.partial(models.run_prefill, self._takes_layout())
                yield kind, "_prefill", wrap(prefill, prefill, wrapper)


def _wrapped_model(kind: Any, wrapper: Wrapper) -> Iterator[Replacement]:
    """peft calls `forward` itself, and an instance may have a `forward` of its own."""
    for name in ("forward", "__call__"):
        yield kind, name, wrap(getattr(kind, name), kind.forward, wrapper)
