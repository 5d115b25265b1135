"""The layers' caches: refusals that change nothing, checkpointing, and compiled calls."""

import functools

import pytest
import torch
from support.layers import (
    MAIN_LAYERS,
    MAIN_MIXERS,
    WIDTH,
    assert_near,
    make,
    of_module,
    tokens,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

from ssm_cuda import nn

each_layer = pytest.mark.parametrize("name", MAIN_LAYERS)
both_mambas = pytest.mark.parametrize("name", ["mamba", "mamba2"])
main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)
# Compiling is slow, and only SISO hands its operators a view of the cache.
each_compiled = pytest.mark.parametrize(
    "name", [name for name in MAIN_LAYERS if "mimo" not in name]
)
each_grad_mode = pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
each_kind = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def used_cache(layer, slots=2):
    generator = torch.manual_seed(5)
    return [
        state.copy_(torch.randn(state.shape, generator=generator))
        for state in layer.allocate_inference_cache(slots, 0)
    ]


def params_of(states, **options):
    return nn.InferenceParams(0, 2, key_value_memory_dict={0: states}, **options)


def assert_refused(call, states, match=None):
    tensors = [state for state in states if torch.is_tensor(state) and not state.is_meta]
    before = [state.clone() for state in tensors]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=match):
        call()
    assert all(map(torch.equal, tensors, before))


def as_real(state):
    return torch.view_as_real(state) if state.is_complex() else state


def assert_same_states(states, expected):
    assert_near(*(dict(enumerate(map(as_real, each))) for each in (states, expected)))


BAD_STATES = {
    "shape": lambda state: state[:, 1:],
    "rank": lambda state: state[..., None],
    "rows": lambda state: state[:1],
    "type": lambda state: state.real.int(),
    "device": lambda state: state.to("meta"),
    "expanded": lambda state: state[:1].expand_as(state),
    "negation": lambda state: torch._neg_view(state),
    "missing": lambda state: None,
}


@each_layer
@each_grad_mode
@pytest.mark.parametrize("fault", BAD_STATES)
def test_a_bad_state_changes_nothing(name, grad_mode, fault, device):
    layer = make(name, device)
    for place in range(len(used_cache(layer))):
        states = used_cache(layer)
        states[place] = BAD_STATES[fault](states[place])
        for x in tokens(2, 4, device).split([1, 3], 1):
            with grad_mode():
                assert_refused(lambda: layer.step(x, *states), states, "state|cache")  # noqa: B023
                assert_refused(lambda: layer(x, inference_params=params_of(states)), states)  # noqa: B023


BAD_CALLS = [
    *((name, {"x": torch.ones(2, 3, WIDTH).int()}) for name in MAIN_LAYERS),
    *((name, {"seq_idx": torch.zeros(2, 4).int()}) for name in (*MAIN_MIXERS, "s5")),
    ("mamba", {"cu_seqlens": torch.tensor([0, 3])}),
    ("mamba2", {"x": torch.ones(1, 3, WIDTH), "cu_seqlens": torch.tensor([0, 4, 3])}),
    ("mamba3", {"x": torch.ones(1, 3, WIDTH), "cu_seqlens": torch.tensor([0, 4, 3])}),
    ("s5", {"gaps": torch.ones(3)}),
]


@each_grad_mode
@pytest.mark.parametrize(("name", "arguments"), BAD_CALLS)
def test_a_bad_call_neither_zeroes_nor_allocates(name, arguments, grad_mode):
    layer, arguments = make(name), dict(arguments)
    x, states = arguments.pop("x", tokens(2, 3)), used_cache(layer)
    empty = nn.InferenceParams(0, 2)
    with grad_mode():
        assert_refused(lambda: layer(x, inference_params=params_of(states), **arguments), states)
        assert_refused(lambda: layer(x, inference_params=empty, **arguments), [])
    assert not empty.key_value_memory_dict


