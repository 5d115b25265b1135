"""Makes other libraries' import paths lead to ssm_cuda."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import causal_conv1d, lrnnx, mamba_ssm
from .mamba_ssm import layer_norm, layernorm_gated, selective_scan_interface, ssd_combined


def _exports(source: ModuleType, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names or source.__all__}


def _from_real_mamba_ssm(name: str) -> Any:
    if name == "MambaLMHeadModel" and sys.modules["mamba_ssm"].__path__:
        return importlib.import_module("mamba_ssm.models.mixer_seq_simple").MambaLMHeadModel
    raise AttributeError(f"ssm_cuda's stand-in for mamba_ssm has no {name!r}")


_MODULES = {
    "mamba_ssm": _exports(mamba_ssm)
    | {"__version__": "2.3.2", "__getattr__": _from_real_mamba_ssm},
    "mamba_ssm.modules.mamba_simple": _exports(mamba_ssm, "Mamba"),
    "mamba_ssm.modules.mamba2": _exports(mamba_ssm, "Mamba2"),
    "mamba_ssm.ops.selective_scan_interface": _exports(selective_scan_interface),
    "mamba_ssm.ops.triton.selective_state_update": _exports(
        mamba_ssm, "selective_state_update", "selective_state_update_ref"
    ),
    "mamba_ssm.ops.triton.ssd_combined": _exports(ssd_combined),
    "mamba_ssm.ops.triton.layer_norm": _exports(layer_norm),
    "mamba_ssm.ops.triton.layernorm_gated": _exports(layernorm_gated),
    "causal_conv1d": _exports(causal_conv1d) | {"__version__": "1.7.0"},
    "causal_conv1d.causal_conv1d_interface": _exports(causal_conv1d),
    "causal_conv1d.causal_conv1d_varlen": _exports(causal_conv1d),
    "lrnnx.ops.simplified_scan": _exports(lrnnx),
    "lrnnx.ops.triton.simplified_state_update": _exports(lrnnx),
}
# These stand in only where the real module is missing.
_SPARES = {
    "mamba_ssm.utils.generation": _exports(mamba_ssm, "InferenceParams"),
    **{f"mamba_ssm.{name}": {} for name in ("modules", "ops", "ops.triton", "utils")},
    **{name: {} for name in ("lrnnx", "lrnnx.ops", "lrnnx.ops.triton")},
}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES and name not in _SPARES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        real = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if real and name in _SPARES:
            return real
        spec = ModuleSpec(name, self, origin="ssm_cuda.compat")
        spec.submodule_search_locations = list((real and real.submodule_search_locations) or [])
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update((_SPARES | _MODULES)[module.__name__])


_ALIASES = _Aliases()


def install() -> None:
    """Makes `import mamba_ssm`, `causal_conv1d` and lrnnx's S5 scans give ssm_cuda's.

    Call it before they are imported. Their other modules still come from the real packages, if
    those are installed, and then run on ssm_cuda's operators.
    """
    if _ALIASES in sys.meta_path:
        return
    if early := [name for name in _MODULES if name in sys.modules]:
        packages = sorted({name.partition(".")[0] for name in early})
        warnings.warn(
            f"install: {' and '.join(packages)} came first, so code that has imported from there "
            "still uses the original",
            RuntimeWarning,
            stacklevel=2,
        )
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
    sys.meta_path.insert(0, _ALIASES)
    # As with the real packages, importing the top one makes these its attributes.
    for name in _MODULES:
        if not name.startswith("lrnnx"):
            importlib.import_module(name)
