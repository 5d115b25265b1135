"""The layers under torch.func, differentiated twice and in forward mode, and their FLOPs."""

import copy

import pytest
import torch
from support.layers import (
    BIMAMBAS,
    LAYERS,
    MAIN_LAYERS,
    MAIN_MIXERS,
    MAMBAS,
    MIXERS,
    WIDTH,
    assert_near,
    in_parts,
    make,
    tokens,
)
from support.transforms import calls_of, flops_of
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.utils.flop_counter import FlopCounterMode

each_layer = pytest.mark.parametrize("name", LAYERS | BIMAMBAS)
each_model = pytest.mark.parametrize("name", ["mamba", "bimamba", "mamba2"])


def loss_of(layer):
    def loss(parameters, x, packing):
        return functional_call(layer, parameters, x, packing).float().square().mean()

    return loss


def gradients_by_autograd(layer, x, packing):
    names, parameters = zip(*layer.named_parameters(), strict=True)
    found = torch.autograd.grad(layer(x, **packing).float().square().mean(), parameters)
    return dict(zip(names, found, strict=True))


def sample_of(results, index):
    return {name: value[index] for name, value in results.items()}


@each_layer
@pytest.mark.parametrize("packed", [None, "seq_idx", "cu_seqlens"])
def test_per_sample_gradients(name, packed, device):
    layer, x = make(name, device), tokens(3, 9, device)[:, None]
    marks = {
        "seq_idx": torch.arange(9) // torch.tensor([2, 4, 9])[:, None, None],
        "cu_seqlens": torch.tensor([[0, 2, 9], [0, 0, 9], [0, 7, 9]]),
    }
    packing = {packed: marks[packed].to(device)} if packed and name in MIXERS | BIMAMBAS else {}
    found = vmap(grad(loss_of(layer)), (None, 0, 0))(dict(layer.named_parameters()), x, packing)
    for index in range(3):
        expected = gradients_by_autograd(layer, x[index], sample_of(packing, index))
        assert_near(sample_of(found, index), expected)


@pytest.mark.parametrize("name", MAIN_MIXERS)
def test_per_sample_gradients_under_autocast(name, device):
    layer, x = make(name, device), tokens(2, 9, device)[:, None]
    with torch.autocast(device, torch.bfloat16):
        found = vmap(grad(loss_of(layer)), (None, 0, None))(dict(layer.named_parameters()), x, {})
        expected = gradients_by_autograd(layer, x[1], {})
    assert_near(sample_of(found, 1), expected, torch.bfloat16)


@each_model
def test_the_fused_kernels_serve_torch_func(name):
    layer, x = make(name), tokens(3, 9)[:, None]
    parameters, loss = dict(layer.named_parameters()), loss_of(layer)
    forward, backward = f"_{name}_mixer_forward", f"_{name}_mixer_backward"
    of_parameters = vmap(grad(loss), (None, 0, None))
    assert calls_of(lambda: of_parameters(parameters, x, {})) == {forward: 1, backward: 3}
    of_input = vmap(grad(loss, argnums=1), (None, 0, None))
    assert calls_of(lambda: of_input(parameters, x, {})) == {forward: 1, backward: 1}


@each_layer
def test_ensemble(name, device):
    layers, x = [make(name, device) for _ in range(2)], tokens(2, 9, device)
    with torch.no_grad():
        for parameter in layers[1].parameters():
            parameter *= 0.8
    parameters, loss = stack_module_state(layers)[0], loss_of(layers[0])
    by_transform = vmap(grad(loss), (0, None, None))(parameters, x, {})
    vmap(loss, (0, None, None))(parameters, x, {}).sum().backward()
    by_backward = {name: parameter.grad for name, parameter in parameters.items()}
    for index, layer in enumerate(layers):
        expected = gradients_by_autograd(layer, x, {})
        assert_near(sample_of(by_transform, index), expected)
        assert_near(sample_of(by_backward, index), expected)


def against_float64(compute, layer, x):
    assert_near(compute(layer, x), compute(copy.deepcopy(layer).cpu().double(), x.cpu().double()))


@each_layer
def test_gradient_penalty(name, device):
    def compute(layer, x):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return {"x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}

    against_float64(compute, make(name, device), tokens(2, 5, device))


@each_layer
@pytest.mark.parametrize("trains", [False, True])
def test_forward_mode(name, trains, device):
    def compute(layer, x):
        with forward_ad.dual_level(), torch.set_grad_enabled(trains):
            y = layer(forward_ad.make_dual(x, x.flip(1)))
            return {"tangent": forward_ad.unpack_dual(y).tangent}

    against_float64(compute, make(name, device), tokens(2, 5, device))


@pytest.mark.parametrize("name", MAIN_LAYERS)
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.costly(2)
def test_hessian(name, outer, device):
    def compute(layer, x):
        return {"hessian": outer(jacrev(lambda x: layer(x).square().sum()))(x)}

    against_float64(compute, make(name, device), tokens(1, 3, device))


@each_layer
@torch.no_grad()
def test_jacobian_without_a_graph(name, device):
    layer, x = make(name, device), tokens(1, 3, device)
    assert_near({"jacobian": jacrev(layer)(x)}, {"jacobian": jacfwd(layer)(x)})


def training_flops(layer, x):
    return flops_of(lambda: layer(x).sum().backward())


@pytest.mark.parametrize("name", MAMBAS | BIMAMBAS)
def test_flops_are_the_same_fused_and_in_parts(name):
    layers, x = (make(name), in_parts(name, "cpu")), tokens(2, 9)
    with torch.no_grad():
        (forward,) = {flops_of(lambda layer=layer: layer(x)) for layer in layers}
    assert {training_flops(layer, x.requires_grad_()) for layer in layers} == {3 * forward}
    for learnt, _ in layers[0].named_parameters():
        for layer in layers:
            layer.requires_grad_(False).get_parameter(learnt).requires_grad_()
        assert len({training_flops(layer, x.detach()) for layer in layers}) == 1, learnt


@each_model
def test_the_counter_sees_the_fused_operator(name):
    with FlopCounterMode(display=False) as counter:
        make(name)(tokens(2, 9))
    fused = getattr(torch.ops.ssm_cuda, f"_{name}_mixer_forward")
    assert counter.get_flop_counts()["Global"][fused] > 0


@torch.no_grad()
def test_flops_of_mamba_by_hand():
    layer, dim, states, rank = make("mamba"), 2 * WIDTH, 16, 1
    projections = WIDTH * 2 * dim + dim * (rank + 2 * states) + rank * dim + dim * WIDTH
    per_token = 2 * (projections + 4 * dim + 3 * dim * states)
    assert flops_of(lambda: layer(tokens(2, 9))) == 18 * per_token
    cache = layer.allocate_inference_cache(2, 0)
    assert flops_of(lambda: layer.step(tokens(2, 1), *cache)) == 2 * per_token
