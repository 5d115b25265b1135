"""`attention_mask`: each row gets the results of its real tokens alone."""

import pytest
import torch
from support.children import CHILDREN, changed, pre_hook, wrapper
from support.layers import (
    MAIN_MIXERS,
    MIXERS,
    assert_near,
    make,
    of_module,
    operators_run,
    tokens,
)
from torch.utils.checkpoint import checkpoint

from ssm_cuda import nn

each_mamba = pytest.mark.parametrize("name", MIXERS)
both_mambas = pytest.mark.parametrize("name", ["mamba", "mamba2"])
main_mixers = pytest.mark.parametrize("name", MAIN_MIXERS)
ROWS = ["111111111", "000011111", "111000000", "010110010", "000000000", "000000010"]
MASK = torch.tensor([[int(digit) for digit in row] for row in ROWS])


def spoiled(x, mask):
    """NaN in the padding. The gradient passes through to all of x."""
    return x + torch.where(mask.bool(), 0, torch.nan)[..., None].to(x.dtype)


def row_by_row(call, x, mask):
    """`call` takes the number of a row, and its real tokens as a batch of one."""
    y = torch.zeros_like(x)
    for row, is_real in enumerate(mask.bool()):
        y[row, is_real] = call(row, x[row, is_real][None])[0]
    return y


def assert_rows_are_alone(layer, device="cpu", call=None):
    x, mask, call = tokens(*MASK.shape, device), MASK.to(device), layer if call is None else call
    found = of_module(layer, x, lambda _, x: call(spoiled(x, mask), attention_mask=mask))
    expected = of_module(layer, x, lambda _, x: row_by_row(lambda _, x: layer(x), x, mask))
    assert_near(found, expected)
    assert not found[0][mask == 0].any() and not found["x"][mask == 0].any()


def random_cache(layer, slots):
    return [state.normal_() for state in layer.allocate_inference_cache(slots, 0)]


@each_mamba
def test_outputs_and_gradients(name, device):
    assert_rows_are_alone(make(name, device), device)


@both_mambas
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_any_type_of_mask_keeps_the_fused_operator(name, dtype):
    layer, x = make(name), tokens(*MASK.shape)
    assert torch.equal(layer(x, attention_mask=MASK.to(dtype)), layer(x, attention_mask=MASK))
    assert all("mixer" in op for op in operators_run(lambda: layer(x, attention_mask=MASK)))


@each_mamba
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("offset", [0, 5])
def test_a_cache_gets_the_state_of_each_row_alone(name, grad_mode, offset, device):
    layer, x, mask = make(name, device), tokens(*MASK.shape, device), MASK.to(device)
    states = random_cache(layer, 8)
    expected = [state.clone() for state in states]

    def continued(cache, first, x, **keywords):
        return layer(
            x, inference_params=nn.InferenceParams(9, 8, offset, first, {0: cache}), **keywords
        )

    with grad_mode():
        y = continued(states, 1, spoiled(x, mask), attention_mask=mask)
        assert_near(y, row_by_row(lambda row, x: continued(expected, 1 + row, x), x, mask))
    assert_near(dict(enumerate(states)), dict(enumerate(expected)))


@main_mixers
@pytest.mark.parametrize("length", [1, 9])
@torch.no_grad()
def test_a_step_on_pools(name, length, device):
    layer, x, mask = make(name, device), tokens(6, length, device), MASK[:, :length].to(device)
    slots, pools = torch.tensor([7, 0, 3, 2, 5, 4], device=device), random_cache(layer, 8)
    expected = [pool.clone() for pool in pools]
    y = layer.step(spoiled(x, mask), *pools, state_indices=slots, attention_mask=mask)[0]

    def alone(row, x):
        return layer.step(x, *expected, state_indices=slots[row, None])[0]

    assert_near(y, row_by_row(alone, x, mask))
    assert_near(dict(enumerate(pools)), dict(enumerate(expected)))


@main_mixers
def test_given_states_and_their_gradients(name, device):
    layer, x, mask = make(name, device), tokens(*MASK.shape, device), MASK.to(device)
    layer.starts = torch.nn.ParameterList(random_cache(layer, 6))

    def padded(layer, x):
        y, states = layer(
            spoiled(x, mask), attention_mask=mask, initial_state=tuple(layer.starts),
            return_final_state=True,
        )  # fmt: skip
        return y, *states

    def alone(layer, x):
        finals = []

        def call(row, x):
            starts = [state[row, None] for state in layer.starts]
            y, states = layer(x, initial_state=starts, return_final_state=True)
            finals.append(states)
            return y

        return row_by_row(call, x, mask), *map(torch.cat, zip(*finals, strict=True))

    assert_near(of_module(layer, x, padded), of_module(layer, x, alone))


