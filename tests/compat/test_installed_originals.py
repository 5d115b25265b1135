"""Against mamba_ssm and causal_conv1d themselves, where they are installed, on a GPU."""

import copy

import baselines
import pytest
import torch
from support.layers import assert_near, by_hand, of_module, with_gradients

from ssm_cuda import _testing, nn
from ssm_cuda.compat import causal_conv1d, mamba_ssm

WIDTH = 256
LAYERS = {
    "mamba": ("Mamba", "mamba_simple", {}),
    "mamba-plain": ("Mamba", "mamba_simple", {"use_fast_path": False, "bias": True, "d_conv": 3}),
    "mamba2": ("Mamba2", "mamba2", {}),
    "mamba2-plain": ("Mamba2", "mamba2", {"use_mem_eff_path": False, "ngroups": 2}),
}


@pytest.fixture
def real(cuda, monkeypatch):
    """Gives a module of mamba_ssm, whose float32 products are then of full precision."""
    if not baselines.causal_conv1d() or not baselines.mamba_ssm("ops.selective_scan_interface"):
        pytest.skip("mamba_ssm and causal_conv1d are not both installed")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")
    return baselines.mamba_ssm


def both_layers(real, name, dtype=torch.float32):
    """Ours and theirs, each made from the same seed."""
    kind, module, options = LAYERS[name]
    layers = []
    for source in (nn, real(f"modules.{module}")):
        torch.manual_seed(0)
        layers.append(getattr(source, kind)(WIDTH, **options, layer_idx=0, device="cuda").to(dtype))
    return layers


def tokens(batch, length):
    return torch.randn(batch, length, WIDTH, generator=torch.manual_seed(1)).cuda()


@pytest.mark.parametrize("name", LAYERS)
def test_same_weights_outputs_and_gradients(name, real):
    ours, theirs = both_layers(real, name)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(theirs.state_dict(), strict=True)
    x = tokens(2, 304)
    assert_near(of_module(ours, x), of_module(theirs, x))


def assert_as_near_to_float64(ours, theirs, x, in_float64=None):
    ours.load_state_dict(theirs.state_dict(), strict=True)
    exact = of_module(copy.deepcopy(ours).double(), x.double(), in_float64)
    results = of_module(ours, x), of_module(theirs, x)
    errors = {k: [_testing.relative_error(each[k], exact[k]) for each in results] for k in exact}
    for key, (own, other) in errors.items():
        print(f"{type(ours).__name__} {key}: {own:.1e}, mamba_ssm {other:.1e}")
    assert all(other < 0.1 and own < 2 * other for own, other in errors.values()), errors


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_bfloat16_is_as_near_to_float64(name, real):
    layers = both_layers(real, name, torch.bfloat16)
    assert_as_near_to_float64(*layers, tokens(2, 304).bfloat16(), by_hand)


def test_mamba3_is_as_near_to_float64(cuda):
    """Its SISO kernels compute in bfloat16 whatever they are given, and need only Triton."""
    if not (module := baselines.mamba_ssm("modules.mamba3")):
        pytest.skip("mamba_ssm is not installed, or has no Mamba-3")
    activation = "heavy_tail" if hasattr(module, "heavy_tail_activation") else "softplus"
    torch.manual_seed(0)
    width, factory = 2048, {"device": cuda, "dtype": torch.bfloat16}
    ours, theirs = (
        nn.Mamba3(width, A_activation=activation, **factory),
        module.Mamba3(width, **factory),
    )
    assert_as_near_to_float64(ours, theirs, torch.randn(2, 304, width, **factory))


def test_packed_sequences(real):
    x, seq_idx = tokens(1, 304), (torch.arange(304, device="cuda")[None] // 110).int()
    ours, theirs = (
        of_module(layer, x, lambda layer, x: layer(x, seq_idx=seq_idx))
        for layer in both_layers(real, "mamba2")
    )
    assert_near(ours, theirs)


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@torch.no_grad()
def test_generation_and_its_cache(name, real):
    def generate(layer):
        params, pieces = nn.InferenceParams(304, 2), []
        for piece in tokens(2, 307).split([304, 1, 1, 1], 1):
            pieces.append(layer(piece, inference_params=params))
            params.seqlen_offset += piece.shape[1]
        return dict(enumerate([*pieces, *params.key_value_memory_dict[0]]))

    assert_near(*map(generate, both_layers(real, name)))


def assert_same_function(ours, theirs, arguments, **options):
    leaves = {name: value.requires_grad_() for name, value in arguments.items()}
    results = [with_gradients(lambda f=f: f(**leaves, **options), **leaves) for f in (ours, theirs)]
    assert_near(*results)


def test_selective_scan_fn(real):
    a = _testing.selective_scan_arguments(2, 64, 300, groups=2, device="cuda")
    renamed = {"u": a["x"], "delta": a["dt"], "delta_bias": a["dt_bias"]}
    assert_same_function(
        mamba_ssm.selective_scan_fn, real("ops.selective_scan_interface").selective_scan_fn,
        renamed | {name: a[name] for name in "ABCDz"}, delta_softplus=True,
    )  # fmt: skip


def test_mamba_chunk_scan_combined(real):
    a = _testing.chunk_scan_arguments(2, 304, 8, groups=2, device="cuda")
    assert_same_function(
        mamba_ssm.mamba_chunk_scan_combined,
        real("ops.triton.ssd_combined").mamba_chunk_scan_combined,
        {name: a[name] for name in (*"xABCDz", "dt", "dt_bias")}
        | {"initial_states": a["initial_state"]},
        chunk_size=128, dt_softplus=True, return_final_states=True,
    )  # fmt: skip


@pytest.mark.parametrize("with_states", [False, True])
def test_causal_conv1d_fn(with_states, real):
    """Past 32 channels, theirs misreads a final state's gradient that is not channel-last."""
    a = _testing.causal_conv1d_arguments(2, 32, 300, channel_last=with_states, device="cuda")
    states = {"initial_states": a["initial_state"].mT.contiguous().mT} if with_states else {}
    assert_same_function(
        causal_conv1d.causal_conv1d_fn, baselines.causal_conv1d().causal_conv1d_fn,
        {name: a[name] for name in ("x", "weight", "bias")} | states,
        activation="silu", return_final_states=with_states,
    )  # fmt: skip
