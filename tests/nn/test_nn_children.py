"""Whatever wraps, hooks, replaces or offloads a layer's child takes effect in every mode."""

import copy

import pytest
import torch
from support import children as changes
from support import seq_idx_of
from support.children import CHILDREN, bent, calling_each_child, changed, exact_results
from support.layers import MAIN_LAYERS, MAIN_MIXERS, assert_near, make, of_module, tokens
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import prune

from ssm_cuda import nn

pytestmark = pytest.mark.usefixtures("without_tf32")

CHANGES = "hook pre_hook backward_hook wrapper subclass parametrization pruning lora"
each_change = pytest.mark.parametrize(
    ("name", "change", "child"),
    [
        pytest.param(name, getattr(changes, change), child, id=f"{name}-{change}-{child}")
        for name, children in CHILDREN.items()
        for change in CHANGES.split()
        for child in children
        if change != "lora" or not child.endswith("norm")
    ],
)
each_layer = pytest.mark.parametrize("name", MAIN_LAYERS)
main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)


def in_steps(layer, x, lengths=(1, 1, 5, 0, 1, 1)):
    states = layer.allocate_inference_cache(len(x), 0)
    return torch.cat([layer.step(piece, *states)[0] for piece in x.split(lengths, 1)], 1)


def with_params(layer, x):
    params, outputs = nn.InferenceParams(0, len(x)), []
    for piece in x.split([2, 6, 1], 1):
        outputs.append(layer(piece, inference_params=params))
        params.seqlen_offset += piece.shape[1]
    return torch.cat(outputs, 1)


def in_pools(layer, x):
    """Two rows get a packed prefill in used slots, some drafts, and a step with padding."""
    pools = [pool.fill_(2) for pool in layer.allocate_inference_cache(6, 0)]

    def step(x, **lists):
        tensors = {name: torch.tensor(values, device=x.device) for name, values in lists.items()}
        return layer.step(x, *pools, **tensors)[0]

    first = step(
        x[:, :6].flatten(0, 1)[None], state_indices=[4, 1], cu_seqlens=[0, 6, 12],
        has_initial_state=[False, False],
    )  # fmt: skip
    kept = [2, 5] if isinstance(layer, nn.Mamba3) else [[0, 2], [3, 5]]
    drafts = step(x[:, 6:8], state_indices=[4, 1], dst_indices=kept)
    last = step(x[[0, 0, 1], 8:], state_indices=[2, -1, 5])
    return torch.cat([first.view(2, 6, -1), drafts, last[[0, 2]]], 1)


def assert_generates(layer, x, expected):
    is_mamba = isinstance(layer, nn.Mamba | nn.Mamba2 | nn.Mamba3)
    with torch.no_grad():
        for mode in (in_steps, with_params, in_pools) if is_mamba else (in_steps, with_params):
            assert_near(mode(layer, x), expected)
    assert_near(in_steps(layer, x), expected)


@each_change
def test_training_and_generating(name, change, child, device):
    layer, x = changed(name, change, child, device), tokens(2, 9, device)
    exact = exact_results(name, change, child, x)
    assert_near(of_module(layer, x), exact)
    assert_generates(layer, x, exact[0])


@each_change
def test_packed_sequences(name, change, child, device):
    layer, x = changed(name, change, child, device), tokens(1, 9, device)
    x[:, 3] = 0  # As a masked token is. It is still a step of its sequence.

    def apart(layer, x):
        return torch.cat([calling_each_child(layer, piece) for piece in x.split([2, 1, 6], 1)], 1)

    exact = exact_results(name, change, child, x, apart)
    offsets = torch.tensor([0, 2, 2, 3, 9], device=device)
    labels = seq_idx_of(9, [2, 3], device)[None]
    assert_near(of_module(layer, x, lambda layer, x: layer(x, cu_seqlens=offsets)), exact)
    assert_near(of_module(layer, x, lambda layer, x: layer(x, seq_idx=labels)), exact)


