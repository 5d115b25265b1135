"""Packed sequences in patched models: training, compiled graphs, threads, and what is refused."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.layers import assert_near, operators_run
from support.transformers_models import (
    MAMBA1,
    MAMBA2,
    alone,
    backward_operators_of,
    build,
    cache_name,
    continued,
    installed,
    logits_of,
    marks_of,
    mask_of,
    needs_plain_stock,
    text_of,
    transformers,
    with_gradients,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ssm_cuda.compat import patch_transformers

pytestmark = needs_plain_stock
LENGTHS = [4, 1, 6]


@pytest.fixture(autouse=True)
def patch(without_tf32):
    torch.compiler.reset()
    with patch_transformers():
        yield


def packed(family, device="cpu"):
    """A model, a row of sequences, and their logits."""
    model, text = build(family, device), text_of(1, sum(LENGTHS), device)
    return model, text, alone(model, text[0].split(LENGTHS))


def new_cache(model):
    return {cache_name(model): transformers.DynamicCache(config=model.config), "use_cache": True}


@pytest.mark.costly(5)
@pytest.mark.parametrize("family", [*MAMBA1, *MAMBA2, "lfm2", "qwen3_next", "inkling"])
def test_a_collated_batch_trains_on_the_kernels(family, device):
    model, text, logits = packed(family, device)
    expected = with_gradients(model, logits)
    examples = [{"input_ids": each.tolist()} for each in text[0].split(LENGTHS)]
    batch = transformers.DataCollatorWithFlattening()(examples)
    batch, results = {name: value.to(device) for name, value in batch.items()}, {}
    model.train()
    ran = operators_run(lambda: results.update(with_gradients(model, model(**batch).logits[0])))
    assert_near(results, expected)
    has_cache = model(**batch).get(cache_name(model)) is not None  # Some make one by default.
    assert backward_operators_of(family, has_cache) <= ran


@pytest.mark.parametrize("family", ["mamba", "jamba", "zamba", "falcon_h1", "qwen3_next"])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "wrapper"])
def test_checkpointed_layers_are_recomputed_with_their_own_packing(family, way, device):
    model, text, logits = packed(family, device)
    expected = with_gradients(model, logits)
    if way == "wrapper":
        layers = model.base_model.layers
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer)
    else:
        model.supports_gradient_checkpointing = True
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    logits = logits_of(model.train(), text, **marks_of(LENGTHS, device)["seq_idx"])[0]
    logits_of(model, text, **marks_of([9, 2], device)["seq_idx"])
    results = with_gradients(model, logits)
    assert_near(dict(zip(expected, results.values(), strict=True)), expected)


@pytest.mark.costly(1)
@pytest.mark.parametrize("family, mark", [("mamba", "cu_seqlens"), ("bamba", "position_ids")])
def test_one_graph_serves_each_packing(family, mark, device):
    model, text = build(family, device).train(), text_of(1, sum(LENGTHS), device)
    # With the kernels package, transformers' own layers break a graph where they are checkpointed.
    if not transformers.utils.is_kernels_available():
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for stance, lengths in (("default", LENGTHS), ("fail_on_recompile", [2, 7, 2])):
        expected = with_gradients(model, alone(model, text[0].split(lengths)))
        with torch.compiler.set_stance(stance):
            logits = compiled(text, **marks_of(lengths, device)[mark], use_cache=False).logits
        assert_near(with_gradients(model, logits[0]), expected)


@pytest.mark.costly(1)
@pytest.mark.parametrize("family", ["mamba", "olmo_hybrid"])
@torch.no_grad()
def test_packing_outlasts_a_break_in_the_graph(family):
    """A delta rule makes a break of its own."""
    model, text, expected = packed(family)
    if family == "mamba":
        hook = torch.compiler.disable(lambda *unused: None)
        model.backbone.layers[0].mixer.x_proj.register_forward_hook(hook)
    model.base_model.layers[0].compile(backend="eager")
    assert_near(model(text, **marks_of(LENGTHS)["seq_idx"]).logits[0], expected)


@torch.no_grad()
def test_compiled_pieces(device):
    model, text = build("mamba", device), text_of(2, 4, device)
    mask = mask_of("1111", "1010", device=device)
    expected = continued(model, text, [3, 1], mask)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    assert_near(continued(model, text, [3, 1], mask), expected)


@torch.no_grad()
def test_a_graph_that_fills_a_cache_refuses_positions_that_restart():
    model, text, _ = packed("bamba")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_near(compiled(text, **marks_of([11])["position_ids"]).logits, model(text).logits)
    with pytest.raises(RuntimeError, match="cannot find packed sequences without seq_idx"):
        compiled(text, **marks_of(LENGTHS)["position_ids"])


def test_packed_under_torch_func():
    model, text, logits = packed("jamba")
    expected, marks = with_gradients(model, logits), marks_of(LENGTHS)["position_ids"]

    def loss(parameters):
        return torch.func.functional_call(model, parameters, text, marks).logits.square().mean()

    del expected[0]
    assert_near(torch.func.grad(loss)(dict(model.named_parameters())), expected)


def test_threads_keep_their_own_packing():
    model, text = build("mamba"), text_of(1, 11)
    packings = [LENGTHS, [11], [9, 2]]
    expected = [alone(model, text[0].split(lengths)) for lengths in packings]
    inside = threading.Barrier(len(packings), timeout=60)

    def wait_for_all(*unused):
        inside.wait()

    for layer in model.backbone.layers:
        layer.mixer.x_proj.register_forward_hook(wait_for_all)
    with ThreadPoolExecutor(len(packings)) as pool:
        results = pool.map(
            lambda each: model(text, **marks_of(each)["seq_idx"]).logits[0], packings
        )
        assert_near(dict(enumerate(results)), dict(enumerate(expected)))


@pytest.mark.parametrize("family", ["mamba", "jamba", "mamba2"])
def test_a_backbone_and_its_forward_take_packing_too(family):
    model, text, _ = packed(family)
    backbone, marks = model.base_model, marks_of(LENGTHS)["cu_seqlens"]
    expected = alone(backbone, text[0].split(LENGTHS))
    embeddings = model.get_input_embeddings()(text)
    assert_near(backbone(inputs_embeds=embeddings, **marks)[0][0], expected)
    assert_near(backbone.forward(text, **marks)[0][0], expected)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("mark", ["seq_idx", "cu_seqlens"])
@torch.no_grad()
def test_a_mixer_takes_packing_too(use_cache, mark):
    model, x = build("bamba"), torch.randn(1, 3, 32)
    mixer = model.model.layers[0].mamba
    cache = transformers.DynamicCache(config=model.config) if use_cache else None
    apart = torch.cat([mixer(piece) for piece in x.split([1, 2], 1)], 1)
    assert_near(mixer(x, cache, **marks_of([1, 2])[mark], other=None), apart)


@pytest.mark.parametrize("family", ["mamba", "mamba2"])
@torch.no_grad()
def test_without_attention_a_cache_continues_the_last_sequence(family, device):
    model, text = build(family, device), text_of(1, 9, device)
    cache = new_cache(model)
    first = logits_of(model, text[:, :6], **cache, **marks_of([5, 1], device)["seq_idx"])
    logits = torch.cat([first, logits_of(model, text[:, 6:], **cache)], 1)
    assert_near(logits[0], alone(model, text[0].split([5, 4])))


@torch.no_grad()
def test_a_prepared_mask_marks_sequences_and_padding():
    model, text, expected = packed("bamba")

    def run(sees):
        return logits_of(model, text, attention_mask=torch.where(sees, 0, -1e9)[None, None])[0]

    causal, columns = torch.ones(11, 11).bool().tril(), torch.arange(11)
    assert_near(run(torch.block_diag(*(causal[:n, :n] for n in LENGTHS))), expected)
    assert_near(run(causal & (columns >= 2) & (columns < 8))[2:8], alone(model, text[:, 2:8]))
    with pytest.raises(ValueError, match="hides some of a token's past"):
        run(causal & (columns != 4))


@torch.no_grad()
def test_a_prepared_mask_must_agree_with_seq_idx():
    model, text, expected = packed("bamba")

    def run(sees, lengths):
        mask = torch.where(sees, 0, -1e9)[None, None]
        return logits_of(model, text, attention_mask=mask, **marks_of(lengths)["seq_idx"])[0]

    causal = torch.ones(11, 11).bool().tril()
    assert_near(run(torch.block_diag(*(causal[:n, :n] for n in LENGTHS)), LENGTHS), expected)
    assert_near(run(causal & (torch.arange(11) < 4), [4, 7])[:4], expected[:4])  # It is padding.
    with pytest.raises(ValueError, match="must keep the packed sequences apart"):
        run(causal, LENGTHS)


@pytest.mark.parametrize("family", ["granitemoehybrid", "zamba"])
@torch.no_grad()
def test_flash_attention_gets_the_offsets(family, monkeypatch):
    model, text, expected = packed(family)

    def attention(module, query, key, value, mask, scaling, cu_seq_lens_q, **others):
        each = [t.split(cu_seq_lens_q.diff().tolist(), 2) for t in (query, key, value)]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(*t, is_causal=True, scale=scaling) for t in zip(*each, strict=True)]
        return torch.cat(outputs, 2).transpose(1, 2), None

    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "flash_attention_2", attention)
    model.config._attn_implementation = "flash_attention_2"
    assert_near(logits_of(model, text, **marks_of(LENGTHS)["seq_idx"])[0], expected)


@pytest.mark.parametrize("family", installed("qwen3_5", "qwen4"))
@pytest.mark.parametrize("axes", [3, 4])
@torch.no_grad()
def test_positions_with_several_axes(family, axes):
    model, text = build(family), text_of(1, 9)
    image = torch.tensor([[0, 1, 2, 3, 4], [0, 1, 1, 1, 3], [0, 1, 1, 2, 3], [0, 1, 2, 1, 3]])
    first, second = image[-axes:, None], image[-axes:, None, :4]
    expected = [logits_of(model, text[:, :5], position_ids=first)]
    expected.append(logits_of(model, text[:, 5:], position_ids=second))
    logits = logits_of(model, text, position_ids=torch.cat([first, second], 2))
    assert_near(logits, torch.cat(expected, 1))


@torch.no_grad()
def test_sequences_that_run_as_rows_return_their_other_outputs_packed():
    model, text, _ = packed("qwen4_exp")
    wanted = {"output_hidden_states": True, "output_router_logits": True}
    result = model.model(text, **wanted, **marks_of(LENGTHS)["cu_seq_lens_q"])
    apart = [model.model(piece, **wanted) for piece in text.split(LENGTHS, 1)]
    assert_near(result.hidden_states[1], torch.cat([each.hidden_states[1] for each in apart], 1))
    assert_near(result.router_logits[1], torch.cat([each.router_logits[1] for each in apart]))
    with pytest.raises(ValueError, match="returns no attention weights"):
        model(text, output_attentions=True, **marks_of(LENGTHS)["seq_idx"])


@pytest.mark.parametrize("family", ["mamba", "bamba", "qwen3_next"])
@pytest.mark.parametrize(
    "marks",
    [
        *marks_of([2, 2]).values(),
        {"seq_idx": torch.ones(1, 4)},
        {"position_ids": torch.arange(4)[None]},
    ],
)
@torch.no_grad()
def test_a_filled_cache_refuses_packing_and_stays_as_it_is(family, marks):
    model, text = build(family), text_of(1, 7)
    cache = new_cache(model)
    model(text[:, :3], **cache)
    with pytest.raises(ValueError, match="cannot continue from a cache"):
        model(text[:, 3:], **cache, **marks)
    assert_near(logits_of(model, text[:, 3:], **cache), logits_of(model, text)[:, 3:])


@pytest.mark.parametrize(
    "keywords, error, message",
    [
        (marks_of([2, 4])["seq_idx"] | {"use_cache": True}, ValueError, "Pass use_cache=False"),
        ({"seq_idx": torch.zeros(1, 5)}, ValueError, "seq_idx must have the input's shape"),
        ({"cu_seqlens": torch.tensor([2, 4])}, ValueError, "offsets that rise from 0"),
        ({"cu_seqlens": torch.tensor([0, 4, 3, 6])}, ValueError, "offsets that rise from 0"),
        ({"cu_seq_lens_q": torch.tensor([0, 7])}, ValueError, "end within the input"),
        (
            marks_of([2, 4])["seq_idx"] | {"attention_mask": mask_of("111011")},
            ValueError,
            "no padding between its tokens",
        ),
        ({"initial_states": torch.zeros(1)}, TypeError, "does not take initial_states"),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        build("bamba")(text_of(1, 6), **keywords)


@pytest.mark.skipif(not installed("liquid_codec"), reason="this version has no such family")
@torch.no_grad()
def test_a_codec_refuses_packing():
    config = transformers.LiquidCodecDecoderConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, head_dim=8, quantization_dim=4,
        layer_types=["conv", "sliding_attention"], n_fft=16, hop_length=4, upsampling_factor=2,
    )  # fmt: skip
    model = transformers.LiquidCodecDecoderModel(config).eval()
    latents = torch.randn(1, model.quantizer_out_proj.in_features, 3)
    assert "causal_conv1d" in operators_run(lambda: model(latents))
    for marks in marks_of([2, 4]).values():
        with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
            model(latents, **marks)
