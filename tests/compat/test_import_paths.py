"""What the import paths give: alone, and with a mamba_ssm or a fork of it on the path."""

import hashlib
import importlib.metadata
import importlib.util
import pickle
import sys
from importlib import import_module
from importlib.machinery import PathFinder

import pytest
import torch

from ssm_cuda import compat, nn
from ssm_cuda.compat import _import_paths, _install

NAMES = {
    "mamba_ssm": "Mamba Mamba2 Mamba3 MambaLMHeadModel selective_scan_fn mamba_inner_fn",
    "mamba_ssm.distributed.distributed_utils": "all_gather all_reduce reduce_scatter",
    "mamba_ssm.distributed.tensor_parallel": "ColumnParallelLinear RowParallelLinear",
    "mamba_ssm.models.config_mamba": "MambaConfig",
    "mamba_ssm.models.mixer_seq_simple": "MambaLMHeadModel MixerModel create_block _init_weights",
    "mamba_ssm.modules.block": "Block",
    "mamba_ssm.modules.mamba2_simple": "Mamba2Simple",
    "mamba_ssm.modules.mamba3": "Mamba3 RMSNormGated mamba3_mimo_combined",
    "mamba_ssm.modules.mamba_simple": "Mamba Block RMSNorm",
    "mamba_ssm.modules.mha": "MHA",
    "mamba_ssm.modules.mlp": "GatedMLP",
    "mamba_ssm.modules.ssd_minimal": "segsum segsum_unstable ssd_minimal_discrete",
    "mamba_ssm.ops.cute.mamba3.mamba3_step_fn": "mamba3_step_fn",
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": "mamba3_mimo",
    "mamba_ssm.ops.selective_scan_interface": "SelectiveScanFn MambaInnerFn rms_norm_forward",
    "mamba_ssm.ops.triton.layer_norm": "LayerNormFn LayerNormLinearFn layer_norm_linear_fn",
    "mamba_ssm.ops.triton.layernorm": "RMSNorm layer_norm_fn rms_norm_fn layer_norm_linear_fn",
    "mamba_ssm.ops.triton.layernorm_gated": "LayerNormFn",
    "mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step": "apply_rotary_qk_inference_fwd",
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined": "mamba3_siso_combined",
    "mamba_ssm.ops.triton.mamba3.mamba3_siso_step": "mamba3_siso_step",
    "mamba_ssm.ops.triton.ssd_combined": "mamba_chunk_scan ssd_selective_scan ensure_stride",
    "mamba_ssm.utils.generation": "GenerationMixin InferenceParams decode update_graph_cache",
    "mamba_ssm.utils.hf": "load_config_hf load_state_dict_hf",
    "mamba_ssm.utils.torch": "custom_fwd custom_bwd",
    "causal_conv1d.causal_conv1d_interface": "CausalConv1dFn",
    "causal_conv1d.cpp_functions": "causal_conv1d_fwd_function causal_conv1d_bwd_function",
    "causal_conv1d_cuda": "causal_conv1d_fwd causal_conv1d_bwd causal_conv1d_update",
    "selective_scan_cuda": "fwd bwd",
    "selective_scan_cuda_core": "fwd bwd",
    "selective_scan_cuda_oflex": "fwd bwd",
}
FORK = {
    "mamba_ssm/__init__.py": (
        "from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, both_ways\n"
        "from .modules.mamba_simple import Mamba\n"
        "import a_library_that_is_missing\n"
    ),
    "mamba_ssm/modules/mamba_simple.py": (
        "from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, both_ways\n"
        "class Mamba: pass\n"
    ),
    "mamba_ssm/ops/selective_scan_interface.py": (
        "import selective_scan_cuda\n"
        "def selective_scan_fn(): pass\n"
        "def both_ways(): return selective_scan_cuda\n"
    ),
    "mamba_ssm/ops/triton/layer_norm.py": "import a_library_that_is_missing\n_private = 1\n",
    "selective_scan_cuda.py": "raise ImportError('undefined symbol')",
}
PACKAGES = {name.partition(".")[0] for name in _import_paths.ALL}


