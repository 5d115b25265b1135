"""The layers in 16 bits, and with stray float64 tensors."""

import copy

import pytest
import torch
from support.layers import (
    MAIN_LAYERS,
    assert_near,
    make,
    of_module,
    operators_run,
    tokens,
)

from ssm_cuda import _testing, nn

each_layer = pytest.mark.parametrize("name", MAIN_LAYERS)
each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


@each_half
def test_s5_keeps_its_modes_when_it_is_cast(dtype, device):
    torch.manual_seed(0)
    layer, x = nn.S5(16, 256).to(device), tokens(2, 200, device).to(dtype)
    with torch.no_grad():
        for parameter in (layer.B, layer.C):
            parameter.copy_(parameter.to(dtype))
    layer(x.float()).sum().backward()
    expected, gradient = layer(x.float()), layer.frequency.grad.clone()
    layer.to(dtype)
    assert layer.B.dtype == dtype and torch.equal(layer.frequency.grad, gradient)
    assert_near(layer(x), expected, dtype)
    assert {p.dtype for p in layer.double().parameters()} == {torch.float64}


@each_half
def test_s5_built_in_16_bits(dtype):
    layer = nn.S5(16, 256, dtype=dtype)
    assert torch.equal(layer.frequency, nn.S5(16, 256).frequency)
    assert layer(tokens(1, 5).to(dtype)).isfinite().all()


def test_s5_loads_a_state_dict_that_is_all_bfloat16():
    saved = {name: value.bfloat16() for name, value in make("s5").state_dict().items()}
    loaded, assigned, x = make("s5").bfloat16(), make("s5"), tokens(2, 9).bfloat16()
    loaded.load_state_dict(saved)
    assigned.load_state_dict(saved, assign=True)
    assert torch.equal(loaded(x), assigned(x))


@each_half
@pytest.mark.parametrize("name", ["log_dt", "log_damping", "frequency"])
def test_s5_refuses_modes_that_were_rounded_behind_its_back(name, dtype):
    """FSDP's mixed precision casts parameters without asking their module."""
    layer = nn.S5(16, 256)
    getattr(layer, name).data = getattr(layer, name).data.to(dtype)
    with pytest.raises(ValueError, match=f"{name} has been rounded to {dtype}"):
        layer(tokens(1, 5))


def assert_on_the_kernels(call, usual):
    """`operators_run` would miss the reference's work, so an operator would be missing."""
    assert operators_run(call) == operators_run(usual) != set()
    assert_near(call(), usual())


def test_float64_gaps():
    layer, x, gaps = make("s5"), tokens(2, 9), torch.rand(2, 9)
    assert_on_the_kernels(lambda: layer(x, gaps=gaps.double()), lambda: layer(x, gaps=gaps))


def test_a_float64_gate_or_weight_of_the_norm():
    norm, wide = nn.RMSNorm(16), nn.RMSNorm(16, dtype=torch.float64)
    x, z = tokens(2, 3), tokens(2, 3, seed=2)
    assert_on_the_kernels(lambda: wide(x, z.double()), lambda: norm(x, z))


@each_layer
def test_a_float64_parameter(name):
    layer, x = make(name), tokens(2, 9)
    for key in [key for key, _ in layer.named_parameters() if "proj.weight" not in key]:
        wide = copy.deepcopy(layer)
        wide.get_parameter(key).data = wide.get_parameter(key).data.double()
        assert_on_the_kernels(lambda wide=wide: of_module(wide, x), lambda: of_module(layer, x))


@each_layer
@torch.no_grad()
def test_a_float64_cache(name):
    layer, x = make(name), tokens(2, 9)
    states = layer.allocate_inference_cache(2, 0, dtype=torch.float64)
    assert any("scan" in op for op in operators_run(lambda: layer.step(x[:, :8], *states)))
    assert_near(layer.step(x[:, 8:], *states)[0], layer(x)[:, 8:])


@torch.no_grad()
def test_a_float64_pool_keeps_its_other_slots():
    layer, x, slots = make("mamba2"), tokens(2, 1), torch.tensor([2, 0])
    pools = [pool.fill_(0.1) for pool in layer.allocate_inference_cache(3, 0, torch.float64)]
    usual = [pool.float() for pool in pools]
    layer.step(x, *usual, state_indices=slots)
    assert "state_update" in operators_run(lambda: layer.step(x, *pools, state_indices=slots))
    for pool, other in zip(pools, usual, strict=True):
        assert (pool[1] == 0.1).all() and _testing.relative_error(other, pool) < 1e-7
