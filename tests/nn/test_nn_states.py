"""`initial_state` and `return_final_state`, and what mamba_ssm's subclasses use of a layer."""

import pytest
import torch
from support.children import changed, pre_hook, wrapper
from support.layers import (
    LAYERS,
    MAIN_LAYERS,
    MAIN_MIXERS,
    WIDTH,
    assert_near,
    make,
    of_module,
    tokens,
)
from torch.utils.checkpoint import checkpoint

from ssm_cuda import nn

each_layer = pytest.mark.parametrize("name", LAYERS)
each_model = pytest.mark.parametrize("name", MAIN_LAYERS)
both_mambas = pytest.mark.parametrize("name", ["mamba", "mamba2"])
main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)


def in_pieces(call, x, lengths=(1, 0, 2, 36, 1)):
    states, outputs = None, []
    for piece in x.split(lengths, 1):
        y, states = call(piece, initial_state=states, return_final_state=True)
        outputs.append(y)
    return torch.cat(outputs, 1), *states


def whole(layer, x):
    return in_pieces(layer, x, x.shape[1])


def as_real(results):
    return {k: torch.view_as_real(t) if t.is_complex() else t for k, t in results.items()}


@each_layer
def test_gradients_flow_across_calls(name, device):
    layer, x = make(name, device), tokens(2, 40, device)
    found = as_real(of_module(layer, x, in_pieces))
    assert_near(found, as_real(of_module(layer, x, whole)))
    assert_near(of_module(layer, x, lambda *call: in_pieces(*call)[0]), of_module(layer, x))


@each_layer
@pytest.mark.parametrize("length", [2, 7])
@torch.no_grad()
def test_the_states_are_those_of_a_cache_and_are_not_changed(name, length, device):
    layer, x = make(name, device), tokens(2, length, device)
    cache = [state.normal_() for state in layer.allocate_inference_cache(2, 0)]
    given, before = (tuple(state.clone() for state in cache) for _ in range(2))
    y, states = layer(x, initial_state=given, return_final_state=True)
    assert torch.equal(layer(x, initial_state=given), y)
    assert all(map(torch.equal, given, before)) and not any(state._version for state in given)
    assert type(states) is tuple and [s.dtype for s in states] == [s.dtype for s in cache]
    for _ in range(2):  # The second step uses the final states as its cache.
        assert_near(
            *(as_real(dict(enumerate(each))) for each in ((y, *states), layer.step(x, *cache)))
        )
        y, *states = layer.step(x, *states)


@each_model
def test_the_gradient_of_a_learnt_state(name):
    layer, x = make(name).double(), tokens(2, 2).double()
    directions = [state.normal_() for state in layer.allocate_inference_cache(1, 0)]

    def call(sizes):
        pairs = zip(sizes, directions, strict=True)
        given = [(size * state).expand(2, *state.shape[1:]) for size, state in pairs]
        y, states = layer(x, initial_state=given, return_final_state=True)
        return torch.stack([y.square().sum(), *(state.abs().square().sum() for state in states)])

    assert torch.autograd.gradcheck(call, torch.ones(len(directions)).double().requires_grad_())


@main_mixers
def test_none_stands_for_zeros(name):
    layer, x = make(name), tokens(2, 5)
    zeros = layer.allocate_inference_cache(2, 0)
    states = [torch.randn_like(state) for state in zeros]
    for i, zero in enumerate(zeros):
        given, full = ([*states[:i], value, *states[i + 1 :]] for value in (None, zero))
        assert_near(layer(x, initial_state=given), layer(x, initial_state=full))