def _imported():
    return [name for name in sys.modules if name.partition(".")[0] in PACKAGES]


@pytest.fixture(autouse=True)
def on_path(tmp_path, monkeypatch):
    """Calls `install()` for one test. Gives a function that puts files on the path."""

    class OnlyTheFolder:
        """Hides a mamba_ssm that is installed."""

        def find_spec(self, name, path, target):
            return PathFinder.find_spec(name, [str(tmp_path)] if path is None else path)

        def find_distributions(self, context):
            return PathFinder.find_distributions(type(context)(name=context.name, path=[tmp_path]))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    for name in _imported():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_install._FINDER, "_others", lambda: [OnlyTheFolder()])
    compat.install()
    yield write
    for name in _imported():
        del sys.modules[name]


def test_every_path_has_its_names():
    for path, names in NAMES.items():
        assert all(callable(getattr(import_module(path), name)) for name in names.split())
    for path in _import_paths.ALL:
        assert importlib.util.find_spec(path).name == import_module(path).__name__ == path


def test_the_top_package_leads_to_the_rest():
    import mamba_ssm

    assert mamba_ssm.models.mixer_seq_simple.MambaLMHeadModel is nn.MambaLMHeadModel
    everything = {}
    exec("from mamba_ssm import *", everything)
    assert everything["Mamba"] is nn.Mamba and everything["MambaLMHeadModel"] is nn.MambaLMHeadModel


def test_all_paths_have_the_norm_that_the_model_is_made_of():
    """Programs choose between an RMS norm and a LayerNorm by `isinstance`."""
    norm = nn.MambaLMHeadModel(nn.MambaConfig(d_model=8, n_layer=1, vocab_size=8)).backbone.norm_f
    for path in ("ops.triton.layer_norm", "ops.triton.layernorm", "modules.mamba_simple"):
        assert import_module(f"mamba_ssm.{path}").RMSNorm is type(norm)


def test_versions():
    for name, version in ("mamba-ssm", "2.3.2"), ("causal_conv1d", "1.7.0"):
        assert importlib.metadata.version(name) == version
        assert import_module(name.replace("-", "_")).__version__ == version
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("mamba_ssm_2")


def test_an_installed_package_keeps_its_version(on_path, tmp_path, monkeypatch):
    on_path({"mamba_ssm-1.1.1.dist-info/METADATA": "Name: mamba_ssm\nVersion: 1.1.1\n"})
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("mamba_ssm") == "1.1.1"


@pytest.mark.every_case
@pytest.mark.parametrize("files", [{}, FORK], ids=["alone", "fork"])
def test_a_name_that_nobody_has(files, on_path):
    on_path(files)
    for statement in (
        "from mamba_ssm import Mamba4",
        "import mamba_ssm.modules.mamba4",
        "from mamba_ssm.ops.triton.ssd_bmm import _bmm_chunk_fwd",
        "from mamba_ssm.ops.triton.layer_norm import _layer_norm_fwd",
        "from selective_scan_cuda import fwd_both_ways",
    ):
        with pytest.raises(ImportError, match="ssm_cuda"):
            exec(statement)
    assert importlib.util.find_spec("mamba_ssm.modules.mamba4") is None
    assert not hasattr(import_module("mamba_ssm"), "Mamba4")


def test_a_fork_keeps_its_layers_and_functions(on_path):
    on_path(FORK)  # It reaches the path after install().
    from mamba_ssm import Mamba, Mamba2, both_ways, selective_scan_fn
    from mamba_ssm.modules import mamba_simple

    assert Mamba is mamba_simple.Mamba is not nn.Mamba and Mamba2 is nn.Mamba2
    assert selective_scan_fn is mamba_simple.selective_scan_fn is compat.mamba_ssm.selective_scan_fn
    assert both_ways().fwd.__module__.startswith("ssm_cuda.")
    assert pickle.loads(pickle.dumps(both_ways)) is both_ways


