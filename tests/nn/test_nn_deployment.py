"""The layers under torch.jit.trace, and exported to ONNX."""

import pytest
import torch
from support.deployment import Calling, Onnx, as_real, needs_trace, saved_trace
from support.language_models import each_kind, tiny_model
from support.layers import (
    LAYERS,
    MAIN_LAYERS,
    MAIN_MIXERS,
    WIDTH,
    assert_near,
    make,
    tokens,
)
from support.processes import run_forked

from ssm_cuda import nn

ANY_SIZE = {0: "batch", 1: "length"}
SIZES = [(1, 1), (3, 2), (2, 70)]
VARIANTS = [(name, {}) for name in LAYERS] + [
    *[("s5", {"discretization": kind}) for kind in ("bilinear", "dirac")],
    *[("gamma", {"discretization": kind}) for kind in ("euler", "zoh")],
]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("trains", [False, True])
@needs_trace
def test_trace(name, trains, device):
    layer = make(name, device)
    with torch.set_grad_enabled(trains):
        trace, operators = saved_trace(layer, tokens(2, 9, device))
    assert operators and not any(each.startswith("_") for each in operators)
    for size in SIZES:
        assert_near(trace(tokens(*size, device)), layer(tokens(*size, device)))


def assert_serves_any_size(exported, layer):
    for size in SIZES:
        (y,) = exported(tokens(*size).to(layer.D.dtype))
        assert_near(y, layer(tokens(*size).to(layer.D.dtype)))


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@pytest.mark.costly(1)
def test_onnx(name, options):
    layer = make(name, **options).eval()
    assert_serves_any_size(Onnx(layer, (tokens(2, 9),), dynamic_shapes=[ANY_SIZE]), layer)


@pytest.mark.parametrize("source", ["program", "float64", "inference mode"])
@pytest.mark.costly(1)
def test_onnx_from(source):
    dtype = torch.float64 if source == "float64" else torch.float32
    layer = make("gamma").to(dtype).eval()
    x, shapes = tokens(2, 9).to(dtype), [dict.fromkeys(ANY_SIZE, torch.export.Dim.DYNAMIC)]
    if source == "program":
        exported = Onnx(torch.export.export(layer, (x,), dynamic_shapes=shapes))
    else:
        with torch.inference_mode(source == "inference mode"):
            exported = Onnx(layer, (x,), dynamic_shapes=shapes)
    assert_serves_any_size(exported, layer)


@pytest.mark.parametrize("name", MAIN_LAYERS)
@pytest.mark.costly(0)
def test_a_graph_for_a_fixed_length_does_not_grow_with_it(name):
    layer = make(name).eval()
    short, long = (Onnx(layer, (tokens(1, length),)).model for length in (8, 800))
    assert len(long.graph.node) <= len(short.graph.node)
    assert long.ByteSize() < 1.1 * short.ByteSize()


def test_importing_the_package_does_not_import_onnx():
    program = "import sys, ssm_cuda; print([n for n in sys.modules if n.startswith('onnx')])"
    assert run_forked("-c", program).stdout == "[]\n"


class WithStates(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, states):
        if isinstance(self.layer, nn.S5):
            states = [torch.view_as_complex(pairs) for pairs in states]
        return self.layer(x, initial_state=states, return_final_state=True)


@pytest.mark.parametrize("name", MAIN_LAYERS)
@pytest.mark.costly(1)
def test_one_onnx_graph_serves_a_prompt_and_its_steps(name):
    layer, x = make(name).eval(), tokens(3, 13)
    example = tuple(map(as_real, layer.allocate_inference_cache(2, 0)))
    shapes = [ANY_SIZE, tuple({0: "batch"} for _ in example)]
    exported = Onnx(WithStates(layer).eval(), (tokens(2, 9), example), dynamic_shapes=shapes)
    states, outputs = layer.allocate_inference_cache(3, 0), []
    for piece in x.split([2, 9, 1, 1], 1):
        y, *states = exported(piece, states)
        outputs.append(y)
    assert_near(torch.cat(outputs, 1), layer(x))


@pytest.mark.parametrize("name", ["mamba2", "mamba3", "bimamba"])
@pytest.mark.costly(0)
def test_onnx_with_a_mask(name):
    layer = (nn.BiMamba(WIDTH) if name == "bimamba" else make(name)).eval()

    def inputs(*size):
        return (tokens(*size),), {"attention_mask": tokens(*size, seed=2)[..., 0] > -0.5}

    exported = Onnx(layer, *inputs(2, 9), dynamic_shapes=[ANY_SIZE, ANY_SIZE])
    args, keywords = inputs(3, 20)
    assert_near(exported(*args, **keywords)[0], layer(*args, **keywords))


@each_kind
@pytest.mark.costly(0)
def test_onnx_of_a_language_model(kind):
    model = tiny_model(kind).eval()
    exported = Onnx(model, (torch.randint(30, (2, 9)),), dynamic_shapes=[ANY_SIZE])
    for size in SIZES:
        text = torch.randint(30, size)
        assert_near(exported(text)[0], model(text).logits)


@pytest.mark.parametrize("name", ["mamba", "mamba3", "gamma"])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.costly(1)
def test_onnx_refuses_a_cache(name, trains):
    layer = make(name).eval()
    cache = layer.allocate_inference_cache(2, 0)
    with torch.set_grad_enabled(trains), pytest.raises(Exception, match="cannot update a cache"):
        Onnx(Calling(lambda x: layer.step(x, *cache)[0]).eval(), (tokens(2, 1),))


@pytest.mark.parametrize("name", MAIN_MIXERS)
@needs_trace
def test_a_trace_with_a_mask_and_states(name):
    layer = make(name).requires_grad_(False)

    def call(x):
        y, states = layer(x, attention_mask=x[..., 0] > -0.5, return_final_state=True)
        return y, *states

    trace, x = torch.jit.trace(call, tokens(2, 9)), tokens(3, 20)
    assert_near(dict(enumerate(trace(x))), dict(enumerate(call(x))))