@both_mambas
@torch.no_grad()
def test_slots_that_only_the_scan_would_refuse(name):
    layer, x = make(name), tokens(2, 2)
    states, slots = used_cache(layer, 6), torch.tensor([[2, 3], [4, 5]])
    keywords = {"dst_indices": slots, "has_initial_state": torch.ones(2, dtype=torch.bool)}
    assert_refused(lambda: layer.step(x, *states, **keywords), states, "dst_indices must have")
    smaller = states[0], states[1][:3]
    assert_refused(lambda: layer.step(x, *smaller, state_indices=slots[0]), states, "3 slots")


@main_mixers
def test_gradients_that_only_the_scan_would_refuse(name):
    layer, x = make(name).requires_grad_(False), tokens(2, 1)
    states, slots = used_cache(layer), torch.tensor([1, 0])
    layer.D.requires_grad_()
    assert_refused(lambda: layer.step(x, *states, state_indices=slots), states, "no derivative")
    states[1].requires_grad_()
    assert_refused(lambda: layer.step(x, *states), states, "leaf")


@torch.no_grad()
def test_a_bad_limit_changes_nothing():
    layer = make("mamba2", dt_limit=(0.6, 0.3))
    states = used_cache(layer)
    assert_refused(lambda: layer.step(tokens(2, 1), *states), states, "dt_limit")


@each_layer
@each_grad_mode
def test_a_cache_from_inference_mode(name, grad_mode):
    layer, x = make(name), tokens(2, 3)
    with torch.inference_mode():
        states = used_cache(layer)
    expected = layer.allocate_inference_cache(2, 0)
    with grad_mode():
        assert_near(layer(x, inference_params=params_of(states)), layer.step(x, *expected)[0])
    assert_same_states(states, expected)


def test_a_computed_state_passes_its_gradient_on():
    layer, x = make("gamma"), tokens(2, 3)
    start = torch.ones(2, 6, requires_grad=True)
    y = layer.step(x, start.clone())[0]
    # The layer is linear in its state, which starts as ones here and as zeros without a cache.
    assert_near(torch.autograd.grad(y.sum(), start)[0].sum(), (y - layer(x)).sum())


def train_in_pieces(layer, x, call, passes=1):
    """Three regions of two steps each, with backward passes after the cache has moved on."""
    params, outputs = nn.InferenceParams(0, 2), []

    def two_steps(piece):
        first = layer(piece[:, :2], inference_params=params)
        return torch.cat([first, layer.step(piece[:, 2:], *params.key_value_memory_dict[0])[0]], 1)

    x = x.detach().requires_grad_()
    for piece in x.split(3, 1):
        outputs.append(call(two_steps, piece))
        params.seqlen_offset += 3
    loss = torch.cat(outputs, 1).square().sum()
    layer.zero_grad()
    for _ in range(passes):
        loss.backward(retain_graph=True)
    states = dict(enumerate(map(as_real, params.key_value_memory_dict[0])))
    return states | {"x": x.grad} | {name: p.grad for name, p in layer.named_parameters()}


@each_layer
@each_kind
def test_several_checkpoints_share_a_cache(name, reentrant, device):
    layer, x = make(name, device), tokens(2, 9, device)
    found = train_in_pieces(layer, x, lambda f, x: checkpoint(f, x, use_reentrant=reentrant), 2)
    assert_near(found, train_in_pieces(layer, x, lambda f, x: f(x), 2))


def in_sequence(function, x):
    return checkpoint_sequential([function, torch.clone], 2, x, use_reentrant=False)


def selectively(function, x):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.clone.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("call", [in_sequence, selectively])
def test_other_forms_of_checkpoint(call):
    layer, x = make("mamba2"), tokens(2, 9)
    assert_near(train_in_pieces(layer, x, call), train_in_pieces(layer, x, lambda f, x: f(x)))


@each_layer
@each_kind
@torch.no_grad()
def test_a_checkpoint_without_gradients(name, reentrant):
    layer, x = make(name), tokens(2, 3).requires_grad_()
    states, expected = used_cache(layer), used_cache(layer)
    y = checkpoint(lambda x: layer.step(x, *states)[0], x, use_reentrant=reentrant)
    assert_near(y, layer.step(x, *expected)[0])
    assert_same_states(states, expected)