@pytest.mark.every_case
@pytest.mark.parametrize(
    "source",
    [
        "from mamba_ssm.modules.own import Mamba",
        "from .modules.own import Own as Mamba",
        "from .modules.own import *",
        "from .modules import own\nMamba = own.Own",
    ],
)
def test_a_fork_chooses_what_its_package_exports(source, on_path):
    on_path(
        {
            "mamba_ssm/__init__.py": source,
            "mamba_ssm/modules/own.py": "from mamba_ssm import mamba_inner_fn\nMamba = Own = int",
        }
    )
    assert import_module("mamba_ssm").Mamba is int


def test_a_fork_that_fails_is_not_replaced(on_path):
    on_path(FORK | {"mamba_ssm/modules/mamba_simple.py": "import a_library_that_is_missing"})
    for statement in (
        "from mamba_ssm import Mamba",
        "from mamba_ssm.ops.triton.layer_norm import _private",
    ):
        with pytest.raises(ImportError, match=r"ssm_cuda.*a_library_that_is_missing"):
            exec(statement)


def test_a_star_leaves_out_a_model_that_cannot_be_imported(on_path):
    on_path({"mamba_ssm/models/mixer_seq_simple.py": "import a_library_that_is_missing"})
    everything = {}
    exec("from mamba_ssm import *", everything)
    assert everything["Mamba"] is nn.Mamba and "MambaLMHeadModel" not in everything


def test_a_released_layer_is_replaced(on_path, monkeypatch):
    on_path(FORK)
    digest = hashlib.sha256(FORK["mamba_ssm/modules/mamba_simple.py"].encode()).hexdigest()
    monkeypatch.setitem(_import_paths.RELEASED_LAYERS, digest[:16], "this one")
    assert import_module("mamba_ssm").Mamba is nn.Mamba


def test_an_installed_mamba3_keeps_its_layer_and_gets_our_functions(on_path):
    """Only that file knows which function of A the user's weights were trained with."""
    path = "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo"
    on_path(
        {
            "mamba_ssm/modules/mamba3.py": f"from {path} import mamba3_mimo\nMamba3 = int",
            "mamba_ssm/ops/tilelang/mamba3/mamba3_mimo.py": "import a_library_that_is_missing",
        }
    )
    assert import_module("mamba_ssm").Mamba3 is int
    assert import_module("mamba_ssm.modules.mamba3").mamba3_mimo is compat.mamba_ssm.mamba3_mimo


def test_utilities_are_kept_if_they_can_be_imported(on_path):
    on_path(
        {
            "mamba_ssm/utils/hf.py": "load_config_hf = dict",
            "mamba_ssm/utils/generation.py": "from torch import a_name_that_is_gone",
        }
    )
    assert import_module("mamba_ssm.utils.hf").load_config_hf is dict
    assert import_module("mamba_ssm.utils.generation").InferenceParams is nn.InferenceParams


def test_looking_through_all_modules_runs_no_original(on_path):
    """pickle, inspect and torch.compile all ask every module for attributes."""
    on_path(FORK)
    module = import_module("mamba_ssm.ops.triton.layer_norm")
    assert not any(hasattr(module, name) for name in ("__wrapped__", "__path__", "norm"))
    assert "selective_scan_cuda" not in sys.modules


def test_a_vendored_function_keeps_its_autocast_decorators():
    from mamba_ssm.utils.torch import custom_bwd, custom_fwd

    class Doubled(torch.autograd.Function):
        forward = staticmethod(custom_fwd(lambda ctx, x: 2 * x))
        backward = staticmethod(custom_bwd(lambda ctx, grad: 2 * grad))

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(Doubled.apply(x), x)[0] == 2
