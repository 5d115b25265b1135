"""`BiMamba` against two `Mamba` layers, of which one gets the flipped sequence."""

import pytest
import torch
from support.children import pre_hook, wrapper
from support.layers import WIDTH, assert_near, by_hand, exact_of_module, of_module, tokens
from torch.func import functional_call

from ssm_cuda import nn

VIM_PARAMETERS = (
    "gamma A_log D A_b_log D_b in_proj.weight conv1d.weight conv1d.bias x_proj.weight "
    "dt_proj.weight dt_proj.bias conv1d_b.weight conv1d_b.bias x_proj_b.weight dt_proj_b.weight "
    "dt_proj_b.bias out_proj.weight"
)
OPTIONS = [{}, {"if_divide_out": True, "init_layer_scale": 0.5}]
each_form = pytest.mark.parametrize("options", OPTIONS, ids=["added", "averaged"])


def make(device="cpu", **options):
    torch.manual_seed(0)
    layer = nn.BiMamba(WIDTH, d_state=5, dt_min=0.05, dt_max=0.8, **options)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter += 0.15 * torch.randn_like(parameter) - 2 * name.endswith("_log")
    return layer.to(device)


class OneWay(nn.Mamba):
    forward = by_hand


def by_flipping(layer, x):
    own = dict(layer.named_parameters())
    one_way = OneWay(WIDTH, d_state=5)
    names = [name for name, _ in one_way.named_parameters()]
    backward = {
        name.replace("_b.", ".").replace("A_b", "A").removesuffix("_b"): name for name in own
    }
    y = functional_call(one_way, {name: own[name] for name in names}, x)
    y = y + functional_call(one_way, {name: own[backward[name]] for name in names}, x.flip(1)).flip(
        1
    )
    return y * own.get("gamma", 1) / (2 if layer.if_divide_out else 1)


@each_form
@pytest.mark.parametrize("is_fused", [False, True])
def test_outputs_and_gradients(options, is_fused, device):
    layer, x = make(device, **options, use_fast_path=is_fused), tokens(2, 37, device)
    assert_near(of_module(layer, x), exact_of_module(layer, x, by_flipping))


@pytest.mark.parametrize(
    ("is_fused", "operator", "calls"), [(True, "bimamba_mixer", 1), (False, "selective_scan", 2)]
)
def test_nothing_is_flipped(is_fused, operator, calls):
    with torch.profiler.profile() as trace:
        make(use_fast_path=is_fused)(tokens(2, 9)).sum().backward()
    names = [event.name for event in trace.events()]
    assert names.count(f"ssm_cuda::_{operator}_backward") == calls and "aten::flip" not in names


def test_a_hooked_output_projection_sees_the_average():
    layer, x, seen = make(if_divide_out=True, bias=True), tokens(2, 9), []
    expected = of_module(layer, x)
    layer.out_proj.register_forward_hook(lambda module, inputs, y: seen.append(y))
    assert_near(of_module(layer, x), expected)
    with torch.no_grad():
        layer(x)
    assert_near(dict(enumerate(seen)), {0: expected[0], 1: expected[0]})


def test_second_derivatives_run_in_each_direction():
    def penalty(layer, x):
        return torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)[0]

    x = tokens(1, 5)
    assert_near(of_module(make(), x, penalty), exact_of_module(make(), x, penalty))


def test_the_parameters_are_those_of_vim():
    names = {name for name, _ in make(init_layer_scale=1.0).named_parameters()}
    assert names == set(VIM_PARAMETERS.split())


@pytest.mark.parametrize("with_states", [False, True])
def test_a_padded_row_is_the_row_alone(with_states, device):
    layer, x = make(device), tokens(3, 8, device)
    mask = torch.tensor(
        [[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0], [0, 1, 0, 1, 1, 0, 1, 0]]
    )
    mask = mask.bool().to(device)
    spoiled = x.masked_fill(~mask[..., None], torch.nan)
    found = layer(spoiled, attention_mask=mask, return_final_state=with_states)
    y, states = found if with_states else (found, ())
    assert not y[~mask].any()
    for row in range(3):
        alone, after = layer(x[row, mask[row]][None], return_final_state=True)
        assert_near(y[row, mask[row]], alone[0])
        for state, expected in zip(states, after, strict=False):
            assert_near(state[row], expected[0])


@pytest.mark.parametrize("change", [None, pre_hook, wrapper])
@pytest.mark.parametrize("form", ["seq_idx", "cu_seqlens"])
def test_packed_sequences_are_apart(change, form, device, without_tf32):
    layer, x = make(device), tokens(1, 9, device)
    if change is not None:
        change(layer, "conv1d_b")
    marks = [[0, 0, 1, 1, 1, 1, 1, 1, 1]] if form == "seq_idx" else [0, 2, 9]
    apart = torch.cat([layer(piece) for piece in x.split([2, 7], 1)], 1)
    assert_near(layer(x, **{form: torch.tensor(marks, device=device)}), apart)


@pytest.mark.parametrize("change", [pre_hook, wrapper])
def test_a_changed_backward_convolution_takes_effect(change):
    layer, x = make(), tokens(2, 9)
    before = layer(x)
    change(layer, "conv1d_b")
    assert not torch.allclose(layer(x), before, atol=1e-3)
    assert_near(layer(x, return_final_state=True)[0], layer(x))


def test_each_half_continues_from_the_other_halfs_states(device):
    layer, x = make(device), tokens(2, 20, device)
    left, right = x.split([13, 7], 1)
    from_left = layer(left, return_final_state=True)[1][:2]
    from_right = layer(right, return_final_state=True)[1][2:]
    halves = [
        layer(left, initial_state=(None, None, *from_right)),
        layer(right, initial_state=(*from_left, None, None)),
    ]
    assert_near(torch.cat(halves, 1), layer(x))
    zeros = layer.allocate_inference_cache(2, 0)
    assert_near(layer(x, initial_state=zeros), layer(x))


def test_it_compiles_as_one_graph():
    layer, x = make(init_layer_scale=0.5), tokens(2, 9)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_near(of_module(layer, x, lambda _, x: compiled(x)), of_module(layer, x))


def test_refusals():
    layer, x = make(layer_idx=0), tokens(2, 3)
    with pytest.raises(ValueError, match="BiMamba: a later token changes"):
        layer(x, inference_params=nn.InferenceParams(9, 2))
    with pytest.raises(ValueError, match="BiMamba: a later token changes"):
        layer.step(x, *layer.allocate_inference_cache(2, 0))
    with pytest.raises(ValueError, match='bimamba_type must be "v2"'):
        make(bimamba_type="v1")
