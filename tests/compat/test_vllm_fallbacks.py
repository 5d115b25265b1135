"""How the plug-in registers its layers, and what it leaves to the engine."""

import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import run_python, vllm_layers
from support.vllm_layers import Settings
from support.vllm_server import Decode, Prefill, Server
from support.wheels import unpacked_wheel

# isort: split
from vllm.config.mamba import MambaBackendEnum
from vllm.model_executor import custom_op
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.attention.backends.short_conv_attn import ShortConvAttentionMetadata

import ssm_cuda
import ssm_cuda_vllm
from ssm_cuda.compat._vllm import fallback

pytestmark = pytest.mark.every_case


@pytest.fixture
def warnings():
    """A function that gives the reasons logged so far."""
    for cached in (fallback.report, fallback.obstacle_on):
        cached.cache_clear()
    with mock.patch.object(fallback, "_LOGGER") as logger:
        yield lambda: [call.args[-1] for call in logger.warning.call_args_list]
    fallback.obstacle_on.cache_clear()


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setenv("SSM_CUDA_VLLM", "1")
    with mock.patch.dict(custom_op.op_registry_oot, clear=True):
        yield custom_op.op_registry_oot


def test_vllm_loads_the_installed_plug_in(tmp_path):
    site = unpacked_wheel(tmp_path)
    shutil.copy(Path(ssm_cuda.__file__).with_name("libssm_cpu.so"), site / "ssm_cuda")
    program = """
import torch, vllm.plugins
vllm.plugins.load_general_plugins()
from vllm.model_executor.custom_op import op_registry_oot
assert not torch.cuda.is_initialized()
print(*(layer.__name__ for layer in op_registry_oot.values()))
"""
    environment = {"SSM_CUDA_VLLM": "1", "VLLM_PLUGINS": "ssm_cuda", "VLLM_TARGET_DEVICE": "cpu"}
    result = run_python("-c", program, cwd=site, **environment)
    assert result.stdout.endswith("SsmCudaMambaMixer2 SsmCudaShortConv\n"), result.stderr


def test_a_second_call_changes_nothing(registry, warnings):
    ssm_cuda_vllm.register()
    first = dict(registry)
    ssm_cuda_vllm.register()
    assert registry == first and list(first) == ["MambaMixer2", "ShortConv"]
    assert warnings() == []


def test_the_layer_of_another_plug_in_stays(registry, warnings):
    theirs = registry["ShortConv"] = type("Theirs", (ShortConv,), {})
    ssm_cuda_vllm.register()
    assert registry["ShortConv"] is theirs and "MambaMixer2" in registry
    assert warnings() == ["another plug-in has replaced it"]


@pytest.mark.parametrize("method", [None, lambda self, projected_states, gate, output: None])
def test_a_layer_with_another_method_is_not_replaced(registry, warnings, monkeypatch, method):
    monkeypatch.setattr(MambaMixer2, "conv_ssm_forward", method)
    ssm_cuda_vllm.register()
    assert list(registry) == ["ShortConv"] and "conv_ssm_forward" in warnings()[0]


def test_a_layer_with_unknown_metadata_is_not_replaced(registry, warnings, monkeypatch):
    bases = (ShortConvAttentionMetadata,)
    newer = dataclasses.make_dataclass("Newer", [("draft_tree", object, None)], bases=bases)
    monkeypatch.setattr(*bases, "__dataclass_fields__", newer.__dataclass_fields__)
    ssm_cuda_vllm.register()
    assert list(registry) == ["MambaMixer2"] and "draft_tree" in warnings()[0]


def run_a_request(server):
    server.need_triton()
    request, tokens = server.admit(), 1 + server.settings.drafts
    server.step(prefills=[Prefill(request, 5)], run=vllm_layers.call)
    for _ in range(2):
        server.step([Decode(request, tokens, tokens)], run=vllm_layers.call)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (Settings(ring=33), "32 entries"),
        (Settings(ring=30, drafts=2), "32 entries"),
        (Settings(ring=16, drafts=8), "8 tokens"),
        (Settings(ring=4, states=272), "at most 256"),
    ],
)
def test_replay_beyond_our_limits_is_right(device, monkeypatch, warnings, settings, reason):
    run_a_request(Server(settings, device, monkeypatch))
    (warning,) = warnings()
    assert reason in warning


@pytest.mark.parametrize("kind", ["mamba2", "short_conv"])
@pytest.mark.parametrize("reason", ["VLLM_BATCH_INVARIANT is set", "this device has no kernels"])
def test_both_layers_are_right_without_us(device, monkeypatch, warnings, kind, reason):
    server = Server(Settings(kind), device, monkeypatch)
    if reason.startswith("VLLM"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    else:
        monkeypatch.setattr(fallback, "why_no_kernels", lambda device: reason)
    run_a_request(server)
    assert warnings() == [reason]


def test_the_engine_s_short_conv_promises_no_checkpoints_on_a_cpu(monkeypatch, warnings):
    (layer,) = Server(Settings("short_conv"), "cpu", monkeypatch).layers
    monkeypatch.setattr(vllm_layers.short_conv.current_platform, "is_cpu", lambda: True)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert layer.get_cache_checkpoint_alignment() is None


@pytest.mark.parametrize(
    ("settings", "config", "reason"),
    [
        (Settings(state_dtype="int8", head_dim=64, states=128), {}, "8 bits"),
        (Settings(state_dtype="float16"), {"enable_stochastic_rounding": True}, "stochastic"),
        (Settings(), {"backend": MambaBackendEnum.FLASHINFER}, "FlashInfer"),
        (Settings(), {"prefill_backend": MambaBackendEnum.FLASHINFER}, "FlashInfer"),
        (Settings(activation="gelu"), {}, "gelu"),
        (Settings(dtype=torch.bfloat16), {}, "another type"),
    ],
)
def test_what_we_lack_reaches_the_engine_untouched(monkeypatch, warnings, settings, config, reason):
    """The engine's code for these needs other hardware, or refuses them."""
    server = Server(settings, "cpu", monkeypatch)
    (layer,) = server.layers
    vars(layer.mamba_config).update(config)
    metadata = server.metadata(prefills=[Prefill(server.admit(), 3)])
    projected = torch.randn(3, layer.in_proj.output_size)
    output = torch.zeros(3, layer.intermediate_size, dtype=settings.dtype)
    with (
        mock.patch.object(MambaMixer2, "conv_ssm_forward") as original,
        vllm_layers.in_step(layer, metadata),
    ):
        layer.conv_ssm_forward(projected, output)
    original.assert_called_once_with(projected, output)
    assert reason in warnings()[0] and not layer._ssd_kernels_warmed_up
    assert (server.pages[0] == -1).all() and not output.any()
