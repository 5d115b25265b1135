"""The layers inside the rest of PyTorch, and what they save for the backward pass."""

import copy
import pickle

import pytest
import torch
from support import assert_same_bits, sampling
from support.layers import (
    LAYERS,
    MAIN_LAYERS,
    MAIN_MIXERS,
    assert_near,
    make,
    of_module,
    tokens,
)
from torch.utils.checkpoint import checkpoint

from ssm_cuda import nn

main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def saved_per_token(call, x):
    """In values for each channel of the scan. What does not grow with the length cancels."""

    def saved_bytes(x):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            call(x.clone().requires_grad_())
        return sum(sizes.values())

    return (saved_bytes(x.repeat(1, 2, 1)) - saved_bytes(x)) / (2 * x.nbytes)


@pytest.mark.parametrize(
    ("kind", "states", "most", "compiled"),
    [
        *((nn.Mamba, 16, 3.1, compiled) for compiled in (False, True)),
        *((nn.Mamba2, 128, 3.7, compiled) for compiled in (False, True)),
        (nn.Mamba, 64, 2.7, False),
        (nn.BiMamba, 16, 4.7, False),
    ],
)
def test_training_saves_little(kind, states, most, compiled):
    """The input is half a value and its projection a little over two.

    Mamba adds half a value of checkpoints if its N is 16, and Mamba-2 adds the scan's result.
    BiMamba adds both directions' checkpoints, and the input of `out_proj`.
    """
    layer = kind(768, states)
    call = torch.compile(layer, fullgraph=True, dynamic=True) if compiled else layer
    assert 2.5 <= saved_per_token(call, torch.randn(2, 32, 768)) < most


@pytest.mark.costly(5)
@pytest.mark.parametrize("name", [*(name for name in LAYERS if name != "mamba3-mimo"), "bimamba"])
def test_one_graph_for_all_lengths(name, device):
    layer = make(name, device)
    backend = sampling.compiler() if name in MAIN_MIXERS else "aot_eager"
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for length in (63, 64, 257):
        x = tokens(3, length, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_near(of_module(layer, x, lambda _, x: compiled(x)), of_module(layer, x))


@main_mixers
def test_compiled_with_packing_and_autocast(name, device):
    layer, x = make(name, device), tokens(1, 40, device)
    offsets = torch.tensor([0, 7, 40], device=device)

    def call(layer, x):
        with torch.autocast(device, torch.bfloat16):
            return layer(x, cu_seqlens=offsets)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_near(of_module(layer, x, compiled), of_module(layer, x, call))


@pytest.mark.costly(3)
@pytest.mark.parametrize("name", MAIN_LAYERS)
@pytest.mark.parametrize("grad", [False, True])
def test_compiled_with_a_cache(name, grad, device):
    layer, x, params = make(name, device), tokens(2, 12, device), nn.InferenceParams(12, 2)
    backend = sampling.compiler() if name.startswith("mamba") and not grad else "aot_eager"
    compiled, pieces = torch.compile(layer, backend=backend, fullgraph=True), []
    for piece in x.split([9, 1, 1, 1], 1):
        with torch.set_grad_enabled(grad):
            pieces.append(compiled(piece.clone(), inference_params=params))
        params.seqlen_offset += piece.shape[1]
    assert_near(torch.cat(pieces, 1), layer(x))


@main_mixers
def test_export_has_public_operators_only(name):
    layer, x = make(name), tokens(2, 9)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    ours = [str(node.target) for node in program.graph.nodes if "ssm_cuda" in str(node.target)]
    assert len(ours) >= 2 and not any("ssm_cuda._" in target for target in ours)
    x = tokens(2, 20)
    assert_near(of_module(program.module(), x), of_module(layer, x))


@main_mixers
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant):
    layer, x = make(name), tokens(2, 9).requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), [x, layer.D])
    checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, expected[0]) and torch.equal(layer.D.grad, expected[1])


@main_mixers
def test_output_may_be_changed_in_place(name):
    layer, x = make(name), tokens(2, 9)
    results = of_module(layer, x, lambda layer, x: layer(x).add_(x))
    assert_near(results, of_module(layer, x, lambda layer, x: layer(x) + x))


@pytest.mark.parametrize("name", LAYERS)
def test_copies_and_state_dicts(name):
    layer, x = make(name), tokens(1, 5)
    kind, options = LAYERS[name]
    loaded = kind(layer.d_model, **options, device="meta")
    assert loaded(x.to("meta")).shape == x.shape
    loaded.load_state_dict(layer.state_dict(), strict=True, assign=True)
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))


@main_mixers
@torch.no_grad()
def test_step_in_a_graph(name, cuda):
    layer, x = make(name, cuda), tokens(2, 5, cuda)
    token, states = x[:, :1].clone(), layer.allocate_inference_cache(2, 5)
    whole, graph = layer(x), torch.cuda.CUDAGraph()
    layer.step(token, *layer.allocate_inference_cache(2, 5))
    with torch.cuda.graph(graph):
        y = layer.step(token, *states)[0]
    for t in range(5):
        token.copy_(x[:, t, None])
        graph.replay()
        assert_near(y, whole[:, t, None])


@pytest.mark.parametrize("name", ["mamba", "bimamba-options", "mamba2", "mamba3"])
def test_training_in_cuda_graphs(name, cuda):
    eager, graphed = make(name, cuda), make(name, cuda)

    def under_autocast(layer, x):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return layer(x)

    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        torch.cuda.make_graphed_callables(graphed, (tokens(2, 70, cuda).requires_grad_(),))
    for seed in (2, 3):
        x = tokens(2, 70, cuda, seed)
        assert_same_bits(of_module(graphed, x, under_autocast), of_module(eager, x, under_autocast))
        with torch.no_grad():
            for parameter in (*eager.parameters(), *graphed.parameters()):
                parameter *= 0.9
