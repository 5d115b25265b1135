"""Patched models with a static cache: compiled by `generate`, and captured in a CUDA graph."""

import pytest
import torch
from support.layers import assert_near
from support.transformers_models import (
    CONFIGS,
    build,
    cache_name,
    generated,
    installed,
    mask_of,
    needs_plain_stock,
    positions_under,
    text_of,
    transformers,
)
from torch._dynamo.utils import counters

from ssm_cuda.compat import patch_transformers

pytestmark = needs_plain_stock
each_family = pytest.mark.parametrize("family", installed(*CONFIGS))
IS_OLD = not hasattr(transformers.cache_utils.LinearAttentionLayer, "get_seq_length")
PADDINGS = [("1111111", "0001111"), ("0111111", "0000011"), ("1111111", "1111111")]


@pytest.fixture(autouse=True)
def patch(without_tf32):
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad(), patch_transformers() as handle:
        yield handle


def static_model(family, device):
    if IS_OLD and family == "qwen4_exp":
        pytest.skip("this version keeps a growing tensor of positions in its static cache")
    model = build(family, device)
    if not model.can_generate():
        pytest.skip("transformers has no head for its text alone")
    # transformers' eager loop over the experts reads the routing on the host.
    if model._can_set_experts_implementation():
        model.set_experts_implementation("batched_mm")
    if model._supports_sdpa:  # In 5.17 the eager attention's mask copies a number from the host.
        model.set_attn_implementation("sdpa")
    return model


def has_window(model):
    """transformers counts a sliding window's tokens in Python, so its steps differ."""
    return any(transformers.StaticCache(config=model.config, max_cache_len=16).is_sliding)


def generating_model(family, device):
    if IS_OLD and family == "inkling":
        pytest.skip("this version's generate has no static cache for it")
    return static_model(family, device)


def assert_compiled_like_eager(model, device, **options):
    """Only the first of several calls may compile, whatever their tokens and their padding."""
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    for index, rows in enumerate(PADDINGS):
        mask = mask_of(*rows, device=device)
        text = text_of(2, 7, device).roll(index) * mask
        expected = generated(model, text, attention_mask=mask)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            tokens, logits = generated(
                model, text, attention_mask=mask, cache_implementation="static",
                compile_config=config,
            )  # fmt: skip
        assert torch.equal(tokens, expected[0])
        assert_near(logits, expected[1])
    assert counters["stats"]["unique_graphs"] == 1 + has_window(model)


@pytest.mark.costly(2)
@each_family
def test_generate_compiles_one_graph(family):
    assert_compiled_like_eager(
        generating_model(family, "cpu"), "cpu", backend="aot_eager", mode=None
    )


@pytest.mark.costly(3)
@each_family
def test_generate_replays_cuda_graphs(family, cuda):
    model = generating_model(family, cuda)
    assert_compiled_like_eager(model, cuda, mode="reduce-overhead")
    assert not counters["inductor"]["cudagraph_skips"]
    manager = torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False)
    recordings = list(manager.get_roots())
    assert recordings
    # A step that was split would have later recordings.
    assert not any(later for each in recordings for later in each.children.values())


def captured(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    return lambda: graph.replay() or output.clone()


@pytest.mark.costly(8)
@each_family
@pytest.mark.parametrize("has_positions", [True, False])
def test_a_step_with_inputs_of_fixed_shapes(family, has_positions, device):
    """A GPU replays one captured step. The mask is as long as the cache, and zero at its end."""
    model, prompt, total = static_model(family, device), 7, 11
    if device == "cuda" and has_window(model):
        pytest.skip("transformers' sliding windows cannot be captured")
    cache = transformers.StaticCache(config=model.config, max_cache_len=total)
    has_attention = any(hasattr(layer, "keys") for layer in cache.layers)
    token = torch.ones(2, 1, dtype=torch.long, device=device)
    position, whole_mask = torch.zeros_like(token), token.new_zeros(2, total)

    def call(text, mask, positions):
        keywords = {cache_name(model): cache, "attention_mask": mask}
        keywords |= {"position_ids": positions} if has_positions else {}
        return model(text, use_cache=True, **keywords).logits[:, -1]

    def prefill(text, mask):
        cache.reset()
        whole_mask.copy_(torch.nn.functional.pad(mask, (0, total - prompt)))
        return call(text, mask, positions_under(mask))

    def step():
        return call(token, whole_mask if has_attention else None, position)

    if device == "cuda":
        prefill(text_of(2, prompt, device), token.new_ones(2, prompt))
        step = captured(step)

    for index, rows in enumerate(PADDINGS):
        mask = mask_of(*rows, device=device)
        text = text_of(2, prompt, device).roll(index) * mask
        tokens, expected = generated(model, text, attention_mask=mask)
        logits = [prefill(text, mask)]
        for column in range(prompt, total):
            token.copy_(tokens[:, column, None])
            whole_mask[:, column] = 1
            position.copy_(positions_under(whole_mask)[:, column, None])
            logits.append(step())
        assert_near(torch.stack(logits, 1), expected)