@main_mixers
def test_global_hooks(name, device):
    layer, x = make(name, device), tokens(2, 9, device)
    with register_module_forward_hook(lambda m, _, y: None if m is layer else bent(y)):
        exact = exact_results(name, None, "", x)
        assert_near(of_module(layer, x), exact)
        assert_generates(layer, x, exact[0])


@each_layer
def test_offloading(name, device):
    import accelerate  # It takes seconds to import.

    layer, x = make(name, device), tokens(2, 9, device)
    offloaded = accelerate.cpu_offload(copy.deepcopy(layer), torch.device(device))
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    assert_near(offloaded(x), layer(x))
    assert_generates(offloaded, x, layer(x))


@each_layer
def test_pruning_of_the_layers_own_parameters(name):
    layer, x = prune.l1_unstructured(make(name), "D", 0.5), tokens(2, 9)
    with torch.no_grad():
        layer.D_orig.mul_(3)
        assert_near(in_steps(layer, x), layer(x))


def test_forward_may_call_step():
    class Stepping(nn.Mamba):
        def forward(self, x, states):
            return self.step(x, *states)[0]

    layer, x = make("mamba"), tokens(2, 9)
    expected, layer.__class__ = layer(x), Stepping
    layer.register_forward_hook(lambda module, inputs, y: 2 * y)
    assert_near(layer(x, layer.allocate_inference_cache(2, 0)), 2 * expected)


@main_mixers
def test_a_hook_brings_a_gradient_into_a_frozen_layer(name):
    layer, x = make(name).requires_grad_(False), tokens(2, 9)
    shift = torch.zeros((), requires_grad=True)
    layer.in_proj.register_forward_hook(lambda module, inputs, y: y + shift)
    outputs = layer(x), layer.step(x, *layer.allocate_inference_cache(2, 0))[0]
    assert_near(*(torch.autograd.grad(y.square().sum(), shift)[0] for y in outputs))


@pytest.mark.parametrize("difference", ["groups", "bias", "no weight"])
def test_another_norm_of_the_same_class(difference):
    layer, x = make("mamba2"), tokens(2, 9)
    if difference == "groups":
        layer.norm.group_size = 8
    elif difference == "bias":
        layer.norm.bias = torch.nn.Parameter(torch.ones(32))
    else:
        layer.norm.weight = None
    assert_near(of_module(layer, x), of_module(layer, x, calling_each_child))


@pytest.mark.parametrize("options", [{"groups": 4}, {"kernel_size": 2, "dilation": 3}])
def test_another_convolution_of_the_same_class(options):
    layer, x = make("mamba"), tokens(2, 9)
    layer.conv1d = torch.nn.Conv1d(32, 32, padding=3, **{"kernel_size": 4, "groups": 32} | options)
    expected = of_module(layer, x, calling_each_child)
    assert_near(of_module(layer, x), expected)
    assert_generates(layer, x, expected[0])


@pytest.mark.parametrize("options", [{"padding": 6, "dilation": 2}, {"padding": 2}])
def test_a_convolution_that_the_cache_cannot_serve(options):
    layer, x = make("mamba"), tokens(2, 9)
    layer.conv1d = torch.nn.Conv1d(32, 32, 4, groups=32, **options)
    assert_near(layer(x), calling_each_child(layer, x))
    states = layer.allocate_inference_cache(2, 0)
    with torch.no_grad(), pytest.raises(ValueError, match="must be causal and read at most"):
        layer.step(x, *states)
    assert not any(state.any() for state in states)


def test_a_weight_with_its_own_product():
    class Doubling(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return 2 * result if function is torch.nn.functional.linear else result

    layer, x = make("mamba2"), tokens(2, 9)
    expected = 2 * layer(x)
    layer.out_proj.weight = Doubling(layer.out_proj.weight.detach())
    assert_near(layer(x), expected)
