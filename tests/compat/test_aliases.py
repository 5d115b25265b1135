"""`install()` changes the process, so each test has one of its own."""

import pytest
from support.processes import run_forked


def run(program, folder):
    result = run_forked(
        "-c", f"import ssm_cuda\nfrom ssm_cuda import compat\n{program}", cwd=folder
    )
    assert result.returncode == 0, result.stderr
    return result


def write_package(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_usual_paths(tmp_path):
    program = """
import importlib.util, inspect, sys
assert not {"mamba_ssm", "causal_conv1d", "lrnnx", "transformers"} & set(sys.modules)
compat.install()
compat.install()
import mamba_ssm
from causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from causal_conv1d.causal_conv1d_interface import causal_conv1d_ref
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from lrnnx.ops.simplified_scan import s5_inner_fn, simplified_scan_fn
from lrnnx.ops.triton.simplified_state_update import simplified_state_update
from mamba_ssm import Mamba, Mamba2
from mamba_ssm.modules.mamba_simple import Mamba as Simple
from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_ref
from mamba_ssm.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from mamba_ssm.ops.triton.layernorm_gated import RMSNorm as Gated, rmsnorm_fn
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined
from mamba_ssm.utils.generation import InferenceParams
assert Mamba is Simple is ssm_cuda.nn.Mamba and Gated is ssm_cuda.nn.RMSNorm is not RMSNorm
assert mamba_ssm.modules.mamba2.Mamba2 is Mamba2 is ssm_cuda.nn.Mamba2
assert mamba_chunk_scan_combined is compat.mamba_ssm.mamba_chunk_scan_combined
assert causal_conv1d_fn is compat.causal_conv1d.causal_conv1d_fn
assert mamba_ssm.Mamba3 is ssm_cuda.nn.Mamba3
assert importlib.util.find_spec("mamba_ssm") and not hasattr(mamba_ssm, "Mamba4")
"""
    run(program, tmp_path)


def test_other_modules_come_from_the_real_packages(tmp_path):
    files = {
        "mamba_ssm/__init__.py": "raise ImportError('undefined symbol')",
        "mamba_ssm/models/__init__.py": "",
        "mamba_ssm/models/mixer_seq_simple.py": "from mamba_ssm import Mamba as MambaLMHeadModel",
        "lrnnx/__init__.py": "",
        "lrnnx/ops/__init__.py": "from lrnnx.ops.simplified_scan import s5_inner_fn as own",
    }
    write_package(tmp_path, files)
    program = """
compat.install()
from lrnnx.ops import own
from mamba_ssm import MambaLMHeadModel
assert MambaLMHeadModel is ssm_cuda.nn.Mamba and own is compat.lrnnx.s5_inner_fn
"""
    run(program, tmp_path)


def test_late_call_warns(tmp_path):
    write_package(tmp_path, {"mamba_ssm/__init__.py": "Mamba = None"})
    program = "import mamba_ssm; compat.install(); from mamba_ssm import Mamba; assert Mamba"
    assert "mamba_ssm came first" in run(program, tmp_path).stderr


def test_transformers_finds_the_aliases(tmp_path):
    pytest.importorskip("transformers")
    program = """
compat.install()
import torch, transformers
from transformers.integrations import hub_kernels
# Later versions give these packages GPU tensors only.
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
config = transformers.Mamba2Config(
    vocab_size=9, hidden_size=16, num_heads=4, head_dim=8, n_groups=1, num_hidden_layers=1
)
model, text = transformers.Mamba2ForCausalLM(config), torch.tensor([[1, 2, 3]])
with torch.profiler.profile() as trace:
    model(text, labels=text, use_cache=False).loss.backward()
    model.eval().generate(text, min_new_tokens=2, max_new_tokens=2)
print({event.name for event in trace.events()})
"""
    printed = run(program, tmp_path).stdout
    for name in ("_mamba2_mixer_backward", "state_update", "causal_conv1d_update"):
        assert f"ssm_cuda::{name}'" in printed