@each_layer
def test_a_cache_that_is_made_inside_a_checkpoint(name):
    def call(layer, x):
        states = used_cache(layer)
        return layer.step(x, *states)[0] * states[-1].abs().sum()

    layer, x = make(name), tokens(2, 3)
    found = of_module(layer, x, lambda layer, x: checkpoint(call, layer, x, use_reentrant=False))
    assert_near(found, of_module(layer, x, call))


@main_mixers
@pytest.mark.parametrize("mode", ["checkpoint", "reentrant", "compiled"])
def test_a_frozen_layer_on_pools_inside_a_checkpoint(name, mode, device):
    layer, x = make(name, device).requires_grad_(False), tokens(2, 1, device)
    slots, gain = torch.tensor([3, 1], device=device), torch.ones_like(x).requires_grad_()
    states, expected = used_cache(layer, 4), used_cache(layer, 4)

    def region(gain):
        return (gain * layer.step(x, *states, state_indices=slots)[0]).square()

    def call(gain):
        return checkpoint(region, gain, use_reentrant=mode == "reentrant")

    (torch.compile(call, backend="aot_eager") if mode == "compiled" else call)(
        gain
    ).sum().backward()
    assert_near(gain.grad, 2 * layer.step(x, *expected, state_indices=slots)[0].square())
    assert_same_states(states, expected)


def test_another_librarys_checkpoint_is_refused_before_the_second_step():
    layer, x = make("mamba"), tokens(2, 3)
    states = used_cache(layer)
    y = layer.step(x, *states)[0]
    y.register_hook(lambda grad: layer.step(x, *states))
    assert_refused(y.sum().backward, states, "running again in the backward pass")


@pytest.mark.costly(3)
@each_compiled
@each_kind
def test_a_compiled_layer_inside_a_checkpoint_whose_offset_moves_on(name, reentrant):
    layer, results = make(name), []
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for call in (
        layer,
        lambda x, **k: checkpoint(lambda x: compiled(x, **k), x, use_reentrant=reentrant),
    ):
        x, states = tokens(2, 3).requires_grad_(), used_cache(layer)
        params = params_of(states)
        y = call(x, inference_params=params)
        params.seqlen_offset += 3
        y.square().sum().backward()
        results.append(dict(enumerate(map(as_real, states))) | {"x": x.grad})
    assert_near(*results)


@pytest.mark.costly(3)
@each_compiled
@pytest.mark.parametrize(
    ("grad_mode", "backend"), [(torch.no_grad, "inductor"), (torch.enable_grad, "aot_eager")]
)
def test_one_graph_for_all_offsets(name, grad_mode, backend, device):
    layer, x = make(name, device), tokens(2, 1, device)
    pools, expected = used_cache(layer, 15), used_cache(layer, 15)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    # The first graph has the first values as constants, and the second has symbols.
    for offset in range(10):
        own, other = (
            params_of(
                [pool[2:] for pool in each], seqlen_offset=1 + offset, batch_size_offset=offset
            )
            for each in (pools, expected)
        )
        with grad_mode():
            assert_near(compiled(x, inference_params=own), layer(x, inference_params=other))
        assert_same_states(pools, expected)
    assert counter.frame_count <= 2


@each_layer
@each_grad_mode
def test_an_exported_step_has_public_operators_only(name, grad_mode):
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = make(name)

        def forward(self, x, states):
            return self.layer.step(x, *states)[0]

    step, x = Step(), tokens(2, 1)
    states, expected = used_cache(step.layer), used_cache(step.layer)
    with grad_mode():
        program = torch.export.export(step, (x, used_cache(step.layer)))
        assert_near(program.module()(x, states), step(x, expected))
    assert_same_states(states, expected)
    assert "ssm_cuda." in str(program.graph) and "ssm_cuda._" not in str(program.graph)