@main_mixers
def test_each_packed_sequence_has_its_own(name, device):
    layer, x = make(name, device), tokens(1, 9, device)
    given = [state.normal_() for state in layer.allocate_inference_cache(3, 0)]
    offsets = torch.tensor([0, 2, 2, 9], device=device)

    def packed(layer, x):
        y, states = layer(x, cu_seqlens=offsets, initial_state=given, return_final_state=True)
        return y, *states

    def apart(layer, x):
        results = [
            layer(piece, initial_state=[s[row, None] for s in given], return_final_state=True)
            for row, piece in enumerate(x.split([2, 0, 7], 1))
        ]
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 1), *map(torch.cat, zip(*states, strict=True))

    assert_near(of_module(layer, x, packed), of_module(layer, x, apart))


@both_mambas
@pytest.mark.parametrize("change", [pre_hook, wrapper])
def test_a_convolution_that_must_be_called(name, change):
    layer, x = changed(name, change, "conv1d"), tokens(2, 40)
    assert_near(of_module(layer, x, lambda *call: in_pieces(*call)[0]), of_module(layer, x))


def test_a_zero_state_learns_through_a_called_convolution():
    def gradient(layer):
        conv_state = layer.allocate_inference_cache(2, 0)[0].requires_grad_()
        y = layer(tokens(2, 5), initial_state=(conv_state, None))
        return torch.autograd.grad(y.square().sum(), conv_state)[0]

    hooked = make("mamba")
    hooked.conv1d.register_forward_hook(lambda *unused: None)
    assert_near(gradient(hooked), gradient(make("mamba")))


@each_model
@pytest.mark.parametrize("way", ["checkpointed", "compiled"])
@pytest.mark.costly(4)
def test_in_torch(name, way):
    torch.compiler.reset()
    layer, x = make(name), tokens(2, 8)

    def call(layer, x):
        return in_pieces(layer, x, (6, 2))

    def checkpointed(layer, x):
        return checkpoint(call, layer, x, use_reentrant=False)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    found = of_module(layer, x, compiled if way == "compiled" else checkpointed)
    assert_near(as_real(found), as_real(of_module(layer, x, call)))


@each_model
def test_bad_states(name):
    layer, x = make(name), tokens(2, 3)
    *first, last = layer.allocate_inference_cache(2, 0)
    entry = rf"initial_state\[{len(first)}\]"
    for given, error, words in [
        (last, TypeError, "initial_state must be a tuple of .*state, got Tensor"),
        ((*first, last, last), TypeError, "initial_state must be a tuple of .* items"),
        ((*first, last[:1]), ValueError, f"{entry} must have shape"),
        ((*first, last.real.int()), TypeError, f"{entry} must be .*, got int32"),
        ((*first, last.to("meta")), ValueError, f"{entry} must be on cpu"),
    ]:
        with pytest.raises(error, match=f"^{type(layer).__name__}: {words}"):
            layer(x, initial_state=given)
    with pytest.raises(ValueError, match="cannot go with inference_params"):
        layer(x, inference_params=nn.InferenceParams(3, 2), return_final_state=True)
    with pytest.raises(TypeError, match="return_final_state must be a bool"):
        layer(x, return_final_state="yes")


@main_mixers
def test_states_for_a_subclass(name):
    layer, x, params = make(name), tokens(2, 5), nn.InferenceParams(9, 2)
    states = layer._get_states_from_cache(params, 2)
    layer.step(x[:, :4], *states)
    params.seqlen_offset = 4
    assert_near(layer(x[:, 4:], inference_params=params), layer(x)[:, 4:])
    assert all(state.any() for state in layer._get_states_from_cache(params, 2))
    layer._get_states_from_cache(params, 2, initialize_states=True)
    assert not any(state.any() for state in states)


@pytest.mark.parametrize("own", [torch.nn.GELU(), torch.tanh])
def test_act_is_no_child_unless_a_subclass_sets_one(own):
    layer, x = nn.Mamba(WIDTH), tokens(1, 2)
    assert torch.equal(layer.act(x), torch.nn.functional.silu(x))
    assert "act" not in dict(layer.named_modules()) and "act" not in vars(layer)
    layer.act = own
    assert layer.act is own