@main_mixers
@pytest.mark.parametrize("forms", [["seq_idx"], ["cu_seqlens"], ["seq_idx", "cu_seqlens"]])
def test_packed_sequences(name, forms, device):
    layer, x = make(name, device), tokens(1, MASK.numel(), device)
    packing = {
        "seq_idx": torch.arange(6).repeat_interleave(9)[None],
        "cu_seqlens": 9 * torch.arange(7),
    }
    packing = {form: packing[form].to(device) for form in forms}
    mask = MASK.to(device)
    expected, states = layer(x.view(6, 9, -1), attention_mask=mask, return_final_state=True)
    assert_near(layer(x, attention_mask=mask.view(1, -1), **packing), expected.view_as(x))
    if "cu_seqlens" in forms:
        _, found = layer(x, attention_mask=mask.view(1, -1), **packing, return_final_state=True)
        assert_near(dict(enumerate(found)), dict(enumerate(states)))


def test_a_flat_batch():
    layer, x = make("mamba2"), tokens(*MASK.shape)
    y = layer(x.flatten(0, 1), seqlen=9, attention_mask=MASK)
    assert torch.equal(y, layer(x, attention_mask=MASK).flatten(0, 1))


@main_mixers
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_inputs(name, shape):
    layer, x = make(name), tokens(*shape)
    y, states = layer(x, attention_mask=torch.ones(shape), return_final_state=True)
    assert y.shape == layer(x, attention_mask=torch.ones(shape)).shape == x.shape
    assert all(len(state) == shape[0] and not state.any() for state in states)


@pytest.mark.parametrize("name", CHILDREN)
@pytest.mark.parametrize("change", [pre_hook, wrapper])
def test_changed_children(name, change):
    for child in CHILDREN[name]:
        assert_rows_are_alone(changed(name, change, child))


def test_the_projections_see_the_callers_order():
    layer, x, seen = make("mamba2"), tokens(*MASK.shape), []
    layer.in_proj.register_forward_hook(lambda module, inputs, y: seen.append(inputs[0]))
    layer.out_proj.register_forward_hook(lambda module, inputs, y: seen.append(y))
    y, _ = layer(x, attention_mask=MASK, return_final_state=True)
    assert all(torch.equal(a[MASK == 1], b[MASK == 1]) for a, b in zip(seen, (x, y), strict=True))


@main_mixers
def test_under_checkpointing(name):
    layer = make(name)
    assert_rows_are_alone(layer, call=lambda x, **k: checkpoint(layer, x, use_reentrant=False, **k))


@main_mixers
@pytest.mark.costly(1)
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    layer = make(name)
    assert_rows_are_alone(layer, call=torch.compile(layer, backend="aot_eager", fullgraph=True))


@main_mixers
@torch.no_grad()
def test_no_value_is_read(name):
    """A meta tensor has none."""
    layer, x, mask = make(name, "meta"), tokens(*MASK.shape, "meta"), MASK.to("meta")
    y = layer.step(x, *layer.allocate_inference_cache(6, 0), attention_mask=mask)[0]
    assert y.shape == layer(x, attention_mask=mask).shape == x.shape


@main_mixers
@torch.no_grad()
def test_in_a_cuda_graph(name, cuda):
    layer, x, mask = make(name, cuda), tokens(*MASK.shape, cuda), torch.ones_like(MASK).to(cuda)
    layer(x, attention_mask=mask, return_final_state=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, _ = layer(x, attention_mask=mask, return_final_state=True)
    mask.copy_(MASK)
    graph.replay()
    assert_near(y, layer(x, attention_mask=mask))


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        (
            {"attention_mask": MASK[:, :1]},
            ValueError,
            r"attention_mask must have shape .* \(6, 9\)",
        ),
        ({"attention_mask": MASK.tolist()}, TypeError, "attention_mask must be a tensor"),
        ({"attention_mask": MASK.to("meta")}, ValueError, "attention_mask must be on cpu"),
        ({"dst_indices": MASK}, ValueError, "attention_mask cannot go with dst_indices"),
        ({"cu_seqlens": torch.tensor([0, 9])}, ValueError, "cu_seqlens"),
    ],
)
@torch.no_grad()
def test_a_refusal_leaves_the_cache(keywords, error, words):
    layer = make("mamba")
    states = [state.fill_(1) for state in layer.allocate_inference_cache(6, 0)]
    with pytest.raises(error, match=f"^Mamba: .*{words}"):
        layer.step(tokens(6, 9), *states, **{"attention_mask": MASK} | keywords)
    assert all((state == 1).all() for state in states)


def test_forms_that_a_mask_cannot_go_with():
    layer, x = make("mamba"), tokens(6, 9)
    with pytest.raises(ValueError, match="Mark the sequences with cu_seqlens"):
        layer(x, attention_mask=MASK, seq_idx=MASK, return_final_state=True)
    layer.context_group = object()
    with pytest.raises(ValueError, match="attention_mask cannot go with a context_group"):
        layer(x, attention_mask=MASK)
